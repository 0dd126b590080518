"""Tensors to MP4 or GIF."""

import importlib.util
import os
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from torch import Tensor

from unpause.callbacks.pictures import as_tensor, grid, to_pixels, write_whole


def save_video(
    clips: Any, path: str | os.PathLike[str], *, fps: float = 10, rescale: bool = True, zoom: int = 1
) -> Path:
    """Writes one clip (T, C, H, W), or a batch (B, C, T, H, W) side by side, as .mp4 or .gif.

    Returns the path, which ends in .gif if MP4 was asked for and the `av` package is missing.
    """
    tensor = as_tensor(clips)
    pixels = to_pixels(tensor[None] if tensor.ndim == 4 else as_clips(tensor), rescale)
    return write_frames([grid(moment, zoom=zoom) for moment in pixels.unbind(1)], Path(path), fps)


def as_clips(videos: Tensor) -> Tensor:
    """(B, C, T, H, W) to (B, T, C, H, W), unless the channels can only be the third dimension already."""
    if videos.ndim != 5 or videos.numel() == 0:
        raise ValueError(f"cannot play a tensor of shape {tuple(videos.shape)}; a batch of clips is (B, C, T, H, W)")
    return videos if videos.shape[1] not in (1, 3) and videos.shape[2] in (1, 3) else videos.transpose(1, 2)


def write_frames(frames: list[Image.Image], path: Path, fps: float) -> Path:
    if path.suffix not in (".mp4", ".gif"):
        raise ValueError(f"{path} must end in .mp4 or .gif")
    if path.suffix == ".mp4" and importlib.util.find_spec("av") is not None:
        return write_whole(path, lambda partial: _write_mp4(frames, partial, fps))
    return write_whole(path.with_suffix(".gif"), lambda partial: write_gif(frames, partial, fps))


def write_gif(frames: list[Image.Image], file: Path | BinaryIO, fps: float) -> None:
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=1000 / fps, loop=0)


def _write_mp4(frames: list[Image.Image], path: Path, fps: float) -> None:
    import av

    # The pixel format that browsers play needs even sides.
    padding = (0, frames[0].height % 2), (0, frames[0].width % 2), (0, 0)
    arrays = [np.pad(np.asarray(frame), padding, "edge") for frame in frames]
    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "17"})
        stream.height, stream.width, stream.pix_fmt = *arrays[0].shape[:2], "yuv420p"
        for array in arrays:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(array, format="rgb24")))
        container.mux(stream.encode())
