"""A video U-Net that moves the newest clean frame into place, then corrects it."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unpause.recipes.vista import edm
from unpause.recipes.vista.layers import Attention, FrameConv, LoraLinear, double_size, zeroed
from unpause.recipes.vista.unet import (
    EMBEDDING,
    FEATURES,
    Condition,
    ages,
    as_features,
    check_size,
    embed_frames,
    embedder,
    newest_clean_frame,
)

UNIT_SPEED = 0.05  # of half the picture, per frame


class Denoised(NamedTuple):
    clip: Tensor
    moved: Tensor
    """The first guess at it: the newest clean frame, moved along the velocity field."""


class Block(nn.Module):
    """A residual block within each frame, whose channels the frame's embedding and the action scale and shift."""

    def __init__(self, width: int, embedding: int, rank: int, steered: bool) -> None:
        super().__init__()
        self.spread = FrameConv(width, width, 3, padding=1)
        self.modulate = zeroed(nn.Linear(embedding, 2 * width))
        self.action = zeroed(nn.Linear(embedding, 2 * width, bias=False)) if steered else None
        self.mix = LoraLinear(width // 2, width, rank)

    def forward(self, features: Tensor, embedding: Tensor, action: Tensor | None) -> Tensor:
        modulation = self.modulate(embedding)
        if self.action is not None:
            modulation = modulation + self.action(action)
        scale, shift = modulation[:, :, None, None].chunk(2, dim=-1)
        # Gated, because motion is a product: of a change in time and a slope in space.
        switch, signal = torch.addcmul(shift, self.spread(features), 1 + scale).chunk(2, dim=-1)
        return features + self.mix(switch.tanh() * signal)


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
        check_size(noisy, self.stride)
        _, out_scale, in_scale = edm.scalings(sigma)
        newest, change = newest_clean_frame(noisy, condition)
        age = ages(condition.given, noisy.shape[1])
        embedding = embed_frames(self, sigma, condition.given, age)
        action = None if self.embed_action is None else self.embed_action(condition.action[:, -1:].contiguous())
        steering = embedding, action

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


def move(clip: Tensor, shift: Tensor) -> Tensor:
    """Fetches each pixel from `shift` away, a coarse field (batch, frames, rows, columns, 2) in half pictures."""
    frames = clip.flatten(0, 1)
    shift = F.interpolate(shift.flatten(0, 1).movedim(-1, 1).float(), clip.shape[-2:], mode="bilinear").movedim(1, -1)
    rows, columns = (torch.linspace(-1, 1, side, device=clip.device) for side in clip.shape[-2:])
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1) + shift
    return F.grid_sample(frames, grid, padding_mode="border", align_corners=True).view_as(clip)
