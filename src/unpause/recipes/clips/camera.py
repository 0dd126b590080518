"""Clips filmed by a camera that pans over a photo. The supply is endless and the true action is known."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from unpause.recipes.clips.files import Size, to_floats

PHOTOS = Path(__file__).parent / "photos"
TOP_SPEED = 1 / 16  # of the view, per frame and axis
VIEWS = (0.3, 0.45)  # the view's longer side, as a share of the photo's shorter one


class CameraClips(Dataset):
    """Clip number i is always the same one. Its action is the camera's velocity: right and down, from -1 to 1."""

    def __init__(self, split: str, count: int, frames: int, size: Size) -> None:
        self.photos = [Image.open(path).convert("RGB") for path in sorted((PHOTOS / split).glob("*.jpg"))]
        self.augment = split == "train"
        self.count, self.frames, self.size = count, frames, size

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        random = np.random.default_rng(index)
        photo = self.photos[index % len(self.photos)]
        action = random.uniform(-1, 1, 2)
        clip = to_floats(np.stack([self._shoot(photo, box) for box in self._pan(photo, action, random)]))
        if self.augment:
            # Five photos hold few colours, and the held-out ones have others.
            tint = torch.from_numpy(random.uniform(0.5, 1.3, (3, 1, 1))).float()
            clip = ((clip[:, random.permutation(3)] + 1) * tint - 1).clamp(-1, 1)
        return {"frames": clip, "action": torch.from_numpy(action).float()}

    def _pan(self, photo: Image.Image, action: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The view at each frame: left, top, right, bottom."""
        reach = TOP_SPEED * (self.frames - 1)
        share = min(random.uniform(*VIEWS), 0.99 / (1 + reach))  # a long pan needs a narrow view to stay inside
        view = np.array(self.size[::-1]) / max(self.size) * min(photo.size) * share
        path = np.arange(self.frames)[:, None] * action * TOP_SPEED * view
        corners = path - path.min(0)
        corners += random.uniform(0, photo.size - view - corners.max(0))
        return np.hstack([corners, corners + view])

    def _shoot(self, photo: Image.Image, box: np.ndarray) -> np.ndarray:
        return np.asarray(photo.resize(self.size[::-1], Image.Resampling.BICUBIC, tuple(box)))
