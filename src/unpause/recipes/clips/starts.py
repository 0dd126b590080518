"""What `unpause predict` continues, and where the result goes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from unpause import Refused
from unpause.recipes.clips.display import write_clip
from unpause.recipes.clips.files import FrameReader, is_picture, is_video, to_floats

MOST_NEW_FRAMES = 1000

Action = Sequence[float] | Sequence[Sequence[float]]


def read_start(path: Path, reader: FrameReader) -> Tensor:
    if not path.exists() or not (is_picture(path) or is_video(path)):
        raise Refused(f"data.start: {path} is not a picture, a video or a folder of frames.")
    frames = reader.read(path)
    if not len(frames):
        raise Refused(f"data.start: {path} holds no frames.")
    return to_floats(frames)


def requested_actions(new_frames: int, action: Action | None, past: Sequence[float] | None, size: int) -> Tensor:
    """A row for the last given frame, and then one for each new frame."""
    if not isinstance(new_frames, int) or not 1 <= new_frames <= MOST_NEW_FRAMES:
        raise Refused(f"data.new_frames is {new_frames!r}. Give a count from 1 to {MOST_NEW_FRAMES}.")
    if not size and (action, past) != (None, None):
        raise Refused(
            "This model takes no action. Remove data.action and data.past_action, or use a run of recipe:video-actions."
        )

    def is_row(row: Any) -> bool:
        has_size = isinstance(row, Sequence) and len(row) == size
        return has_size and all(isinstance(number, int | float) and math.isfinite(number) for number in row)

    rows: Any = [[0] * size] if action is None else [action] if is_row(action) else action
    if not (isinstance(rows, Sequence) and rows and all(map(is_row, rows))):
        raise Refused(
            f"data.action is {action!r}. Give {size} numbers, as in {example_action(size)}, "
            "or a list of such rows, one for each new frame."
        )
    if len(rows) > new_frames:
        raise Refused(f"data.action has {len(rows)} rows for {new_frames} new frames. Add data.new_frames={len(rows)}.")
    if past is not None and not is_row(past):
        raise Refused(f"data.past_action is {past!r}. Give one row of {size} numbers.")
    return torch.tensor([past or [0] * size, *rows, *[rows[-1]] * (new_frames - len(rows))], dtype=torch.float32)


def example_action(size: int) -> str:
    return f"'data.action=[{','.join(['0.5'] * size)}]'"


def write_continuation(model: pl.LightningModule, given: Tensor, new: Tensor, rate: float) -> dict[str, Any]:
    """Writes the frames that the model saw and the new ones as one video. Each is a batch of one clip."""
    path = write_clip(model, "continued", torch.cat([given, new], dim=1)[0], max(1, round(rate)))
    return {"file": [str(path)], "frames": new.float().clamp(-1, 1)}
