"""The world model's network: a transformer that attends across the frames at a position, and within each frame.

Tokens are (batch, frames, positions, width).
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unpause import Refused
from unpause.recipes.clips.sinusoids import sinusoids


class Attention(nn.Module):
    """Among the tokens along the last axis but one. `bias` is (heads, tokens, tokens)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, tokens: Tensor, bias: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens.flatten(0, 1)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, bias[None].to(query.dtype))
        return self.out(attended.movedim(1, 2).reshape(tokens.shape))


class Mlp(nn.Module):
    """Gated, because motion is a product: of a change in time and a slope in space. It sees a token's neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.expand = nn.Conv2d(width, 2 * width, 3, padding=1)
        self.contract = nn.Linear(width, width)

    def forward(self, tokens: Tensor, grid: torch.Size) -> Tensor:
        expanded = self.expand(tokens.reshape(-1, *grid, tokens.shape[-1]).movedim(-1, 1)).movedim(1, -1)
        switch, signal = expanded.reshape(*tokens.shape[:-1], -1).chunk(2, dim=-1)
        return self.contract(F.silu(switch) * signal)


class Block(nn.Module):
    """Each frame's embedding scales and shifts what a branch is given (adaptive layer norm)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.modulate = nn.Linear(width, 8 * width)
        nn.init.zeros_(self.modulate.weight)
        nn.init.zeros_(self.modulate.bias)
        self.temporal, self.spatial = Attention(width, heads), Attention(width, heads)
        self.after_temporal, self.after_spatial = Mlp(width), Mlp(width)

    def forward(self, tokens: Tensor, embedding: Tensor, grid: torch.Size, in_time: Tensor, in_space: Tensor) -> Tensor:
        branches = (
            lambda normed: self.temporal(normed.transpose(1, 2), in_time).transpose(1, 2),
            lambda normed: self.after_temporal(normed, grid),
            lambda normed: self.spatial(normed, in_space),
            lambda normed: self.after_spatial(normed, grid),
        )
        for branch, modulation in zip(branches, self.modulate(embedding)[:, :, None].chunk(4, -1), strict=True):
            scale, shift = modulation.chunk(2, -1)
            tokens = tokens + branch(torch.addcmul(shift, F.layer_norm(tokens, tokens.shape[-1:]), 1 + scale))
        return tokens


class WorldTransformer(nn.Module):
    """Each token is a position's neighbourhood in one frame of the context, its change, and the noisy frame after it.

    No frame attends to a later one. So one pass trains on every frame of a clip, where a single noisy frame at the end
    would train on the last alone.
    """

    def __init__(self, channels: int, context: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or width % 4 or width % heads:
            raise Refused(f"model.width ({width}) must be a multiple of 4 and of model.heads ({heads}).")
        self.width, self.heads = width, heads
        self.embed = nn.Conv2d(3 * channels, width, 3, padding=1)
        self.embed_position = nn.Linear(width, width)
        self.embed_frame = nn.Embedding(context, width)
        self.embed_time, self.embed_rate = nn.Linear(width, width), nn.Linear(width, width)
        self.mix_embeddings = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.read_out = nn.Linear(width, channels)
        for parameter in self.embed_frame.weight, *self.embed_position.parameters():
            nn.init.zeros_(parameter)

    def forward(self, noisy: Tensor, context: Tensor, time: Tensor, rate: Tensor) -> Tensor:
        """Its estimate of the clean latents. `noisy[:, i]` follows `context[:, i]`, at the flow's `time[:, i]`."""
        batch, frames, _, *sides = noisy.shape
        grid, order = torch.Size(sides), torch.arange(frames, device=noisy.device)
        places = torch.cartesian_prod(*(torch.arange(side, device=noisy.device) for side in grid))
        # The less of the frame it holds, the less of the noisy input goes in.
        faded, changes = noisy * (1 - time)[..., None, None, None], context.diff(dim=1, prepend=context[:, :1])
        inputs = torch.cat([faded, context, changes], dim=2).flatten(0, 1)
        tokens = self.embed(inputs).flatten(2).mT.unflatten(0, (batch, frames)).contiguous()
        tokens = tokens + self.embed_position(sinusoids(places, self.width // 2, fastest=2).flatten(1))
        embedding = self.mix_embeddings(
            self.embed_time(sinusoids(time, self.width, fastest=20))
            + self.embed_rate(sinusoids(rate.log(), self.width, fastest=2))[:, None]
            + self.embed_frame(order)
        )
        biases = looking_back(order, self.heads), looking_around(places, self.heads)
        for block in self.blocks:
            tokens = block(tokens, embedding, grid, *biases)
        return self.read_out(tokens).mT.unflatten(-1, grid)


def looking_back(frames: Tensor, heads: int) -> Tensor:
    """Three heads in four lean to the frame before, and the others to the one before that."""
    age, favourite = frames[:, None] - frames, 1 + (torch.arange(heads, device=frames.device) % 4 == 3)
    return (-2.0 * (age - favourite[:, None, None]).abs()).masked_fill(age < 0, -math.inf)


def looking_around(places: Tensor, heads: int) -> Tensor:
    """Each head leans to the neighbours on another side. A short run has no time to learn which positions are near."""
    angles = 2 * math.pi * torch.arange(heads, device=places.device) / heads
    sides = torch.stack([angles.cos(), angles.sin()], dim=-1)[:, None, None]
    return -1.5 * (places - places[:, None] - sides).norm(dim=-1)
