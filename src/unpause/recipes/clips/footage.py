"""Clips cut from a user's own videos, which are held in memory at the training size."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from unpause import Refused
from unpause.recipes.clips.files import (
    VIDEOS,
    FrameReader,
    Size,
    hold_out,
    is_picture,
    is_video,
    list_folder,
    to_floats,
)


@dataclass
class Video:
    path: Path
    frames: np.ndarray
    actions: np.ndarray
    """One row for each frame. It has no columns where the recipe takes no actions."""

    def cut(self, start: int, stop: int | None) -> "Video":
        return Video(self.path, self.frames[start:stop], self.actions[start:stop])


class VideoClips(Dataset):
    """Every run of `length` frames in one video."""

    def __init__(self, video: Video, length: int, rate: float) -> None:
        self.video, self.length, self.rate = video, length, rate

    def __len__(self) -> int:
        return len(self.video.frames) - self.length + 1

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        clip = self.video.cut(index, index + self.length)
        action, rate = torch.from_numpy(clip.actions).float(), torch.tensor(float(self.rate))
        return {"frames": to_floats(clip.frames), "action": action, "rate": rate}


def read_videos(folder: Path, size: Size, stride: int, action_size: int, limit_gb: float) -> list[Video]:
    videos, reader = [], FrameReader(size, limit_gb, stride)
    for path in find_videos(folder):
        frames = reader.read(path)
        videos.append(Video(path, frames, read_actions(path, len(frames), stride, action_size)))
    return videos


def find_videos(folder: Path) -> list[Path]:
    if folder.is_file() and is_video(folder):
        return [folder]
    entries = list_folder(folder)
    if videos := list(filter(is_video, entries)):
        return videos
    if any(map(is_picture, entries)):
        return [folder]
    raise Refused(f"{folder} holds no videos ({', '.join(VIDEOS)}), folders of frames or frames. Check data.folder.")


def read_actions(video: Path, frames: int, stride: int, size: int) -> np.ndarray:
    if size == 0:
        return np.zeros((frames, 0))
    file = Path(f"{video.absolute()}.csv") if video.is_dir() else video.with_suffix(".csv")
    wanted = f"It needs a line of {size} numbers (model.action_size) with commas between for each frame of {video}."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # an empty file is refused below
            rows = np.loadtxt(file, delimiter=",", quotechar='"', ndmin=2, encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise Refused(f"{file} cannot be read ({error}). {wanted}") from None
    if rows[::stride].shape != (frames, size):
        raise Refused(f"{file} has {len(rows)} lines of {rows.shape[1]}. {wanted}")
    if not np.isfinite(rows).all():
        raise Refused(f"{file} holds nan or inf. {wanted}")
    return rows[::stride]


def split_videos(videos: list[Video], length: int, wanted: int) -> dict[str, list[tuple[Video, int]]]:
    """Holds out whole videos. Of one or two, it holds out the end of each, so no frame is in two splits.

    Each comes with the length of its clips. Held-out ones have `wanted` frames, if the videos are long enough.
    """
    parts = 1 if len(videos) >= 3 else 3
    needed = parts * length
    if short := [f"{video.path} ({len(video.frames)})" for video in videos if len(video.frames) < needed]:
        raise Refused(
            f"A video needs {needed} frames here, and these have fewer: {', '.join(short)}. "
            "Remove them, or lower data.frames or data.stride."
        )
    if parts == 1:
        splits = hold_out(videos)
        held = min(wanted, *(len(video.frames) for video in (*splits["val"], *splits["test"])))
    else:
        held = min(wanted, *(len(video.frames) // parts for video in videos))
        ends = [(video, max(held, len(video.frames) // 10)) for video in videos]
        splits = {
            "train": [video.cut(0, -2 * end) for video, end in ends],
            "val": [video.cut(-2 * end, -end) for video, end in ends],
            "test": [video.cut(-end, None) for video, end in ends],
        }
    return {name: [(video, length if name == "train" else held) for video in part] for name, part in splits.items()}
