"""One class for each kind of mutable object. It remembers the object's baseline, and tells and sets what differs."""

import collections
import contextlib
import ctypes
import operator
from collections.abc import Callable
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch

from unpause.bridge.internals.fields import write_count
from unpause.state.kinds import (
    CONSTANTS,
)
from unpause.state.parts import NotPlain
from unpause.state.plain import same, same_tensor
from unpause.state.walk import spot_checks

WHOLE = ""
"""The one key of an object that changes as a whole."""
REMOVED = object()
SHARED_NUMBERS = (Synchronized, ctypes.c_int, ctypes.c_long, ctypes.c_float, ctypes.c_double, ctypes.c_bool)

_SAMPLED_ELEMENTS = 1024
_TOO_LARGE = "it is larger than state.limit_mb"


class Watch:
    def __init__(self, target: Any) -> None:
        self.target = target

    def changed(self) -> list[str]:
        """The keys at which the target differs from its baseline."""
        raise NotImplementedError

    def get(self, key: str) -> object:
        raise NotImplementedError

    def put(self, key: str, value: Any) -> None:
        """Changes the target itself, so that all who hold it see the change."""
        raise NotImplementedError

    def reset(self, key: str) -> None:
        """Back to the baseline. Raises NotPlain if that was too large to copy."""
        raise NotImplementedError


class Items(Watch):
    """A list, dict, set or deque. Its mutable items have watches of their own."""

    def __init__(self, target: Any, copied: bool) -> None:
        super().__init__(target)
        self._copy = self.get(WHOLE) if copied else None
        self._length, self._spots = len(target), spot_checks(target)
        self.stand_ins: list[Watch] = []

    def changed(self) -> list[str]:
        is_same = len(self.target) == self._length and self._has_same_items()
        return [] if is_same and not any(watch.changed() for watch in self.stand_ins) else [WHOLE]

    def _has_same_items(self) -> bool:
        now, copy = self.target, self._copy
        if copy is None:
            return all(is_same_item(a[1], b[1]) for a, b in zip(spot_checks(now), self._spots, strict=True))
        if isinstance(now, set):
            return bool(now == copy)
        if isinstance(now, dict):
            return _are_same_items(list(now), list(copy)) and _are_same_items(list(now.values()), list(copy.values()))
        return _are_same_items(now if type(now) is list else list(now), copy)

    def get(self, key: str) -> Any:
        if isinstance(self.target, dict):
            return dict(self.target.items())
        return set(self.target) if isinstance(self.target, set) else list(self.target)

    def put(self, key: str, value: Any) -> None:
        bases = (collections.OrderedDict, dict, set, list, collections.deque)
        base: Any = next(base for base in bases if isinstance(self.target, base))
        base.clear(self.target)
        (base.update if issubclass(base, dict | set) else base.extend)(self.target, value)

    def reset(self, key: str) -> None:
        if self._copy is None:
            raise NotPlain(_TOO_LARGE)
        self.put(key, self._copy)


class Values(Watch):
    """A tensor or an array. One that is too large to copy is known by its count of writes and a sample."""

    def __init__(self, target: Any, copied: bool) -> None:
        super().__init__(target)
        self._copied = copied
        self._writes = self._write_count()
        self._seen = self._view().clone() if isinstance(target, torch.Tensor) else self._view().copy()

    def _write_count(self) -> int:
        return write_count(self.target) if isinstance(self.target, torch.Tensor) and not self._copied else 0

    def _view(self) -> Any:
        values = self.target.detach() if isinstance(self.target, torch.Tensor) else self.target
        if self._copied or values.ndim == 0:
            return values
        each = round(_SAMPLED_ELEMENTS ** (1 / values.ndim))
        return values[tuple(slice(None, None, size // each + 1) for size in values.shape)]

    def changed(self) -> list[str]:
        now, seen = self._view(), self._seen
        if isinstance(now, torch.Tensor):
            is_same = self._write_count() == self._writes and same_tensor(now, seen)
        else:
            is_same = now.shape == seen.shape and now.tobytes() == seen.tobytes()
        return [] if is_same else [WHOLE]

    def get(self, key: str) -> object:
        return self.target.detach() if isinstance(self.target, torch.Tensor) else self.target.view(np.ndarray)

    def put(self, key: str, value: Any) -> None:
        target = self.target
        if isinstance(target, np.ndarray):
            if target.shape != value.shape:
                raise NotPlain("its shape has changed")
            if target.flags.writeable:  # else it is a view, and its base comes back instead
                target[...] = value
            return
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            if (target.shape, target.dtype) != (value.shape, value.dtype):
                target.data = value.to(target.device, copy=True)
            elif 0 not in target.stride() or target.numel() <= 1:  # likewise
                target.copy_(value)

    def reset(self, key: str) -> None:
        if not self._copied:
            raise NotPlain(_TOO_LARGE)
        self.put(key, self._seen)


class Whole(Watch):
    """An object that gives and takes its state in one piece."""

    def __init__(self, target: Any, read: Callable[[Any], Any], write: Callable[[Any, Any], object]) -> None:
        super().__init__(target)
        self._read, self._write, self._baseline = read, write, read(target)

    def changed(self) -> list[str]:
        return [] if same(self._read(self.target), self._baseline) else [WHOLE]

    def get(self, key: str) -> object:
        return self._read(self.target)

    def put(self, key: str, value: Any) -> None:
        self._write(self.target, value)

    def reset(self, key: str) -> None:
        self.put(key, self._baseline)


class Unreadable(Watch):
    """An iterator: it may have moved at any time, and nothing tells."""

    def changed(self) -> list[str]:
        return [WHOLE]

    def get(self, key: str) -> object:
        raise NotPlain("an iterator does not tell its position")

    def reset(self, key: str) -> None:
        self.get(key)


class Optimizing(Watch):
    """An optimizer, scheduler or scaler. It counts as changed always, as a baseline would double its memory."""

    def changed(self) -> list[str]:
        return [WHOLE]

    def get(self, key: str) -> object:
        return self.target.state_dict()

    def put(self, key: str, value: Any) -> None:
        self.target.load_state_dict(value)

    def reset(self, key: str) -> None:
        pass


def is_same_item(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in CONSTANTS and bool(one == other))


def _are_same_items(now: list[Any], before: list[Any]) -> bool:
    if len(now) > _SAMPLED_ELEMENTS:
        # Twenty times as fast, for it passes over identical items. It raises on arrays that are not identical.
        with contextlib.suppress(RuntimeError, ValueError):
            return now == before
    return all(map(operator.is_, now, before)) or all(map(is_same_item, now, before))
