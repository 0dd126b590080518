"""Clips of balls that bounce about in front of a photo, under a camera that is steered from frame to frame."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from unpause.recipes.clips.files import Size, to_floats

PHOTOS = Path(__file__).parent / "photos"
VIEWS = (0.3, 0.45)  # the view's longer side, as a share of the photo's shorter one
RATE = 5  # frames a second; a share of the training clips is filmed at twice this
FAST_SHARE = 0.2
PHOTO_SIDE, DEFOCUS, CONTRAST = 128, 1, 0.6  # the photos lie behind, out of focus and in the shade

# Lengths are shares of the view's longer side, and speeds are those in one frame at RATE.
CAMERA_SPEED = 1 / 32  # at most, along each axis
BALLS = {(-0.8, -0.2, 0.9): 0.17, (0.9, 0.8, -0.8): 0.15, (0.9, -0.8, -0.7): 0.13}  # colour and radius, back to front
BALL_SPEEDS = (1 / 30, 1 / 18)


class Scenes(Dataset):
    """Clip number i is always the same one.

    A frame's action is the camera's velocity on its way to that frame: right and down, from -1 to 1.
    `turns` is the chance, at each frame, that the camera takes a new course.
    """

    def __init__(self, split: str, count: int, frames: int, size: Size, turns: float) -> None:
        self.photos = [defocus(photo) for photo in read_photos(split)]
        self.split, self.count, self.frames, self.size, self.turns = split, count, frames, size, turns

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        random = np.random.default_rng([index, *self.split.encode()])
        rate = 2 * RATE if self.split == "train" and random.uniform() < FAST_SHARE else RATE
        actions = self._steer(random) * RATE / rate
        moves = actions * CAMERA_SPEED
        clip = film(self.photos[index % len(self.photos)], moves.cumsum(0), self.size, random)
        if self.split != "test":
            clip = recolour(clip, random)
        clip = CONTRAST * (clip + 1) - 1
        edges = np.array(self.size[::-1]) / max(self.size)
        for colour, size in BALLS.items():
            radius = min(size, float(edges.min()) / 3)
            angle, speed = random.uniform(0, 2 * np.pi), random.uniform(*BALL_SPEEDS) * RATE / rate
            start, velocity = random.uniform(radius, edges - radius), speed * np.array([np.cos(angle), np.sin(angle)])
            path = bounce(start, velocity, moves, radius, edges - radius)
            clip = draw_ball(clip, path * max(self.size), radius * max(self.size), np.array(colour))
        return {"frames": clip, "action": torch.from_numpy(actions).float(), "rate": torch.tensor(float(rate))}

    def _steer(self, random: np.random.Generator) -> np.ndarray:
        courses = random.uniform(-1, 1, (self.frames + 1, 2))
        return courses[(random.uniform(size=self.frames) < self.turns).cumsum()]


def read_photos(split: str) -> list[Image.Image]:
    return [Image.open(path).convert("RGB") for path in sorted((PHOTOS / split).glob("*.jpg"))]


def defocus(photo: Image.Image) -> Image.Image:
    return ImageOps.cover(photo, (PHOTO_SIDE, PHOTO_SIDE)).filter(ImageFilter.GaussianBlur(DEFOCUS))


def film(photo: Image.Image, path: np.ndarray, size: Size, random: np.random.Generator) -> Tensor:
    """Follows the path, from a random place and distance. A long one needs a narrow view to stay inside."""
    path = path - path.min(0)
    side = min(photo.size) * min(random.uniform(*VIEWS), 0.99 / (1 + path.max()))
    view = np.array(size[::-1]) / max(size) * side
    corners = side * path + random.uniform(0, photo.size - view - side * path.max(0))
    return shoot(photo, np.hstack([corners, corners + view]), size)


def shoot(photo: Image.Image, boxes: np.ndarray, size: Size) -> Tensor:
    """A frame for each view: left, top, right, bottom."""
    views = (photo.resize(size[::-1], Image.Resampling.BICUBIC, tuple(box)) for box in boxes)
    return to_floats(np.stack(list(map(np.asarray, views))))


def recolour(clip: Tensor, random: np.random.Generator) -> Tensor:
    """A few photos hold few colours, and the test's have others."""
    tint = torch.from_numpy(random.uniform(0.5, 1.3, (3, 1, 1))).float()
    return ((clip[:, random.permutation(3)] + 1) * tint - 1).clamp(-1, 1)


def bounce(start: np.ndarray, velocity: np.ndarray, moves: np.ndarray, low: float, high: np.ndarray) -> np.ndarray:
    """A ball's places in the view, as the camera makes its moves. The view's edges turn it back."""
    places = [start]
    for move in moves[1:]:
        place = places[-1] + velocity - move
        nearest = place.clip(low, high)
        velocity = np.where(place == nearest, velocity, np.copysign(velocity, nearest - place))
        places.append(2 * nearest - place)
    return np.array(places)


def draw_ball(clip: Tensor, path: np.ndarray, radius: float, colour: np.ndarray) -> Tensor:
    """In pixels. The ball is lit from the upper left, and has a soft edge."""
    x, y = (np.arange(side) + 0.5 - along[:, None] for side, along in zip(clip.shape[:1:-1], path.T, strict=True))
    x, y = x[:, None, None].astype("f4"), y[:, None, :, None].astype("f4")
    cover = (radius - np.sqrt(x**2 + y**2) + 0.5).clip(0, 1)
    shaded = (colour[:, None, None].astype("f4") - 0.25 * (x + y) / radius).clip(-1, 1)
    return torch.lerp(clip, torch.from_numpy(shaded), torch.from_numpy(cover))
