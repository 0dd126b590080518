"""The data that runs of format 1 name in their stored configs. New runs take `VideoData`."""

import torch
from torch import Tensor
from torch.utils.data import Dataset

from unpause.recipes.clips.camera import CameraClips
from unpause.recipes.clips.footage import Video, VideoClips
from unpause.recipes.clips.videos import VideoData


class ClipData(VideoData):
    """A clip has one action, and no rate."""

    def built_in_clips(self, split: str) -> Dataset:
        return CameraClips(split, self.counts[split], self.lengths[split], self.size)

    def clips_of(self, video: Video, length: int) -> Dataset:
        return _WithMeanAction(video, length, self.rate)


class _WithMeanAction(VideoClips):
    def __getitem__(self, index: int) -> dict[str, Tensor]:
        action = self.video.actions[index : index + self.length].mean(0)
        return {"frames": super().__getitem__(index)["frames"], "action": torch.from_numpy(action).float()}
