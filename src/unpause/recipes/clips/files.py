"""Reads a user's pictures and videos as arrays of bytes, (frames, height, width, 3)."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps, ImageSequence
from torch import Tensor

from unpause import Refused

PICTURES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
VIDEOS = (".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm")

Size = tuple[int, int]
"""Height and width."""

Item = TypeVar("Item")


def as_size(size: int | Sequence[int]) -> Size:
    sides = [size, size] if isinstance(size, int) else size
    if not isinstance(sides, Sequence) or len(sides) != 2 or not all(isinstance(n, int) and n >= 8 for n in sides):
        raise Refused(f"data.size is {size!r}. Give a number of pixels, or [height, width]; each is at least 8.")
    return sides[0], sides[1]


def to_floats(frames: np.ndarray) -> Tensor:
    return torch.from_numpy(frames).permute(0, 3, 1, 2) / 127.5 - 1


def list_folder(folder: Path) -> list[Path]:
    """Everything but hidden files, with frame2 before frame10."""

    def with_numbers(path: Path) -> list[str | int]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]

    try:
        return sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=with_numbers)
    except OSError as error:
        raise Refused(f"{folder} cannot be read as a folder ({error.strerror}). Check data.folder.") from None


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in PICTURES and not path.is_dir()


def is_video(path: Path) -> bool:
    """A video file, or a folder of frames."""
    return any(map(is_picture, list_folder(path))) if path.is_dir() else path.suffix.lower() in VIDEOS


def hold_out(items: Sequence[Item]) -> dict[str, Sequence[Item]]:
    """The last tenth is for testing and the tenth before it for validation, each at least one item."""
    tenth = max(1, len(items) // 10)
    return {"train": items[: -2 * tenth], "val": items[-2 * tenth : -tenth], "test": items[-tenth:]}


class FrameReader:
    """Crops to the centre and scales. It refuses to hand out more than `limit_gb` in all."""

    def __init__(self, size: Size, limit_gb: float, stride: int = 1) -> None:
        self.size, self.limit_gb, self.stride = size, limit_gb, stride
        self.bytes_read = 0

    def read(self, path: Path) -> np.ndarray:
        """Every stride-th frame of a picture, a video or a folder of frames."""
        frames = []
        for frame in islice(open_frames(path), 0, None, self.stride):
            frames.append(np.asarray(ImageOps.fit(frame, self.size[::-1])))
            self.bytes_read += frames[-1].nbytes
            if self.bytes_read > self.limit_gb * 1e9:
                raise Refused(
                    f"At {path} the frames pass {self.limit_gb} GB of memory. Raise data.limit_gb or lower data.size."
                )
        return np.array(frames)


def open_frames(path: Path) -> Iterator[Image.Image]:
    if path.is_dir():
        yield from _open_folder(path)
    elif is_picture(path) or path.suffix.lower() == ".gif":
        yield from _open_picture(path)
    else:
        yield from _open_video(path)


def _open_folder(folder: Path) -> Iterator[Image.Image]:
    files = list(filter(is_picture, list_folder(folder)))
    first_size = None
    for file in files:
        for frame in _open_picture(file):
            first_size = first_size or frame.size
            if frame.size != first_size:
                raise Refused(
                    f"{file} is {frame.width}x{frame.height}, but {files[0].name} beside it is "
                    f"{first_size[0]}x{first_size[1]}. The frames of a video need one size: resize or remove it."
                )
            yield frame


def _open_picture(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as picture:
            # A camera's JPEG may hold a preview as a second frame.
            for frame in [picture] if picture.format == "MPO" else ImageSequence.Iterator(picture):
                if frame.mode.startswith(("I", "F")):
                    raise ValueError("it has more than 8 bits per pixel")
                upright = ImageOps.exif_transpose(frame).convert("RGBA")
                yield Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Refused(f"{file} cannot be read as a picture ({error}). Replace or remove it.") from None


def _open_video(file: Path) -> Iterator[Image.Image]:
    try:
        import av
    except ImportError:
        raise Refused(f"Reading {file} needs PyAV: pip install av. Or give a folder of frames.") from None
    try:
        with file.open("rb") as stream, av.open(stream, "r") as video:
            if not video.streams.video:
                raise Refused(f"{file} holds no video track. Remove it.")
            for frame in video.decode(video=0):
                # A phone stores an upright video on its side. Older releases of PyAV do not tell.
                yield frame.to_image().rotate(getattr(frame, "rotation", 0), expand=True)
    except (OSError, av.FFmpegError) as error:
        raise Refused(f"{file} cannot be read as a video ({error.strerror}). Replace or remove it.") from None
