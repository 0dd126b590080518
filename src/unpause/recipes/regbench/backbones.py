"""Backbones for `unpause.sequence`: each maps (batch, length, width) features and a state to the same again."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

Past = tuple[Tensor, list[Tensor]]
"""A stack's state: the tokens so far, and what each block's mixer was given for them."""


class NgramHead(nn.Module):
    """Attention with nothing to learn: the mean of what followed earlier occurrences of the last `order` tokens.

    With order 0 that is the mean of all that came before. `start` is the token that is taken to precede the sequence.
    """

    def __init__(self, width: int, order: int) -> None:
        super().__init__()
        self.order, self.start = order, -1
        self.from_matches = nn.Linear(width, width)
        self.from_here = nn.Linear(width, width)

    def forward(self, features: Tensor, tokens: Tensor, first: int) -> Tensor:
        """The outputs for the positions from `first` on."""
        matches = self.matches(tokens, first).to(features.dtype)
        followers = matches @ features / matches.sum(-1, keepdim=True).clamp(min=1)
        return self.from_matches(followers) + self.from_here(features[:, first:])

    def matches(self, tokens: Tensor, first: int) -> Tensor:
        """Whether j is earlier than i, and the run of tokens just before j equals the run that ends at i."""
        padded, length = pad(tokens, (self.order, 0), value=self.start), tokens.shape[1] + 1
        ids = tokens.new_zeros(len(tokens), length)
        for place in range(self.order):  # number the distinct runs, so that one comparison does
            ids = (ids * (padded.max() + 2) + padded[:, place : place + length]).unique(return_inverse=True)[1]
        return (ids[:, 1 + first :, None] == ids[:, None, :-1]).tril(first - 1)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.dropout = heads, 0.0
        self.queries_keys_values = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, features: Tensor, tokens: Tensor, first: int) -> Tensor:
        queries, keys, values = (
            self.queries_keys_values(features).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        dropout = self.dropout if self.training else 0.0
        if first == 0:
            mixed = scaled_dot_product_attention(queries, keys, values, dropout_p=dropout, is_causal=True)
        else:
            positions = torch.arange(tokens.shape[1], device=tokens.device)
            mixed = scaled_dot_product_attention(
                queries[:, :, first:], keys, values, positions[first:, None] >= positions, dropout
            )
        return self.output(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, mixer: nn.Module, width: int, expansion: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mixer = mixer
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, expansion * width), nn.GELU(), nn.Linear(expansion * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: Tensor, tokens: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        features = self.norm(hidden) if past is None else torch.cat([past, self.norm(hidden)], 1)
        hidden = hidden + self.dropout(self.mixer(features, tokens, features.shape[1] - hidden.shape[1]))
        return hidden + self.dropout(self.mlp(hidden)), features


class Stack(nn.Module):
    """Residual blocks around the given mixers."""

    def __init__(self, mixers: Sequence[nn.Module], width: int, expansion: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Block(mixer, width, expansion, dropout) for mixer in mixers)
        self.norm = nn.LayerNorm(width)
        self.input_dropout: nn.Module | None = None

    def forward(self, hidden: Tensor, state: Past | None, inputs: Tensor) -> tuple[Tensor, Past]:
        tokens = inputs if state is None else torch.cat([state[0], inputs], 1)
        if self.input_dropout is not None:
            hidden = self.input_dropout(hidden)
        pasts = []
        for index, block in enumerate(self.layers):
            hidden, past = block(hidden, tokens, None if state is None else state[1][index])
            pasts.append(past)
        return self.norm(hidden), (tokens, pasts)


class NgramHeads(Stack):
    def __init__(self, width: int, orders: Sequence[int], expansion: int, dropout: float) -> None:
        super().__init__([NgramHead(width, order) for order in orders], width, expansion, dropout)


class Transformer(Stack):
    """Causal attention, with learned positions for the longest of RegBench's examples."""

    def __init__(self, width: int, depth: int, heads: int, expansion: int, dropout: float) -> None:
        super().__init__([Attention(width, heads) for _ in range(depth)], width, expansion, dropout)
        self.positions = nn.Embedding(1024, width)

    def forward(self, hidden: Tensor, state: Past | None, inputs: Tensor) -> tuple[Tensor, Past]:
        first = 0 if state is None else state[0].shape[1]
        positions = torch.arange(first, first + inputs.shape[1], device=inputs.device)
        return super().forward(hidden + self.positions(positions), state, inputs)


class Chain(nn.Module):
    """Backbones one after another, each with its own state. Any of them may be `NgramHeads`."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(parts)

    def forward(self, hidden: Tensor, state: list[Any] | None, inputs: Tensor) -> tuple[Tensor, list[Any]]:
        states = []
        for part, past in zip(self.layers, state or [None] * len(self.layers), strict=True):
            extras = {"inputs": inputs} if "inputs" in inspect.signature(part.forward).parameters else {}
            hidden, past = part(hidden, past, **extras)
            states.append(past)
        return hidden, states
