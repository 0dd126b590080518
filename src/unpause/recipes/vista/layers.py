"""The layers of the video U-Net. Features are (batch, frames, height, width, channels).

Whatever the last stage adds starts at zero, so that it begins as the very function that the stage before learnt.
"""

from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Layer = TypeVar("Layer", bound=nn.Module)


def zeroed(layer: Layer) -> Layer:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class LoraLinear(nn.Linear):
    """W x + B A x. With a rank of 0 it is a plain linear layer, and W has the same name either way."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__(inputs, outputs)
        self.rank = rank
        if rank:
            self.lora_down = nn.Parameter(torch.randn(rank, inputs) / rank)
            self.lora_up = nn.Parameter(torch.zeros(outputs, rank))

    def adapted_weight(self) -> Tensor:
        return self.weight + self.lora_up @ self.lora_down if self.rank else self.weight

    def forward(self, features: Tensor) -> Tensor:
        # Strided input takes another kernel when the weight is frozen, which would change the last bits.
        return F.linear(features.contiguous(), self.adapted_weight(), self.bias)


class LoraConv(LoraLinear):
    """A convolution over the two axes before the channels, which keeps their sizes."""

    def __init__(self, inputs: int, outputs: int, kernel: tuple[int, int], rank: int) -> None:
        super().__init__(inputs * kernel[0] * kernel[1], outputs, rank)
        self.kernel = kernel

    def forward(self, features: Tensor) -> Tensor:
        weight = self.adapted_weight().unflatten(1, (*self.kernel, -1)).movedim(-1, 1)
        padding = self.kernel[0] // 2, self.kernel[1] // 2
        planes = F.conv2d(features.flatten(0, -4).movedim(-1, 1), weight, self.bias, padding=padding)
        return planes.movedim(1, -1).reshape(*features.shape[:-1], -1)


class FrameConv(nn.Conv2d):
    """A convolution of each frame by itself."""

    def forward(self, features: Tensor) -> Tensor:
        frames = super().forward(features.flatten(0, 1).movedim(-1, 1))
        return frames.movedim(1, -1).unflatten(0, features.shape[:2])


class Attention(nn.Module):
    """Among the positions of each frame, or among the frames at each position."""

    def __init__(self, width: int, rank: int, across_frames: bool) -> None:
        super().__init__()
        self.axis = 1 if across_frames else 2
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (LoraLinear(width, width, rank) for _ in range(4))

    def forward(self, features: Tensor) -> Tensor:
        tokens = self.norm(features).flatten(2, 3).transpose(self.axis, 2)
        attended = F.scaled_dot_product_attention(self.query(tokens), self.key(tokens), self.value(tokens))
        return features + self.out(attended).transpose(self.axis, 2).reshape_as(features)


class CrossAttention(nn.Module):
    """From each position to the tokens of the first frame. A frame's action adds to their keys and values."""

    def __init__(self, width: int, embedding: int, tokens: int, rank: int, steered: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query, self.out = LoraLinear(width, width, rank), LoraLinear(width, width, rank)
        self.key_and_value = LoraLinear(embedding, 2 * width, rank)
        # Each token gets its own share, since the softmax would not notice one that all keys have.
        self.action = zeroed(nn.Linear(embedding, tokens * 2 * width, bias=False)) if steered else None

    def forward(self, features: Tensor, context: Tensor, action: Tensor | None) -> Tensor:
        """`context` is (batch, tokens, embedding), and `action` (batch, frames, embedding)."""
        both = self.key_and_value(context)[:, None].repeat(1, features.shape[1], 1, 1)
        if self.action is not None:
            both = both + self.action(action).view_as(both)
        key, value = both.chunk(2, dim=-1)
        query = self.query(self.norm(features)).flatten(2, 3)
        shares = (key @ query.mT / key.shape[-1] ** 0.5).softmax(-2)
        # The shares sum to 1, so the few values can pass the last layer in place of the many positions.
        return features + (shares.mT @ self.out(value)).view_as(features)


class SpatialBlock(nn.Module):
    """A residual block within each frame, whose channels the frame's embedding scales and shifts."""

    def __init__(self, width: int, embedding: int, rank: int) -> None:
        super().__init__()
        self.modulate = zeroed(nn.Linear(embedding, 2 * width))
        self.spread = LoraConv(width, 2 * width, (3, 3), rank)
        self.mix = LoraLinear(width, width, rank)

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulate(embedding)[:, :, None, None].chunk(2, dim=-1)
        normed = torch.addcmul(shift, F.layer_norm(features, features.shape[-1:]), 1 + scale)
        # Gated, because motion is a product: of a change in time and a slope in space.
        switch, signal = self.spread(normed).chunk(2, dim=-1)
        return features + self.mix(F.silu(switch) * signal)


class TemporalConv(nn.Module):
    """A residual convolution over each frame and its two neighbours."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.conv = LoraConv(width, width, (3, 1), rank)
        nn.init.zeros_(self.conv.weight)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.conv(F.silu(features).flatten(2, 3)).view_as(features)


def double_size(features: Tensor) -> Tensor:
    """Trades channels for twice the height and width."""
    return features.unflatten(-1, (2, 2, -1)).transpose(3, 4).flatten(2, 3).flatten(3, 4)
