"""The denoiser: a video U-Net that moves the newest clean frame into place, then corrects it.

A network this small cannot learn to carry a picture across the frame through its convolutions. So its way down ends
in a velocity field, and EDM's scalings are centred on the moved frame, not on zero.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unpause import Refused
from unpause.recipes.clips.sinusoids import sinusoids
from unpause.recipes.video import edm
from unpause.recipes.video.layers import Attention, Block, FrameConv, LoraLinear, double_size, zeroed

FEATURES = 32
EMBEDDING = 64
UNIT_SPEED = 0.05  # of half the picture, per frame


class Condition(NamedTuple):
    first: Tensor
    """(batch, 3, height, width): the first frame, or zeros."""
    given: Tensor
    """(batch,): how many of the clip's first frames are clean."""
    action: Tensor
    """(batch, numbers + 1): the action and a 1, or zeros."""


class Denoised(NamedTuple):
    clip: Tensor
    moved: Tensor
    """The first guess at it: the newest clean frame, moved along the velocity field."""


def embedder(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, EMBEDDING), nn.SiLU(), nn.Linear(EMBEDDING, EMBEDDING))


class VideoUNet(nn.Module):
    def __init__(self, widths: list[int], takes_given: bool, rank: int, action_size: int) -> None:
        super().__init__()
        self.stride = 2 ** len(widths)
        self.embed_noise = embedder(FEATURES)
        self.embed_given = embedder(FEATURES) if takes_given else None
        self.embed_age = embedder(FEATURES)
        self.embed_action = embedder(action_size + 1) if action_size else None

        self.enter = FrameConv(9, widths[0], 4, stride=2, padding=1)
        self.down = nn.ModuleList(Block(width, EMBEDDING, rank, action_size > 0) for width in widths)
        self.shrink = nn.ModuleList(FrameConv(outer, inner, 2, stride=2) for outer, inner in pairwise(widths))
        self.spatial = Attention(widths[-1], rank, across_frames=False)
        self.temporal = Attention(widths[-1], rank, across_frames=True)
        self.to_velocity = zeroed(nn.Linear(widths[-1], 2))
        self.action_to_velocity = zeroed(nn.Linear(EMBEDDING, 2, bias=False)) if action_size else None

        self.enter_moved = FrameConv(6, widths[0], 4, stride=2, padding=1)
        self.grow = nn.ModuleList(LoraLinear(inner, 4 * outer, rank) for outer, inner in pairwise(widths))
        self.up = nn.ModuleList(Block(width, EMBEDDING, rank, action_size > 0) for width in widths[:-1])
        self.to_distrust = nn.Linear(EMBEDDING, 1)
        self.leave = LoraLinear(widths[0], 4 * 3, rank)

    def forward(self, noisy: Tensor, sigma: Tensor, condition: Condition) -> Denoised:
        """The clean clip, as far as it can be told from `noisy`. Sigma is (batch, 1, 1, 1, 1)."""
        if noisy.shape[-2] % self.stride or noisy.shape[-1] % self.stride:
            raise Refused(f"data.size is {list(noisy.shape[-2:])}. These model.widths need multiples of {self.stride}.")
        _, out_scale, in_scale = edm.scalings(sigma)
        newest, change = newest_clean_frame(noisy, condition)
        age = torch.arange(noisy.shape[1], device=noisy.device) - (condition.given[:, None] - 1).clamp(min=0)
        steering = embedding, action = self._embed(sigma, age, condition)

        features = self.enter(as_features((noisy - newest) * in_scale, newest / 2, change))
        skips = [self.down[0](features, *steering)]
        for shrink, block in zip(self.shrink, self.down[1:], strict=True):
            skips.append(block(shrink(skips[-1]), *steering))
        features = self.temporal(self.spatial(skips.pop()))
        velocity = self.to_velocity(features)
        if self.action_to_velocity is not None:
            velocity = velocity + self.action_to_velocity(action)[:, :, None, None]
        moved = move(newest, UNIT_SPEED * velocity * age[..., None, None, None])

        skips[0] = skips[0] + self.enter_moved(as_features((noisy - moved) * in_scale, moved / 2))
        for grow, block in zip(reversed(self.grow), reversed(self.up), strict=True):
            features = block(skips.pop() + double_size(grow(features)), *steering)
        correction = double_size(self.leave(features)).movedim(-1, 2)
        # Where the moved frame is good, less of the noisy one should pass than unit variance suggests.
        skip_scale, _, _ = edm.scalings(sigma * (1 + self.to_distrust(embedding)).exp()[..., None, None])
        return Denoised(moved + skip_scale * (noisy - moved) + out_scale * correction, moved)

    def _embed(self, sigma: Tensor, age: Tensor, condition: Condition) -> tuple[Tensor, Tensor | None]:
        """An embedding for each frame, and one for the action."""
        level = sinusoids(sigma.view(-1, 1).log() / 4, FEATURES, fastest=8)
        embedding = self.embed_noise(level)
        if self.embed_given is not None:
            clean = first_frames(condition.given, age.shape[1])
            embedding = torch.where(clean[..., None], self.embed_given(level), embedding)
        embedding = F.silu(embedding + self.embed_age(sinusoids(age, FEATURES, fastest=1.5)))
        return embedding, None if self.embed_action is None else self.embed_action(condition.action[:, None])


def first_frames(counts: Tensor, frames: int) -> Tensor:
    return torch.arange(frames, device=counts.device) < counts[:, None]


def newest_clean_frame(clip: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
    """That frame and its change from the clean one before, if there is one, both repeated to the clip's shape."""
    each, given = torch.arange(len(clip), device=clip.device), condition.given
    newest, before = (clip[each, (given - back).clamp(min=0)] for back in (1, 2))
    frame = torch.where(given.view(-1, 1, 1, 1) > 0, newest, condition.first)
    return frame[:, None].expand_as(clip), (newest - before)[:, None].expand_as(clip)


def as_features(*clips: Tensor) -> Tensor:
    return torch.cat([clip.movedim(2, -1) for clip in clips], dim=-1)


def move(clip: Tensor, shift: Tensor) -> Tensor:
    """Fetches each pixel from `shift` away, a coarse field (batch, frames, rows, columns, 2) in half pictures."""
    frames = clip.flatten(0, 1)
    shift = F.interpolate(shift.flatten(0, 1).movedim(-1, 1).float(), clip.shape[-2:], mode="bilinear").movedim(1, -1)
    rows, columns = (torch.linspace(-1, 1, side, device=clip.device) for side in clip.shape[-2:])
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1) + shift
    return F.grid_sample(frames, grid, padding_mode="border", align_corners=True).view_as(clip)
