"""The small values that the user's objects and modules hold. One that differs may explain a different step.

This is not the walk that saves state: it has to see what that walk misses.
"""

import collections
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer

from unpause.bridge.internals.fields import bookkeeping_fields
from unpause.bridge.internals.members import named_modules, named_parameters, unchanging
from unpause.bridge.markers import has_declared_state
from unpause.bridge.trainer_parts import callbacks_of
from unpause.fingerprints.values import fingerprint
from unpause.ownership import is_library
from unpause.state.kinds import ATOMS, has_optimizer_state
from unpause.state.rng import GENERATOR_TYPES

_MOST_VALUES = 4000
_MOST_LIBRARY_MODULES = 200
_DEEPEST = 4
_WIDEST = 16
_LARGEST = 10_000
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_BOOKKEEPING = ("_step_count", "_opt_called")
"""torch sets these in a process that has stepped, only to warn about the order of calls."""


def module_variables(files: Iterable[str]) -> dict[str, Any]:
    """The globals and class attributes of these source files."""
    return _values(_globals(files))


def object_attributes(trainer: Trainer) -> dict[str, Any]:
    """Those of the model, its parameters, the optimizers, the schedulers and the user's callbacks."""
    model = trainer.lightning_module
    holders: dict[str, Any] = {}
    for number, optimizer in enumerate(trainer.optimizers):
        holders[f"optimizers[{number}]"] = optimizer
    for number, config in enumerate(trainer.lr_scheduler_configs):
        holders[f"schedulers[{number}]"] = config.scheduler
    for callback in callbacks_of(trainer):
        if not has_declared_state(callback) and not is_library(type(callback).__module__):
            holders[f"callbacks.{type(callback).__name__}"] = callback
    with unchanging(model):
        modules, parameters = named_modules(model), named_parameters(model)
    users_kinds = {kind for kind in {type(module) for _, module in modules} if not is_library(kind.__module__)}
    of_libraries = itertools.count()
    holders |= {
        f"model.{name}" if name else "model": module
        for name, module in modules
        if type(module) in users_kinds or next(of_libraries) < _MOST_LIBRARY_MODULES
    }
    holders |= {f"model.{name}": parameter for name, parameter in parameters if parameter.__dict__}
    fields = (pair for name, holder in holders.items() for pair in _fields(name, holder))
    return _values(fields, seen={*map(id, holders.values()), *(id(module) for _, module in modules)})


def _values(named: Iterable[tuple[str, Any]], seen: Iterable[int] = ()) -> dict[str, Any]:
    """Breadth first, so that the limit cuts off what is furthest away."""
    queue = collections.deque((name, value, 0) for name, value in itertools.islice(named, _MOST_VALUES))
    found: dict[str, Any] = {}
    seen = set(seen)
    while queue and len(found) < _MOST_VALUES:
        name, value, depth = queue.popleft()
        kind = type(value)  # not isinstance, which asks a proxy object for its class
        if kind in ATOMS:
            found[name] = fingerprint(value.encode(errors="replace")) if kind is str else value  # text may be a secret
        elif kind is itertools.count:
            found[name] = repr(value)
        elif id(value) in seen:
            continue
        elif issubclass(kind, GENERATOR_TYPES) or _is_small_array(value):
            found[name] = fingerprint(value)
        elif issubclass(kind, _CONTAINERS) and is_library(kind.__module__) and len(value) > _WIDEST:
            found[name] = f"{len(value):,} items"
        elif kind in (set, frozenset):  # a loop over a set sees its order
            found[f"the order of {name}"] = fingerprint([one for one in value if type(one) in ATOMS])
        elif depth < _DEEPEST:
            seen.add(id(value))
            queue.extend((inner, part, depth + 1) for inner, part in _parts(name, value))
    return found


def _is_small_array(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return bool(value.numel() <= _LARGEST)
    return type(value) is np.ndarray and value.size <= _LARGEST


def _parts(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        items = itertools.islice(dict.items(value), _WIDEST)
        return [(f"{name}[{key!r}]", part) for key, part in items if type(key) in ATOMS]
    if kind in _CONTAINERS:
        return [(f"{name}[{index}]", part) for index, part in enumerate(value)]
    is_users = not is_library(kind.__module__) and not issubclass(kind, type | torch.utils.data.Dataset)
    return _fields(name, value) if is_users or has_optimizer_state(value) else ()


def _fields(name: str, holder: Any) -> list[tuple[str, Any]]:
    try:
        fields = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return []
    skipped = bookkeeping_fields(holder)
    return [(f"{name}.{key}", part) for key, part in fields.items() if key not in skipped and key not in _BOOKKEEPING]


def _globals(files: Iterable[str]) -> Iterator[tuple[str, Any]]:
    for file in files:
        module = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if issubclass(type(value), type):
                inner = vars(value).items() if value.__module__ == module else ()
                yield from ((f"{module}.{name}.{key}", part) for key, part in inner if not key.startswith("__"))
            elif not name.startswith("__") and (not callable(value) or not is_library(type(value).__module__)):
                yield f"{module}.{name}", value
