"""Drawn figures that sway in real garments. How each garment bends is known exactly."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from unpause.recipes.clips.files import Size

GARMENTS = Path(__file__).parent / "garments"
TILE, MARGIN = 28, 6
SHOULDERS = -0.65
DARK_SKIN, LIGHT_SKIN = np.array([0.35, 0.22, 0.15]), np.array([0.98, 0.80, 0.68])


class Figures(Dataset):
    """Sample number i is always the same one. Colours run from 0 to 1 until the end."""

    def __init__(self, split: str, count: int, frames: int, size: Size, loose: bool = False) -> None:
        sheet = torch.from_numpy(np.array(Image.open(GARMENTS / f"{split}.png")))
        self.tops = sheet.unfold(0, TILE, TILE).unfold(1, TILE, TILE).flatten(0, 1)
        self.count, self.frames, self.size, self.loose = count, frames, size, loose

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        random = np.random.default_rng(index)
        garment, garment_mask = self._dye(self.tops[index % len(self.tops)], random)
        x, y = np.meshgrid(*(np.linspace(-1, 1, side, dtype="f4") for side in self.size[::-1]))
        posture = self._move(random, 7)
        u, v = body_coordinates(x, y, posture)
        source = np.stack(hang(u, v, posture) if self.loose else (u, v), axis=-1) * TILE / (TILE + 2 * MARGIN)

        # The dye is premultiplied by the mask, so that the garment's edge takes no white with it.
        cloth = torch.cat([garment - (1 - garment_mask), garment_mask]).expand(self.frames, -1, -1, -1)
        worn = F.grid_sample(cloth, torch.from_numpy(source), align_corners=True).numpy()
        u, v = u[:, None], v[:, None]
        body, pose, arm = draw_body(u, v, self._move(random, 2), random)
        shade = 1 - 0.35 * (u - random.uniform(-0.5, 0.5)).clip(-1, 1) ** 2
        mask = worn[:, 3:] * (1 - arm)
        person = body * (1 - mask) + worn[:, :3] * shade * (1 - arm)

        pictures = {"garment": garment, "person": person, "body": body, "pose": pose}
        rest = {"garment_mask": garment_mask, "mask": mask, "source": source}
        sample = {name: 2 * picture - 1 for name, picture in pictures.items()} | rest
        return {name: torch.as_tensor(value, dtype=torch.float32) for name, value in sample.items()}

    def _dye(self, top: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Fashion-MNIST is grey on black. Its greys become a blend of two colours, on white."""
        top = F.pad(top / 255, [MARGIN] * 4)[None, None]
        filled = -F.max_pool2d(-F.max_pool2d((top > 0.04).float(), 3, 1, 1), 3, 1, 1)
        layers = torch.cat([top, torch.maximum(filled * (F.avg_pool2d(top, 3, 1, 1) > 0.04), top > 0.04)], dim=1)
        grey, mask = F.interpolate(layers, self.size, mode="bilinear", align_corners=True)[0].split(1)
        dark, light = torch.from_numpy(random.uniform([[0.0], [0.2]], [[0.35], [1.0]], (2, 3))).float()[..., None, None]
        return torch.lerp(dark, light, grey) * mask + 1 - mask, mask

    def _move(self, random: np.random.Generator, count: int) -> np.ndarray:
        """Numbers between -1 and 1 that drift from frame to frame: (count, frames, 1, 1)."""
        phase, speed = random.uniform(0, 2 * np.pi, (count, 1)), random.uniform(0.2, 0.6, (count, 1))
        return np.sin(phase + speed * np.arange(self.frames)).astype("f4")[..., None, None]


def body_coordinates(x: np.ndarray, y: np.ndarray, posture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel, its place on the body, where the garment spans -1 to 1 both ways."""
    right, down, lean, width, height, bend, taper = posture
    x, y, angle = x - 0.15 * right, y - 0.15 - 0.06 * down, 0.15 * lean
    across, along = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    v = along / (0.6 + 0.06 * height)
    u = (across - 0.08 * bend * v**2) / ((0.8 + 0.1 * width) * (1 + 0.1 * taper * v))
    return u, v


def hang(u: np.ndarray, v: np.ndarray, posture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From places on the body to places on a loose garment, which only the shoulders hold.

    Below them it hangs straight down, however the body leans and bends, and it reaches less far on a taller one.
    """
    _, _, lean, _, height, bend, taper = posture
    drop = (v - SHOULDERS).clip(min=0)
    across = u * (1 + 0.1 * taper * drop) - 0.11 * lean * drop + 0.1 * bend * (v**2 - SHOULDERS**2) * (drop > 0)
    return across, v + 0.1 * height * drop


def draw_body(u: np.ndarray, v: np.ndarray, gesture: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, ...]:
    """The figure in a grey vest, its pose map, and the mask of the forearms, which pass in front of the garment."""

    def limb(start: tuple, end: tuple, radius: float) -> np.ndarray:
        du, dv = end[0] - start[0], end[1] - start[1]
        along = (((u - start[0]) * du + (v - start[1]) * dv) / (du**2 + dv**2)).clip(0, 1)
        distance = np.sqrt((u - start[0] - along * du) ** 2 + (v - start[1] - along * dv) ** 2)
        return ((radius - distance) / 0.06 + 0.5).clip(0, 1)

    skin = DARK_SKIN + random.uniform() * (LIGHT_SKIN - DARK_SKIN)
    wall, trousers, hair = random.uniform([[0.6], [0.1], [0.0]], [[1.0], [0.5], [0.3]], (3, 3))
    left, right = 1.2 * gesture[:, :, None] + 0.6  # how far each forearm is raised across the body
    forearms = np.maximum(
        limb((-0.58, 0.25), (-0.58 + 0.7 * np.sin(left), 0.25 + 0.7 * np.cos(left)), 0.1),
        limb((0.58, 0.25), (0.58 - 0.7 * np.sin(right), 0.25 + 0.7 * np.cos(right)), 0.1),
    )
    parts = [
        (np.maximum(limb((-0.2, 0.8), (-0.24, 2.5), 0.19), limb((0.2, 0.8), (0.24, 2.5), 0.19)), trousers),
        (np.maximum(limb((-0.4, -0.65), (-0.58, 0.25), 0.1), limb((0.4, -0.65), (0.58, 0.25), 0.1)), skin),
        (limb((0, -0.5), (0, 0.6), 0.4), np.full(3, 0.5)),
        (limb((0, -1.36), (0, -1.3), 0.27), hair),
        (np.maximum(limb((0, -1.24), (0, -1.16), 0.22), limb((0, -1.1), (0, -0.85), 0.1)), skin),
        (forearms, skin),
    ]
    body, labels, inside = wall.astype("f4")[:, None, None], np.zeros_like(u), np.zeros_like(u)
    for number, (cover, colour) in enumerate(parts, start=1):
        body = body + cover * (colour.astype("f4")[:, None, None] - body)
        labels, inside = labels + cover * (number / len(parts) - labels), np.maximum(inside, cover)
    pose = np.concatenate([labels, inside * (0.5 + u / 2), inside * (0.5 + v / 4)], axis=1)
    return body, pose, forearms
