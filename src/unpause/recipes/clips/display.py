"""Lays clips out for `log_images` and `predict`. Several versions of a batch of clips go one under the other."""

from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.nn import functional as F

from unpause.callbacks import save_image, save_video

SHOWN_HEIGHT = 64


def write_clip(model: pl.LightningModule, name: str, clip: Tensor, fps: int = 5) -> Path:
    """A video under media/predict/, or a picture if the clip has one frame. Small frames are enlarged."""
    folder, zoom = Path(model.trainer.default_root_dir, "media", "predict"), max(1, 256 // clip.shape[-2])
    if len(clip) == 1:
        return save_image(clip.float(), folder / f"{name}.png", zoom=zoom)
    return save_video(clip.float(), folder / f"{name}.mp4", fps=fps, zoom=zoom)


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
