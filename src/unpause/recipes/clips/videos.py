"""The data of the tokenizer, world model and video recipes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from unpause import Refused
from unpause.recipes.clips.files import FrameReader, as_size
from unpause.recipes.clips.footage import Video, VideoClips, read_videos, split_videos
from unpause.recipes.clips.scenes import RATE, Scenes
from unpause.recipes.clips.starts import Action, example_action, read_start, requested_actions


class VideoData(pl.LightningDataModule):
    """Batches of {"frames": (batch, frames, 3, height, width), "action": (batch, frames, numbers), "rate": (batch,)}.

    Args:
        folder: Your videos or frames. Without it, balls bounce in front of the photos in this package.
        stride: Keep every stride-th frame of your videos.
        action_size: How many numbers to read for each frame from NAME.csv, beside your video NAME.
        limit_gb: The most memory that your videos may take, at `size`.
        val_clips, test_clips: The most held-out clips to score.
        start, new_frames: `predict` continues this picture, video or folder of frames by so many frames.
        action: For `predict`, a row of numbers for each new frame. The last row holds to the end.
        past_action: The row of the start's last frame. Without it, zeros: the camera stood still.
        held_out_frames: Held-out clips have this many in place of `frames`, or as many as the held-out videos allow.
        rate: How many frames a second your videos have, after `stride`.
        turns: The chance, at each frame of a built-in clip, that the camera takes a new course.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        frames: int,
        batch_size: int,
        folder: str | None = None,
        stride: int = 1,
        action_size: int = 0,
        limit_gb: float = 4,
        val_clips: int = 16,
        test_clips: int = 128,
        num_workers: int = 0,
        start: str | None = None,
        new_frames: int = 16,
        action: Action | None = None,
        past_action: Sequence[float] | None = None,
        held_out_frames: int | None = None,
        rate: float = RATE,
        turns: float = 0.1,
    ) -> None:
        super().__init__()
        held_out_frames = frames if held_out_frames is None else held_out_frames
        if min(frames, held_out_frames, batch_size, stride, val_clips, test_clips) < 1:
            raise Refused(
                "data.frames, held_out_frames, batch_size, stride, val_clips and test_clips must each be at least 1."
            )
        if not (rate > 0 and 0 <= turns <= 1):
            raise Refused("data.rate must be above 0, and data.turns is a chance from 0 to 1.")
        if folder is None and (((stride, rate) != (1, RATE) and start is None) or action_size not in (0, 2)):
            raise Refused(
                f"The built-in clips have a stride of 1, a rate of {RATE} and actions of 2 numbers. "
                "Add data.folder=FOLDER."
            )
        self.action, self.actions = action, requested_actions(new_frames, action, past_action, action_size)
        self.start, self.new_frames, self.rate, self.turns = start, new_frames, rate, turns
        self.size, self.batch_size, self.num_workers = as_size(size), batch_size, num_workers
        self.folder, self.stride, self.action_size, self.limit_gb = folder, stride, action_size, limit_gb
        self.lengths = {"train": frames, "val": held_out_frames, "test": held_out_frames}
        self.counts = {"train": 100_000, "val": val_clips, "test": test_clips}
        self.splits: dict[str, Dataset] = {}

    def setup(self, stage: str) -> None:
        if self.splits or stage == "predict":
            return
        if self.folder is None:
            self.splits = {split: self.built_in_clips(split) for split in self.counts}
            return
        videos = read_videos(
            Path(str(self.folder)).expanduser(), self.size, self.stride, self.action_size, self.limit_gb
        )
        for split, part in split_videos(videos, self.lengths["train"], self.lengths["test"]).items():
            self.splits[split] = ConcatDataset([self.clips_of(video, length) for video, length in part])

    def built_in_clips(self, split: str) -> Dataset:
        return Scenes(split, self.counts[split], self.lengths[split], self.size, self.turns)

    def clips_of(self, video: Video, length: int) -> Dataset:
        return VideoClips(video, length, self.rate)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.splits["train"], self.batch_size, shuffle=True, num_workers=self.num_workers)

    def val_dataloader(self) -> DataLoader:
        return self._held_out("val")

    def test_dataloader(self) -> DataLoader:
        return self._held_out("test")

    def predict_dataloader(self) -> DataLoader:
        if self.start is None:
            raise Refused(
                "There is nothing to continue. Add data.start=PATH: a picture, a video or a folder of frames."
            )
        if self.action_size and self.action is None:
            raise Refused(f"This model follows an action. Add one, such as {example_action(self.action_size)}.")
        frames = read_start(Path(str(self.start)).expanduser(), FrameReader(self.size, self.limit_gb, self.stride))
        request = {"frames": frames, "action": self.actions, "rate": float(self.rate)}
        request |= {"new_frames": self.new_frames, "clip_frames": self.lengths["train"]}
        return DataLoader([request])  # type: ignore[arg-type]

    def _held_out(self, split: str) -> DataLoader:
        # A fixed shuffle: neighbouring clips of a video are nearly the same, and a batch should not be.
        clips = self.splits[split]
        chosen = np.random.default_rng(0).permutation(len(clips))[: self.counts[split]]  # type: ignore[arg-type]
        return DataLoader(Subset(clips, chosen.tolist()), self.batch_size, num_workers=self.num_workers)
