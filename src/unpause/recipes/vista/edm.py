"""The mathematics of EDM diffusion (arXiv 2206.00364) for data of unit variance, and Vista's two added losses.

Clips are (batch, frames, channels, height, width).
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F


def scalings(sigma: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In D(x) = skip * x + out * F(in * x), these keep F's input and target at unit variance for any noise level."""
    spread = (sigma**2 + 1).sqrt()
    return 1 / spread**2, sigma / spread, 1 / spread


def loss_weight(sigma: Tensor) -> Tensor:
    return (sigma**2 + 1) / sigma**2


def noise_levels(steps: int, highest: float = 700, lowest: float = 0.002) -> list[float]:
    """From the highest down to zero, closer together towards the end."""
    return [*(torch.linspace(highest ** (1 / 7), lowest ** (1 / 7), steps, dtype=torch.float64) ** 7).tolist(), 0.0]


def sample(denoiser: Callable[[Tensor, float], Tensor], noise: Tensor, given: Tensor, levels: list[float]) -> Tensor:
    """Euler's method, from noise to a clip that starts with the given frames."""
    count = given.shape[1]
    clip = noise * (1 + levels[0] ** 2) ** 0.5
    for sigma, next_sigma in pairwise(levels):
        clip[:, :count] = given
        clip = clip + (next_sigma - sigma) * (clip - denoiser(clip, sigma)) / sigma
    clip[:, :count] = given
    return clip


def guidance_triangle(frames: int, peak: float) -> Tensor:
    """Rises from 1 to the peak at mid-clip and falls back, so that the frames which seed the next clip stay mild."""
    return peak - (peak - 1) * torch.linspace(-1, 1, frames).abs()


def dynamics_weight(predicted: Tensor, truth: Tensor) -> Tensor:
    """High where the change from the frame before is wrong. It has unit length for each clip and channel."""
    error = (predicted.detach() - truth).diff(dim=1).square()
    weight = F.normalize(error, dim=(1, 3, 4))  # type: ignore[arg-type]
    return torch.cat([torch.zeros_like(truth[:, :1]), weight], dim=1)


def high_pass(pictures: Tensor) -> Tensor:
    """Keeps the frequencies whose square exceeds half of the square of the highest along an axis."""
    rows, columns = (2 * torch.fft.fftfreq(side, device=pictures.device) for side in pictures.shape[-2:])
    kept = rows[:, None] ** 2 + columns**2 > 0.5
    return torch.fft.ifft2(torch.fft.fft2(pictures.float()) * kept).real
