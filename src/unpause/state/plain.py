"""Values to and from tensors and primitives, which `torch.load(weights_only=True)` accepts.

Lists, dicts with text keys and ordinary CPU tensors stand for themselves. A tuple is a tag followed by its parts.
"""

import collections
import enum
import functools
import importlib
import itertools
import math
import pathlib
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf

from unpause.bridge.internals.fields import bookkeeping_fields
from unpause.state.generators import generator_state, is_own_generator, set_generator_state
from unpause.state.kinds import ATOMS, fields_of, is_open, set_field
from unpause.state.parts import Plain

# What an item costs beside its content, in a file and in time.
_ATOM_BYTES, _OBJECT_BYTES, _TENSOR_BYTES = 8, 128, 1024
_DEEPEST = 64


class NotPlain(Exception):
    """The value has no plain form, or the plain form cannot be built here. The message says why."""


def to_plain(
    value: object, limit_bytes: float = math.inf, name_of: Callable[[object], str | None] | None = None
) -> Plain:
    """A copy that shares nothing with the value. Objects that `name_of` knows are stored as their names."""
    return _Writer(limit_bytes, name_of).write(value)


def from_plain(plain: Plain, named: Callable[[str], object] | None = None) -> Any:
    def read(part: Plain) -> Any:
        kind = type(part)
        if kind is list:
            return list(part) if _all_atoms(part) else [read(item) for item in part]
        if kind is dict:
            return {key: read(item) for key, item in part.items()}
        if kind is not tuple:
            return part.detach().to("cpu", copy=True) if isinstance(part, torch.Tensor) else part
        tag, *parts = part
        if tag == "generator":
            return _generator(*parts)
        builder: Any = named if tag == "name" else _BUILDERS[tag]
        return builder(*map(read, parts))

    return read(plain)


