"""The import hook that serves moved modules and the stand-ins for a deleted script."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from unpause.compat.moved import MODULES_WITH_MOVED_NAMES, MOVED_MODULES, fill_moved_module

SCRIPT_NAMES = ("main", "train")


class OldImports(MetaPathFinder):
    """`scripts` maps the modules in which stand-ins win to the names that are the user's own even so."""

    def __init__(self, scripts: Mapping[str, Sequence[str]], on_import: Callable[[ModuleType], None]) -> None:
        self._scripts = scripts
        self._on_import = on_import

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MOVED_MODULES:
            return ModuleSpec(name, _Filling(fill_moved_module), is_package=True)
        if name in MODULES_WITH_MOVED_NAMES:
            return self._watched(name, path)
        if name in SCRIPT_NAMES or name in self._scripts:
            return self._script(name, path)
        return None

    def _own_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        others = [finder for finder in sys.meta_path if not isinstance(finder, OldImports)]
        return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)

    def _watched(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        spec = self._own_spec(name, path)
        if spec is not None and spec.loader is not None:
            spec.loader = _Watching(spec.loader, self._on_import)
        return spec

    def _script(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        own = self._own_spec(name, path)
        has_code = own is not None and own.has_location
        # A folder named train is often just data, and must not hide the stand-ins.
        folders = list(own.submodule_search_locations or []) if own is not None else []
        if has_code and (folders or name not in self._scripts):
            return own
        from unpause.compat.script import fill_script

        kept = self._scripts.get(name, ())
        spec = ModuleSpec(name, _Filling(lambda module: fill_script(module, own if has_code else None, kept)))
        spec.submodule_search_locations = folders or None
        return spec


def forget_served_modules() -> None:
    """The next run in this process may be in another project."""
    for name, module in list(sys.modules.items()):
        if (name in MOVED_MODULES or "." not in name) and isinstance(getattr(module, "__loader__", None), _Filling):
            del sys.modules[name]


class _Filling(Loader):
    def __init__(self, fill: Callable[[ModuleType], None]) -> None:
        self._fill = fill

    def exec_module(self, module: ModuleType) -> None:
        self._fill(module)


class _Watching(Loader):
    def __init__(self, loader: Any, on_import: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._on_import = on_import

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._on_import(module)
