"""How close two batches of pictures are. Each function gives one score for each item of the batch."""

import torch
from torch import Tensor
from torch.nn import functional as F

SPAN = 2  # from -1 to 1


def psnr(guess: Tensor, truth: Tensor) -> Tensor:
    """In decibels, and at most 100, so that a perfect copy of a still scene leaves the mean finite."""
    error = (guess.float().clamp(-1, 1) - truth.float()).square().flatten(1).mean(1)
    return -10 * torch.log10((error / SPAN**2).clamp(min=1e-10))


def ssim(guess: Tensor, truth: Tensor) -> Tensor:
    """With scikit-image's default window: 7x7, uniform, inside the picture. torchmetrics also scores a padded rim."""

    def local_mean(pictures: Tensor) -> Tensor:
        return F.avg_pool2d(pictures.flatten(1, -3), 7, stride=1)

    def covariance(a: Tensor, b: Tensor) -> Tensor:
        return (local_mean(a * b) - local_mean(a) * local_mean(b)) * 49 / 48

    # Brightness is compared as a ratio, so black must be zero.
    x, y = (guess.float().clamp(-1, 1) + 1) / SPAN, (truth.float() + 1) / SPAN
    mean_x, mean_y = local_mean(x), local_mean(y)
    brightness = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
    structure = (2 * covariance(x, y) + 0.03**2) / (covariance(x, x) + covariance(y, y) + 0.03**2)
    return (brightness * structure).flatten(1).mean(1)
