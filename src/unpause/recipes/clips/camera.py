"""The clips that `ClipData` serves: a camera pans over a photo at a steady speed."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from unpause.recipes.clips.files import Size
from unpause.recipes.clips.scenes import VIEWS, read_photos, recolour, shoot

TOP_SPEED = 1 / 16  # of the view, per frame and axis


class CameraClips(Dataset):
    """Clip number i is always the same one. Its action is the camera's velocity: right and down, from -1 to 1."""

    def __init__(self, split: str, count: int, frames: int, size: Size) -> None:
        self.photos = read_photos(split)
        self.augment = split == "train"
        self.count, self.frames, self.size = count, frames, size

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        random = np.random.default_rng(index)
        photo = self.photos[index % len(self.photos)]
        action = random.uniform(-1, 1, 2)
        clip = shoot(photo, self._pan(photo, action, random), self.size)
        return {"frames": recolour(clip, random) if self.augment else clip, "action": torch.from_numpy(action).float()}

    def _pan(self, photo: Image.Image, action: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The view at each frame: left, top, right, bottom."""
        reach = TOP_SPEED * (self.frames - 1)
        share = min(random.uniform(*VIEWS), 0.99 / (1 + reach))  # a long pan needs a narrow view to stay inside
        view = np.array(self.size[::-1]) / max(self.size) * min(photo.size) * share
        path = np.arange(self.frames)[:, None] * action * TOP_SPEED * view
        corners = path - path.min(0)
        corners += random.uniform(0, photo.size - view - corners.max(0))
        return np.hstack([corners, corners + view])
