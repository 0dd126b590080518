"""One class for each kind of mutable object. It remembers the object's baseline, and tells and sets what differs."""

import collections
import contextlib
import ctypes
import itertools
import operator
from collections.abc import Callable
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from unpause.bridge.internals.fields import bookkeeping_fields, module_tables, write_count
from unpause.config.keys import flatten
from unpause.state.generators import generator_state, is_own_generator, set_generator_state
from unpause.state.kinds import (
    CONSTANTS,
    fields_of,
    has_optimizer_state,
    is_hidden_iterator,
    is_service,
    remove_field,
    set_field,
)
from unpause.state.plain import NotPlain, same, same_tensor
from unpause.state.walk import Found, spot_checks

WHOLE = ""
"""The one key of an object that changes as a whole."""
REMOVED = object()
SHARED_NUMBERS = (Synchronized, ctypes.c_int, ctypes.c_long, ctypes.c_float, ctypes.c_double, ctypes.c_bool)

_SAMPLED_ELEMENTS = 1024
_ITEM_BYTES = 8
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


class Fields(Watch):
    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.baseline = dict(fields_of(target))
        self._skipped = bookkeeping_fields(target)

    def changed(self) -> list[str]:
        now, baseline = fields_of(self.target), self.baseline
        if len(now) == len(baseline) and all(map(operator.is_, now.values(), baseline.values())):
            return []
        return [
            key
            for key in {**baseline, **now}
            if key not in self._skipped and not _is_same_item(now.get(key, REMOVED), baseline.get(key, REMOVED))
        ]

    def get(self, key: str) -> object:
        return fields_of(self.target).get(key, REMOVED)

    def put(self, key: str, value: Any) -> None:
        if value is not REMOVED:
            set_field(self.target, key, value)
        elif key in fields_of(self.target):
            remove_field(self.target, key)

    def reset(self, key: str) -> None:
        self.put(key, self.baseline.get(key, REMOVED))


class ModuleFields(Fields):
    """Its submodules count as fields too."""

    def __init__(self, target: torch.nn.Module) -> None:
        super().__init__(target)
        self._submodules = module_tables(target)[0]
        self._first = dict(self._submodules)

    def changed(self) -> list[str]:
        now, first = self._submodules, self._first
        if now == first:
            return super().changed()
        return [*super().changed(), *(key for key in {**first, **now} if now.get(key) is not first.get(key))]

    def get(self, key: str) -> object:
        return self._submodules[key] if key in self._submodules else super().get(key)

    def put(self, key: str, value: Any) -> None:
        if key not in self._first and key not in self._submodules:
            super().put(key, value)
        elif value is REMOVED:
            self._submodules.pop(key, None)
        else:
            self._submodules[key] = value

    def reset(self, key: str) -> None:
        if key not in self._first and key not in self._submodules:  # else the optimizer may hold its parameters
            super().reset(key)


class Settings(Watch):
    """An OmegaConf mapping, leaf by leaf, so that one changed leaf does not undo a change to the run's config."""

    def __init__(self, target: DictConfig) -> None:
        super().__init__(target)
        self._baseline = self._leaves()

    def _leaves(self) -> dict[str, Any]:
        return flatten(OmegaConf.to_container(self.target))  # type: ignore[arg-type]

    def changed(self) -> list[str]:
        now, baseline = self._leaves(), self._baseline
        return [key for key in {**baseline, **now} if not same(now.get(key, REMOVED), baseline.get(key, REMOVED))]

    def get(self, key: str) -> object:
        return self._leaves().get(key, REMOVED)

    def put(self, key: str, value: Any) -> None:
        with open_dict(self.target), read_write(self.target):
            parent, _, last = key.rpartition(".")
            if value is not REMOVED:
                OmegaConf.update(self.target, key, value, merge=False, force_add=True)
            elif isinstance(holder := OmegaConf.select(self.target, parent), DictConfig) and last in holder:
                del holder[last]

    def reset(self, key: str) -> None:
        self.put(key, self._baseline.get(key, REMOVED))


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
            return all(_is_same_item(a[1], b[1]) for a, b in zip(spot_checks(now), self._spots, strict=True))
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


def watch_for(found: Found, may_copy: Callable[[int], bool]) -> Watch | None:
    """None for what is compared by identity only. `may_copy` is asked with the size of a baseline, in bytes."""
    value = found.value
    if found.has_fields:
        return ModuleFields(value) if isinstance(value, torch.nn.Module) else Fields(value)
    if isinstance(value, DictConfig):
        return Settings(value)
    if isinstance(value, list | dict | set | collections.deque):
        return Items(value, may_copy(len(value) * _ITEM_BYTES))
    if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_meta:
        return Values(value, may_copy(value.numel() * value.element_size()))
    if isinstance(value, np.ndarray) and not is_service(value):
        return Values(value, may_copy(value.nbytes))
    if is_own_generator(value):
        return Whole(value, generator_state, set_generator_state)
    if isinstance(value, SHARED_NUMBERS):
        return Whole(value, operator.attrgetter("value"), lambda target, number: setattr(target, "value", number))
    if isinstance(value, bytearray):
        return Whole(value, bytes, lambda target, content: target.__setitem__(slice(None), content))
    if isinstance(value, itertools.count):
        return Whole(value, repr, _advance_count)
    if has_optimizer_state(value):
        return Optimizing(value)
    return Unreadable(value) if is_hidden_iterator(value) else None


def _advance_count(count: Any, wanted: str) -> None:
    def position(text: str) -> float:
        return float(text.removeprefix("count(").removesuffix(")").partition(",")[0])

    while position(repr(count)) < position(wanted):
        next(count)
    if repr(count) != wanted:
        raise NotPlain("itertools.count cannot go back")


def _is_same_item(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in CONSTANTS and bool(one == other))


def _are_same_items(now: list[Any], before: list[Any]) -> bool:
    if len(now) > _SAMPLED_ELEMENTS:
        # Twenty times as fast, for it passes over identical items. It raises on arrays that are not identical.
        with contextlib.suppress(RuntimeError, ValueError):
            return now == before
    return all(map(operator.is_, now, before)) or all(map(_is_same_item, now, before))
