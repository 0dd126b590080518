"""Hears of the first use of some tensors before it happens, and tells whether their memory can be reached otherwise."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class FirstUse:
    """Until `stop`, the tensors are of a subclass. So every function and attribute, `.data` too, comes by here."""

    def __init__(self, tensors: list[Tensor], listener: Callable[[], None]) -> None:
        """`listener` must call `stop`."""

        class Awaited(Tensor):
            @classmethod
            def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                listener()
                return function(*args, **(kwargs or {}))

        self._tensors = tensors
        for tensor in tensors:
            tensor.__class__ = Awaited

    def stop(self) -> None:
        for tensor in self._tensors:
            tensor.__class__ = Tensor
        self._tensors = []


def owns_memory_alone(tensor: Tensor) -> bool:
    """Whether no view, storage object, array or other process leads to its memory."""
    if _owners(tensor) != _owners_of_new():
        return False
    storage = tensor.untyped_storage()
    # Memory that came from NumPy or another buffer cannot be resized. Nor can what torch has read from a file.
    is_torchs = storage.resizable() or hasattr(storage, "unpause_was_read")
    return is_torchs and (tensor.is_cuda or not storage.is_shared())


def mark_as_read(storage: Any, _location: str) -> Any:
    """A `map_location` that leaves all on the CPU."""
    storage.unpause_was_read = True
    return storage


def writes_and_owners(tensor: Tensor) -> tuple[int, int]:
    """How often it was changed in place, and how many tensors share its memory. Not for an inference tensor."""
    return tensor._version, _owner_count(tensor.untyped_storage())


def _owner_count(storage: torch.UntypedStorage) -> int:
    """It rises with each tensor that shares the memory."""
    return int(torch._C._storage_Use_Count(storage._cdata))


def _owners(tensor: Tensor) -> tuple[int, int, int]:
    storage = tensor.untyped_storage()
    return _owner_count(storage), tensor._use_count(), sys.getrefcount(storage)  # type: ignore[attr-defined]


@functools.cache
def _owners_of_new() -> tuple[int, int, int]:
    return _owners(torch.empty(1, device="cpu"))
