"""Lays clips out for `log_images`. Each argument is a batch of clips, and they are shown one under the other."""

import torch
from torch import Tensor
from torch.nn import functional as F

SHOWN_HEIGHT = 64


def film_strips(*versions: Tensor) -> Tensor:
    """One picture for each clip, with time running to the right."""
    return torch.cat(_stack(versions).unbind(1), dim=-1)


def videos(*versions: Tensor) -> Tensor:
    """(batch, 3, frames, height, width), which `media` writes as video."""
    return _stack(versions).transpose(1, 2)


def _stack(versions: tuple[Tensor, ...]) -> Tensor:
    zoom = max(1, SHOWN_HEIGHT // versions[0].shape[-2])
    enlarged = [clips.float().repeat_interleave(zoom, -1).repeat_interleave(zoom, -2) for clips in versions]
    return torch.cat([F.pad(clips, (1, 1, 1, 1), value=1.0) for clips in enlarged], dim=-2)
