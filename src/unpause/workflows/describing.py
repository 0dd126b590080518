"""Live objects as config nodes, so that a resume from Python can tell whether they are still the same."""

import argparse
import contextlib
import inspect
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from unpause.bridge.targets import is_node

_PRIMITIVES = (bool, int, float, str, type(None))
_MOST_ITEMS = 1000
_NOT_SETTINGS = ("dirpath", "save_dir")

# Training changes attributes, and a notebook hands in the same object again.
_first_seen: dict[int, dict[str, Any]] = {}


def describe(value: Any, depth: int = 0) -> Any:
    if type(value) in _PRIMITIVES:
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    if isinstance(value, Mapping | Sequence) and not isinstance(value, str | bytes):
        if len(value) > _MOST_ITEMS or depth > 8:
            return f"{len(value)} items"
        if isinstance(value, Mapping):
            return {str(key): describe(value[key], depth + (not is_node(value))) for key in value}
        return [describe(item, depth + 1) for item in value]
    if isinstance(value, type) or inspect.isroutine(value):
        return _path(value)
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return describe(value.item())
    return _describe_object(getattr(value, "_orig_mod", value), depth)


def _describe_object(value: Any, depth: int) -> dict[str, Any]:
    """Its hyperparameters, and each argument of its constructor that it keeps under the same name."""
    kept = _first_seen.get(id(value))
    if kept is None:
        kept = {}
        with contextlib.suppress(TypeError, ValueError):  # it has no signature, or no attributes
            names = inspect.signature(type(value)).parameters.keys() & vars(value).keys() - set(_NOT_SETTINGS)
            kept = {name: vars(value)[name] for name in sorted(names) if type(vars(value)[name]) in _PRIMITIVES}
            weakref.finalize(value, _first_seen.pop, id(value), None)
            _first_seen[id(value)] = kept
    hyperparameters = getattr(value, "hparams_initial", None)
    settings = describe(hyperparameters, depth + 1) if isinstance(hyperparameters, Mapping | argparse.Namespace) else {}
    return {"_target_": _path(type(value)), **kept, **settings}


def _path(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__.replace('<locals>.', '').replace('<', '').replace('>', '')}"
