"""The denoiser: a video U-Net, in which layers within each frame alternate with layers across frames."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unpause import Refused
from unpause.recipes.clips.sinusoids import sinusoids
from unpause.recipes.vista import edm
from unpause.recipes.vista.layers import (
    Attention,
    CrossAttention,
    FrameConv,
    LoraLinear,
    SpatialBlock,
    TemporalConv,
    double_size,
)

FEATURES = 32
EMBEDDING = 64
ACTION_FEATURES = 8  # for each number
CONTEXT_SIDE = 2  # the first frame becomes a square of tokens
FADING_SIGMA = 8
TYPICAL_ERROR = 0.2  # of the network's guess. Below this level, the noisy clip counts for more


class Condition(NamedTuple):
    first: Tensor
    """(batch, 3, height, width): the first frame, or zeros."""
    given: Tensor
    """(batch,): how many of the clip's first frames are clean."""
    action: Tensor
    """(batch, frames, numbers + 1): each frame's action and a 1, or zeros."""


def embedder(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, EMBEDDING), nn.SiLU(), nn.Linear(EMBEDDING, EMBEDDING))


class Level(nn.Module):
    """What happens at each size but the outermost, on the way down or up."""

    def __init__(self, width: int, rank: int, steered: bool) -> None:
        super().__init__()
        self.cross = nn.ModuleList(CrossAttention(width, EMBEDDING, CONTEXT_SIDE**2, rank, steered) for _ in range(2))
        self.spatial = nn.ModuleList(SpatialBlock(width, EMBEDDING, rank) for _ in range(2))
        self.temporal = TemporalConv(width, rank)

    def forward(self, features: Tensor, embedding: Tensor, context: Tensor, action: Tensor | None) -> Tensor:
        features = self.temporal(self.spatial[0](self.cross[0](features, context, action), embedding))
        return self.spatial[1](self.cross[1](features, context, action), embedding)


class VideoUNet(nn.Module):
    def __init__(self, widths: list[int], takes_given: bool, rank: int, action_size: int) -> None:
        super().__init__()
        self.stride = 2 ** len(widths)
        self.embed_noise = embedder(FEATURES)
        self.embed_given = embedder(FEATURES) if takes_given else None
        self.embed_age = embedder(FEATURES)
        self.embed_first = embedder(3 * 4**2)
        self.embed_action = embedder(3 * action_size * ACTION_FEATURES) if action_size else None

        self.enter = FrameConv(9, widths[0], 4, stride=2, padding=1)
        self.first, self.last = (SpatialBlock(widths[0], EMBEDDING, rank) for _ in range(2))
        self.shrink = nn.ModuleList(FrameConv(outer, inner, 2, stride=2) for outer, inner in pairwise(widths))
        self.down, self.up = (nn.ModuleList(Level(w, rank, action_size > 0) for w in widths[1:]) for _ in range(2))
        self.spatial = Attention(widths[-1], rank, across_frames=False)
        self.temporal = Attention(widths[-1], rank, across_frames=True)
        self.grow = nn.ModuleList(LoraLinear(inner, 4 * outer, rank) for outer, inner in pairwise(widths))
        self.leave = LoraLinear(widths[0], 4 * 3, rank)

    def forward(self, noisy: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        """The clean clip, as far as it can be told from `noisy`. Sigma is (batch, 1, 1, 1, 1)."""
        check_size(noisy, self.stride)
        clean = first_frames(condition.given, noisy.shape[1])
        embedding = embed_frames(self, sigma, condition.given, ages(condition.given, noisy.shape[1]))
        steering = embedding, self._context(condition.first), self._action(condition.action, condition.given)

        # Clean frames keep their size at every level. The others fade, so that pure noise distracts no layer.
        in_scale = edm.scalings(sigma)[2] / (1 + sigma / FADING_SIGMA)
        scaled = torch.where(clean[..., None, None, None], noisy, noisy * in_scale)
        features = self.first(self.enter(as_features(scaled, *newest_clean_frame(noisy, condition))), embedding)
        skips = []
        for shrink, level in zip(self.shrink, self.down, strict=True):
            skips.append(features)
            features = level(shrink(features), *steering)
        features = self.temporal(self.spatial(features))
        for level, grow in zip(reversed(self.up), reversed(self.grow), strict=True):
            features = skips.pop() + double_size(grow(level(features, *steering)))
        guess = double_size(self.leave(self.last(features, embedding))).movedim(-1, 2)
        # With EDM's own scalings, much of so small a network would go into cancelling the noise that they let past.
        return torch.lerp(guess.to(noisy.dtype), noisy, edm.scalings(sigma / TYPICAL_ERROR)[0])

    def _context(self, first: Tensor) -> Tensor:
        """A thumbnail in pieces. It stands in for the frame's CLIP embedding."""
        thumbnail = F.interpolate(first, (4 * CONTEXT_SIDE,) * 2, mode="area")
        return self.embed_first(F.pixel_unshuffle(thumbnail, 4).flatten(2).mT)

    def _action(self, marked: Tensor, given: Tensor) -> Tensor | None:
        """For each new frame its action, their sum up to it, and how far that is from holding the newest clean frame's.

        If actions are velocities, these are the speed, the trajectory and the turn.
        """
        if self.embed_action is None:
            return None
        action, known = marked.tensor_split([-1], dim=-1)
        # A single frame shows no motion that the model could have continued.
        course = action[torch.arange(len(given), device=given.device), given - 1] * (given[:, None] > 1)
        is_new = ~first_frames(given.clamp(min=1), action.shape[1])[..., None]
        numbers = [action * is_new, (action * is_new).cumsum(1), ((action - course[:, None]) * is_new).cumsum(1)]
        return known * self.embed_action(sinusoids(torch.cat(numbers, dim=-1), ACTION_FEATURES, fastest=1).flatten(2))


def check_size(clip: Tensor, stride: int) -> None:
    if clip.shape[-2] % stride or clip.shape[-1] % stride:
        raise Refused(f"data.size is {list(clip.shape[-2:])}. These model.widths need multiples of {stride}.")


def embed_frames(network: nn.Module, sigma: Tensor, given: Tensor, age: Tensor) -> Tensor:
    """For each frame: the noise level, by another embedding if the frame is clean, and the frame's age."""
    level = sinusoids(sigma.view(-1, 1).log() / 4, FEATURES, fastest=8)
    embedding = network.get_submodule("embed_noise")(level)
    if network.embed_given is not None:
        clean = first_frames(given, age.shape[1])
        embedding = torch.where(clean[..., None], network.get_submodule("embed_given")(level), embedding)
    return F.silu(embedding + network.get_submodule("embed_age")(sinusoids(age, FEATURES, fastest=1.5)))


def ages(given: Tensor, frames: int) -> Tensor:
    """How far each frame lies after the newest clean one."""
    return torch.arange(frames, device=given.device) - (given[:, None] - 1).clamp(min=0)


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
