"""The try-on U-Net. Convolutions see one frame; self-attention, at the innermost levels, sees the whole clip."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(width, max(1, width // 8)), nn.Linear(width, max(1, width // 8))
        self.value = nn.Linear(width, width)
        self.gain = nn.Parameter(torch.zeros(()))

    def forward(self, features: Tensor, clips: int) -> Tensor:
        last = features.movedim(1, -1)
        tokens = last.reshape(clips, -1, last.shape[-1])
        attended = (self.query(tokens) @ self.key(tokens).mT).softmax(-1) @ self.value(tokens)
        return features + self.gain * attended.view_as(last).movedim(-1, 1)


def layer(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, padding=1), nn.GroupNorm(1, outputs), nn.GELU())


class UNet(nn.Module):
    """`widths[0]` is at the picture's own size, and each further level halves it."""

    def __init__(self, inputs: int, outputs: int, widths: list[int]) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.enter = nn.Sequential(nn.Conv2d(inputs, widths[0], 3, padding=1), nn.GELU())
        self.down = nn.ModuleList(layer(outer, inner, 4, stride=2) for outer, inner in steps)
        self.attend = nn.ModuleDict({str(level): SelfAttention(steps[level][1]) for level in range(len(steps))[-2:]})
        self.up = nn.ModuleList(layer(outer + inner, outer, 3, stride=1) for outer, inner in steps[1:])
        self.leave = nn.Sequential(
            nn.Conv2d(sum(widths[:2]), widths[0], 1), nn.GELU(), nn.Conv2d(widths[0], outputs, 1)
        )

    def forward(self, clips: Tensor) -> Tensor:
        skips = [self.enter(clips.flatten(0, 1).contiguous(memory_format=torch.channels_last))]
        for level, down in enumerate(self.down):
            features = down(skips[-1])
            skips.append(self.attend[str(level)](features, len(clips)) if str(level) in self.attend else features)
        features = skips.pop()
        for up in [*reversed(self.up), self.leave]:
            skip = skips.pop()
            features = up(torch.cat([skip, F.interpolate(features, skip.shape[-2:], mode="bilinear")], dim=1))
        return features.unflatten(0, clips.shape[:2])
