"""The first stage's baselines, which remove noise without a network."""

import torch
from torch import Tensor
from torch.nn import functional as F

from unpause.recipes.clips.baselines import find_velocity, pan


def aligned(first: Tensor, noisy: Tensor) -> Tensor:
    """The first frame, panned to fit each noisy frame."""
    path = [first.new_zeros(len(first), 2)]
    for frame in noisy[:, 1:].split(1, dim=1):
        path.append(find_velocity(first, frame, power=2, near=path[-1]))
    return pan(first, torch.stack(path, dim=1))


def best_linear_filter(noisy: Tensor, hint: Tensor, truth: Tensor) -> Tensor:
    """A baseline with hindsight: the 3x3 filters on each noisy frame and on the hint that fit the truth best."""

    def neighbourhoods(pictures: Tensor) -> Tensor:
        padded = F.pad(pictures.flatten(0, 1)[:, None], (1, 1, 1, 1), mode="replicate")
        return F.unfold(padded, 3).mT.flatten(0, 1).double()

    fitted = []
    for noisy_frames, hints, true_frames in zip(noisy.unbind(1), hint.unbind(1), truth.unbind(1), strict=True):
        inputs = torch.cat([neighbourhoods(noisy_frames), neighbourhoods(hints)], dim=1)
        weights = torch.linalg.pinv(inputs.T @ inputs, hermitian=True) @ (inputs.T @ true_frames.flatten().double())
        fitted.append((inputs @ weights).view_as(true_frames))
    return torch.stack(fitted, dim=1)
