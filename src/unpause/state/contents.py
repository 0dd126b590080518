"""Tells a change in a value that is too large to copy, as far as a budget allows."""

import contextlib
import ctypes
import math
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash

from unpause.state.kinds import CONTAINERS, has_values, is_open
from unpause.state.raw import copy_of, fields_of, is_a

_SAMPLED_ELEMENTS = 1024
# Time is reckoned from sizes and not read from the clock, so that every launch and rank looks at the same values.
_SECONDS_PER_BYTE, _SECONDS_PER_PICKLED_BYTE, _SECONDS_PER_OBJECT = 2e-10, 2e-8, 1e-5
_SECONDS_PER_LIMIT_BYTE = 0.1 / (16 * 2**20)
# All copies together may take this many times the limit. Those under a 256th of it are always made.
_COPIES_PER_LIMIT, _ALWAYS_COPIED = 8, 1 / 256


class Budget:
    """The memory for copies of baselines, and the time that each save may spend on hashing the rest."""

    def __init__(self, limit_bytes: int, copies_large: bool = True) -> None:
        self._limit_bytes = limit_bytes
        self.bytes = _COPIES_PER_LIMIT * limit_bytes if copies_large else 0
        self.seconds = _SECONDS_PER_LIMIT_BYTE * limit_bytes

    def may_copy(self, size: int) -> bool:
        fits = size <= self._limit_bytes * _ALWAYS_COPIED or size <= min(self._limit_bytes, self.bytes)
        self.bytes -= size if fits else 0
        return fits

    def may_hash(self, size: int) -> bool:
        return self.may_spend(size * _SECONDS_PER_BYTE)

    def may_spend(self, seconds: float) -> bool:
        fits = seconds <= self.seconds
        self.seconds -= seconds if fits else 0
        return fits


def hash_values(values: Any) -> int:
    """Of a tensor's or an array's elements. Checkpoints store it, so it must never change."""
    if is_a(values, torch.Tensor):
        flat = values.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
        if flat.numel() == 0:
            return 0
        flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
        # Tensor.numpy() would forbid the model to resize this tensor ever after.
        return xxhash.xxh3_64_intdigest(np.from_dlpack(flat.view(torch.uint8)).data)
    array = np.asarray(values)
    if array.dtype.hasobject or array.size == 0:
        return xxhash.xxh3_64_intdigest(array.tobytes())
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def hash_storage(storage: torch.UntypedStorage) -> int:
    """Of one on the CPU."""
    start = storage.data_ptr()
    return xxhash.xxh3_64_intdigest(address_space()[start : start + storage.nbytes()])


def address_space() -> memoryview:
    """All of the process's memory. To slice it is many times quicker than to ask torch for a tensor's bytes."""
    return memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")


def sample_of(values: Any) -> Any:
    """A view of about a thousand elements, evenly spread."""
    values = values.detach() if is_a(values, torch.Tensor) else np.asarray(values)
    if math.prod(values.shape) <= _SAMPLED_ELEMENTS:
        return values
    each = round(_SAMPLED_ELEMENTS ** (1 / values.ndim))
    return values[tuple(slice(None, None, size // each + 1) for size in values.shape)]


def hash_deeply(
    value: object, seconds: float = math.inf, is_known: Callable[[object], object] | None = None
) -> tuple[int, float] | None:
    """A hash of all that the value holds, and what it cost. None if it would cost more than `seconds`.

    Objects that `is_known` accepts count by identity. Without it the value must be plain, and then equal values have
    equal hashes in all processes.
    """
    hasher = _Hasher(seconds, is_known)
    with contextlib.suppress(TimeoutError, RecursionError):
        hasher.dump(value)
        return hasher.hash.intdigest(), hasher.spent
    return None


class _Hasher(pickle.Pickler):
    """Pickle goes through built-in containers at the speed of C. It is never left to ask an object about itself."""

    def __init__(self, seconds: float, is_known: Callable[[object], object] | None) -> None:
        self._seconds, self._is_known = seconds, is_known
        self.hash, self.spent = xxhash.xxh3_64(), 0.0
        super().__init__(self)
        self.fast = is_known is None  # without a memo, which tells equal objects from identical ones

    def write(self, data: Any) -> None:
        self._spend(len(data) * _SECONDS_PER_PICKLED_BYTE)
        self.hash.update(data)

    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        self._spend(_SECONDS_PER_OBJECT)
        return list, (), self._content(value)

    def _content(self, value: Any) -> object:
        if is_a(value, torch.nn.Module) or (self._is_known and self._is_known(value)):
            return id(value)
        if has_values(value) or is_a(value, np.generic):
            self._spend(value.nbytes * _SECONDS_PER_BYTE)
            return tuple(value.shape), hash_values(value)
        if is_a(value, CONTAINERS):
            return copy_of(value)
        return dict(fields_of(value)) if is_open(value) else id(value)

    def _spend(self, seconds: float) -> None:
        self.spent += seconds
        if self.spent > self._seconds:
            raise TimeoutError