def same(one: Plain, other: Plain) -> bool:
    """Whether two plain values are alike in every bit, so that NaN equals NaN."""
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return same_tensor(one, other)
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return list(one) == list(other) and all(map(same, one.values(), other.values()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and (
            (_all_atoms(one) and _all_atoms(other) and one == other) or all(map(same, one, other))
        )
    return bool(one == other or (one != one and other != other))


def same_tensor(one: torch.Tensor, other: torch.Tensor) -> bool:
    if (one.shape, one.dtype, one.layout) != (other.shape, other.dtype, other.layout):
        return False
    one, other = one.detach().to_dense(), other.detach().to_dense().to(one.device)
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def _all_atoms(items: Iterable[object]) -> bool:
    return ATOMS.issuperset(map(type, items))


class _Writer:
    def __init__(self, limit_bytes: float, name_of: Callable[[object], str | None] | None) -> None:
        self._left, self._name_of, self._depth = limit_bytes, name_of, 0

    def write(self, value: Any) -> Plain:
        if type(value) in ATOMS:
            self._spend(len(value) if type(value) is str else _ATOM_BYTES)
            return value
        if self._name_of and (name := self._name_of(value)) is not None:
            return "name", name
        self._spend(_OBJECT_BYTES)
        self._depth += 1
        if self._depth > _DEEPEST:
            raise NotPlain("it is nested too deeply or holds itself")
        plain = self._array(value) or self._container(value) or self._constant(value) or self._object(value)
        self._depth -= 1
        return plain[1] if plain[0] == "itself" else plain

    def _spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise NotPlain("it is larger than state.limit_mb")

    def _items(self, items: Any) -> list[Plain]:
        self._spend(_ATOM_BYTES * len(items))
        if {int, float}.issuperset(map(type, items)):
            return list(items)
        return [self.write(item) for item in items]

    def _array(self, value: Any) -> Plain:
        if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta:
            self._spend(_TENSOR_BYTES + value.numel() * value.element_size())
            copy, wants_gradient = value.detach().clone(), value.is_leaf and value.requires_grad
            if type(value) is torch.Tensor and value.device.type == "cpu" and not wants_gradient:
                return "itself", copy
            return "tensor", copy, value.device.type, wants_gradient, type(value) is torch.nn.Parameter
        if type(value) is np.ndarray and value.dtype.hasobject and not value.dtype.names:
            return "objects", self._items(value.ravel()), list(value.shape)
        if (type(value) is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            self._spend(value.nbytes)
            layout = self.write(np.lib.format.dtype_to_descr(value.dtype))
            if isinstance(value, np.generic):
                return "scalar", value.tobytes().hex(), layout
            order: Any = "F" if np.isfortran(value) else "C"
            content = torch.from_numpy(np.frombuffer(value.tobytes(order), np.uint8).copy())
            return "array", content, layout, list(value.shape), order
        if is_own_generator(value):
            device = value.device.type if isinstance(value, torch.Generator) else "cpu"
            return "generator", self.write(type(value)), device, generator_state(value)
        return None

    def _container(self, value: Any) -> Plain:
        kind = type(value)
        if isinstance(value, torch.Size):
            return None
        if kind is list:
            return "itself", self._items(value)
        if isinstance(value, dict):
            keys, values = self._items(value.keys()), self._items(value.values())
            if kind is dict and {str}.issuperset(map(type, keys)):
                return "itself", dict(zip(keys, values, strict=True))
            factory = value.default_factory if isinstance(value, collections.defaultdict) else None
            return "mapping", self.write(kind), keys, values, self.write(factory), self._fields(value)
        if isinstance(value, collections.deque):
            return "deque", self._items(value), value.maxlen
        if kind is tuple:
            return "tuple", self._items(value)
        if isinstance(value, list | tuple | set | frozenset):
            return "collection", self.write(kind), self._items(value), self._fields(value)
        return None

    def _constant(self, value: Any) -> Plain:
        kind = type(value)
        if kind in (bytes, bytearray):
            self._spend(len(value))
            return "bytes", value.decode("latin-1"), kind is bytearray
        if isinstance(value, enum.Enum):
            return "call", self.write(kind), [self.write(value.value)]
        if kind in (range, slice):
            return "call", self.write(kind), self._items([value.start, value.stop, value.step])
        if kind is complex:
            return "call", self.write(kind), [value.real, value.imag]
        if kind is torch.Size:
            return "call", self.write(kind), [list(value)]
        if isinstance(value, pathlib.PurePath) or kind.__module__ in ("decimal", "fractions"):
            return "call", self.write(kind), [str(value)]
        if kind.__module__ == "datetime":
            return "call", self.write(kind), self._items(value.__reduce__()[1])
        if OmegaConf.is_config(value):
            return "config", self.write(OmegaConf.to_container(value))
        if kind is itertools.count:
            return "count", repr(value)
        if kind is torch.device:
            return "device", value.type
        if kind is torch.dtype:
            return "global", "torch", str(value).removeprefix("torch.")
        return None

    def _object(self, value: Any) -> Plain:
        kind = type(value)
        if isinstance(value, types.MethodType):
            return "method", self.write(value.__self__), value.__name__
        if isinstance(value, type):
            return "global", value.__module__, value.__qualname__
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            for path in value.__qualname__, value.__name__:
                if _look_up(sys.modules.get(value.__module__), path) is value:
                    return "global", value.__module__, path
        if kind is functools.partial:
            return "partial", self.write(value.func), self._items(value.args), self.write(value.keywords)
        # A module that is built anew would lose its parameters' place in an optimizer.
        is_module = isinstance(value, torch.nn.Module | torch.utils.data.DataLoader)
        if is_open(value) and not is_module and _is_built_by_object(kind):
            return "object", self.write(kind), self._fields(value)
        raise NotPlain(f"it holds a {kind.__name__}")

    def _fields(self, value: object) -> dict[str, Plain]:
        fields = getattr(value, "__dict__", {}) if isinstance(value, dict) else fields_of(value)
        skipped = bookkeeping_fields(value)
        if fields is value:  # a dict that is its own table of attributes
            return {}
        return {name: self.write(field) for name, field in list(fields.items()) if name not in skipped}


def _is_built_by_object(kind: type) -> bool:
    """Whether the class keeps nothing outside its attributes, as a class written in C does."""
    return kind is types.SimpleNamespace or not any(
        isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in kind.__mro__[:-1]
    )


def _look_up(owner: object, path: str) -> Any:
    return functools.reduce(lambda found, name: getattr(found, name, None), path.split("."), owner)


def _global(module: str, path: str) -> Any:
    try:
        found = _look_up(importlib.import_module(module), path)
    except ImportError:
        found = None
    if found is None:  # a class that a function defines has no importable name
        found = next(
            (kind for kind in _classes(object) if (kind.__module__, kind.__qualname__) == (module, path)), None
        )
    if found is None:
        raise NotPlain(f"{module}.{path} no longer exists")
    return found


def _classes(base: type) -> Iterator[type]:
    for kind in reversed(type.__subclasses__(base)):
        yield kind
        yield from _classes(kind)


def _device(kind: str) -> torch.device:
    """This process's device of that kind: its number may differ from that of the process that saved."""
    if kind == "cuda":
        return torch.device(kind, torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    return torch.device(kind)


def _tensor(content: torch.Tensor, device: str, wants_gradient: bool, is_parameter: bool) -> torch.Tensor:
    moved = content.to(_device(device))
    return torch.nn.Parameter(moved, wants_gradient) if is_parameter else moved.requires_grad_(wants_gradient)


def _array(content: torch.Tensor, layout: Any, shape: list[int], order: Any) -> np.ndarray:
    return np.ndarray(shape, np.lib.format.descr_to_dtype(layout), content.numpy(), order=order).copy(order)


def _generator(kind: Plain, device: str, state: Plain) -> object:
    made = from_plain(kind)
    if issubclass(made, torch.Generator):
        generator = made(_device(device))
    elif issubclass(made, random.Random | np.random.BitGenerator):
        generator = made()
    else:
        generator = made(getattr(np.random, state["bit_generator"])())
    set_generator_state(generator, state)
    return generator


def _with_fields(made: Any, fields: dict[str, object]) -> object:
    for name, value in fields.items():
        if isinstance(made, dict):
            vars(made)[name] = value
        else:
            set_field(made, name, value)
    return made


def _mapping(kind: Any, keys: list[object], values: list[object], factory: Any, fields: dict[str, object]) -> object:
    made = kind.__new__(kind)
    if isinstance(made, collections.defaultdict):
        made.default_factory = factory
    base: Any = collections.OrderedDict if isinstance(made, collections.OrderedDict) else dict
    for key, value in zip(keys, values, strict=True):
        base.__setitem__(made, key, value)
    return _with_fields(made, fields)


def _collection(kind: Any, items: list[object], fields: dict[str, object]) -> object:
    if kind.__module__ == "torch.return_types":
        return kind(items)
    base: Any = next(base for base in (list, tuple, set, frozenset) if issubclass(kind, base))
    made = base.__new__(kind, items)
    if base in (list, set):
        base.__init__(made, items)
    return _with_fields(made, fields)


def _count(text: str) -> object:
    numbers = text.removeprefix("count(").removesuffix(")").split(", ")
    return itertools.count(*(int(number) if number.lstrip("-").isdigit() else float(number) for number in numbers))


_BUILDERS: dict[str, Callable[..., object]] = {
    "array": _array,
    "bytes": lambda text, mutable: (bytearray if mutable else bytes)(text, "latin-1"),
    "call": lambda kind, arguments: kind(*arguments),
    "collection": _collection,
    "config": OmegaConf.create,
    "count": _count,
    "deque": collections.deque,
    "device": _device,
    "global": _global,
    "mapping": _mapping,
    "method": getattr,
    "object": lambda kind, fields: _with_fields(
        kind() if kind is types.SimpleNamespace else object.__new__(kind), fields
    ),
    "objects": lambda items, shape: np.fromiter(items, object, len(items)).reshape(shape),
    "partial": lambda function, arguments, keywords: functools.partial(function, *arguments, **keywords),
    "scalar": lambda content, layout: np.frombuffer(bytes.fromhex(content), np.lib.format.descr_to_dtype(layout))[0],
    "tensor": _tensor,
    "tuple": tuple,
}
