"""Fingerprints of a model's weights or gradients. To read them all on the CPU would take longer than to save them."""

import math
from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

import torch
import xxhash
from torch import Tensor

from unpause.bridge.internals.tensor_guards import CachedByForm
from unpause.fingerprints.traces import HASH
from unpause.fingerprints.values import fingerprint
from unpause.state.contents import address_space

_BLOCK_BYTES = 4096
_PLAIN = (Tensor, torch.nn.Parameter)
_REAL = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


class _Plan:
    """What to read of tensors of these forms."""

    def __init__(self, tensors: list[Tensor], most_bytes: int) -> None:
        self.is_sampled = list(map(_lies_plainly_in_memory, tensors))
        tensors = list(compress(tensors, self.is_sampled))
        self._are_contiguous = all(map(Tensor.is_contiguous, tensors))
        self.shapes = [str(tuple(one.shape)) for one in tensors]
        self._spacing = math.ceil(sum(one.nbytes for one in tensors) / most_bytes) * _BLOCK_BYTES
        self._addresses: list[int] = []
        self._blocks: list[list[memoryview]] = []

    def checksums(self, tensors: list[Tensor]) -> Iterator[int]:
        """Weights stay where they are, so their blocks are found once."""
        if not self._are_contiguous:
            return map(self._checksum_of_copy, tensors)
        if (addresses := list(map(Tensor.data_ptr, tensors))) != self._addresses:
            memory = address_space()
            self._addresses, self._blocks = addresses, [self._blocks_of(one, memory) for one in tensors]
        return map(xxhash.xxh3_64_intdigest, map(b"".join, self._blocks))

    def _checksum_of_copy(self, tensor: Tensor) -> int:
        """One at a time, or a channels-last model would be in memory twice."""
        dense = tensor.detach().contiguous() if tensor.untyped_storage().nbytes() else tensor
        return xxhash.xxh3_64_intdigest(b"".join(self._blocks_of(dense, address_space())))

    def _blocks_of(self, tensor: Tensor, memory: memoryview) -> list[memoryview]:
        size = tensor.nbytes if tensor.untyped_storage().nbytes() else 0  # FSDP frees the storage under a tensor
        whole = memory[(start := tensor.data_ptr()) : start + size]
        if min(size, self._spacing) <= _BLOCK_BYTES:
            return [whole]
        return [whole[at : at + _BLOCK_BYTES] for at in range(0, size, self._spacing)]


class Sampler:
    """Reads evenly spaced blocks of each tensor, if those on the CPU together exceed `most_bytes`. A GPU reads all."""

    def __init__(self, most_bytes: int) -> None:
        self._plan_for = CachedByForm(lambda tensors: _Plan(tensors, most_bytes))

    def fingerprint_each(self, named: Mapping[str, Tensor]) -> dict[str, Any]:
        plan = self._plan_for(list(named.values()))
        sampled = list(compress(named.values(), plan.is_sampled))
        spelt = map(f"{HASH}{{:08x}} {{}}".format, plan.checksums(sampled), plan.shapes)
        pairs = zip(named.items(), plan.is_sampled, strict=True)
        return {name: next(spelt) if is_sampled else fingerprint(one) for (name, one), is_sampled in pairs}


def _lies_plainly_in_memory(tensor: Tensor) -> bool:
    if type(tensor) not in _PLAIN or tensor.dtype not in _REAL or not tensor.is_cpu or tensor.is_nested:
        return False
    return tensor.layout is torch.strided and tensor.numel() > 1
