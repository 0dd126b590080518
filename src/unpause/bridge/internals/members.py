"""A module's `named_modules`, `named_parameters` and `named_buffers`, for code that lists them again and again.

Each save does so a dozen times, and a real model has thousands. To see that they are still the same is much quicker.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from itertools import chain, compress
from typing import Any, TypeVar

from torch import Tensor, nn

from unpause.bridge.internals.fields import module_tables

_TABLES = operator.attrgetter("_modules", "_parameters")
_BUFFERS = operator.attrgetter("_buffers")

T = TypeVar("T")


class _Listing:
    def __init__(self, model: nn.Module) -> None:
        self.modules, self.parameters = list(model.named_modules()), list(model.named_parameters())
        self._owners = [module for _, module in walk_modules(model)]
        self._has_plain_tables = all(isinstance(table, dict) for one in self._owners for table in _TABLES(one))
        self._names, self._held = self._glance()
        self.is_trusted = False
        self.derived: dict[Callable[[Any], Any], Any] = {}

    def is_current(self) -> bool:
        names, held = self._glance()
        return names == self._names and all(map(operator.is_, held, self._held))

    def _glance(self) -> tuple[list[Any], list[Any]]:
        tables = list(chain.from_iterable(map(_TABLES, self._owners)))
        sizes, tables = list(map(len, tables)), list(filter(None, tables))
        if not self._has_plain_tables:  # as in a scripted module
            tables = [dict(table.items()) for table in tables]
        return [*sizes, *chain.from_iterable(tables)], list(chain.from_iterable(map(dict.values, tables)))


def walk_modules(model: object) -> list[tuple[str, nn.Module]]:
    """Breadth first, and also those that a submodule's own `named_modules` hides."""
    found, seen = [("model", model)] if isinstance(model, nn.Module) else [], set()
    for name, module in found:
        for key, submodule in module_tables(module)[0].items():
            if submodule is not None and id(submodule) not in seen:
                seen.add(id(submodule))
                found.append((f"{name}.{key}", submodule))
    return found


_listings: dict[int, _Listing | None] = {}


@contextlib.contextmanager
def remembered(model: nn.Module) -> Iterator[None]:
    """Outside it, and for any other module, the functions below ask torch each time."""
    methods = "named_modules", "named_parameters"
    if all(getattr(type(model), name) is getattr(nn.Module, name) for name in methods):
        _listings[id(model)] = None
    try:
        yield
    finally:
        _listings.pop(id(model), None)


@contextlib.contextmanager
def unchanging(model: nn.Module) -> Iterator[None]:
    """For a block that only reads the model. Only at its start is the listing compared with the model."""
    if (listing := _listing_of(model)) is None or listing.is_trusted:
        yield
        return
    listing.is_trusted = True
    try:
        yield
    finally:
        listing.is_trusted = False


def kept_with_listing(derive: Callable[[Any], T]) -> Callable[[Any], T]:
    """For a function that depends only on a model's submodules and parameters. Callers must not change its result."""

    @functools.wraps(derive)
    def recall(model: Any) -> T:
        if (listing := _listing_of(model)) is None:
            return derive(model)
        if derive not in listing.derived:
            listing.derived[derive] = derive(model)
        return listing.derived[derive]

    return recall


def _listing_of(model: nn.Module) -> _Listing | None:
    if id(model) not in _listings:
        return None
    if (listing := _listings[id(model)]) is None or not (listing.is_trusted or listing.is_current()):
        listing = _listings[id(model)] = _Listing(model)
    return listing


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return list(listing.modules if (listing := _listing_of(model)) else model.named_modules())


def named_parameters(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return list(listing.parameters if (listing := _listing_of(model)) else model.named_parameters())


def modules_with_buffers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    modules = named_modules(model)
    return list(compress(modules, map(_BUFFERS, map(operator.itemgetter(1), modules))))


def named_buffers(model: nn.Module) -> list[tuple[str, Tensor]]:
    found: dict[int, tuple[str, Tensor]] = {}
    for path, module in modules_with_buffers(model):
        for name, buffer in module._buffers.items():
            if buffer is not None:
                found.setdefault(id(buffer), (f"{path}.{name}" if path else name, buffer))
    return list(found.values())


def has_pre_hook(model: nn.Module, kind: type) -> bool:
    tables = (module._forward_pre_hooks for _, module in named_modules(model))
    return any(isinstance(hook, kind) for table in tables if table for hook in table.values())
