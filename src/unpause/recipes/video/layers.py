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

    def forward(self, features: Tensor) -> Tensor:
        weight = self.weight + self.lora_up @ self.lora_down if self.rank else self.weight
        # Strided input takes another kernel when the weight is frozen, which would change the last bits.
        return F.linear(features.contiguous(), weight, self.bias)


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


def double_size(features: Tensor) -> Tensor:
    """Trades channels for twice the height and width."""
    return features.unflatten(-1, (2, 2, -1)).transpose(3, 4).flatten(2, 3).flatten(3, 4)
