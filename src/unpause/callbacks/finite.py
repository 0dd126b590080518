"""Finds tensors that hold NaN or infinity."""

import math
from typing import TypeVar

import torch
from torch import Tensor

from unpause.bridge.internals.foreach import norms

T = TypeVar("T")

_MANY = 64
_SHORT_BYTES = 2**13

STATISTICS = ("running_mean", "running_var")
"""The buffers of norm layers. Unlike a mask, they never hold an infinity on purpose."""


def is_finite(tensor: Tensor) -> bool:
    return bool(tensor.isfinite().all())


def non_finite(labelled: list[tuple[T, Tensor]]) -> list[T]:
    """Their labels. Norms take one device synchronisation for all, but also overflow on large finite values."""
    if len(labelled) > _MANY and all(map(math.isfinite, norms(_with_vectors_joined([one for _, one in labelled])))):
        return []
    pairs = zip(labelled, norms([tensor for _, tensor in labelled]), strict=True)
    return [label for (label, tensor), norm in pairs if not math.isfinite(norm) and not is_finite(tensor)]


@torch.no_grad()
def _with_vectors_joined(tensors: list[Tensor]) -> list[Tensor]:
    """Most tensors of a model are short vectors. On the CPU, one norm of them all is much quicker than one of each."""
    others: list[Tensor] = []
    vectors: dict[torch.dtype, list[Tensor]] = {}
    for one in tensors:
        is_plain = type(one) in (Tensor, torch.nn.Parameter) and one.is_cpu and one.layout is torch.strided
        is_short = is_plain and one.ndim == 1 and one.nbytes <= _SHORT_BYTES
        (vectors.setdefault(one.dtype, []) if is_short else others).append(one)
    return others + [torch.cat(some) for some in vectors.values()]
