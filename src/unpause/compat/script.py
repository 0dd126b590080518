"""The module that stands in for a training script such as main.py."""

import inspect
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from unpause.compat import stand_ins
from unpause.compat.notices import announce
from unpause.config.schema import Config


def fill_script(module: ModuleType, own: ModuleSpec | None, kept: Sequence[str]) -> None:
    """The user's own file is imported only when a name without a stand-in, or one of `kept`, is asked for."""
    served = [name for name in stand_ins.__all__ if own is None or name not in kept]
    loaded: list[ModuleType] = []

    def own_module() -> ModuleType:
        assert own is not None and own.loader is not None
        if not loaded:
            module.__file__ = own.origin
            loaded.append(module_from_spec(own))
            try:
                own.loader.exec_module(loaded[0])
            except BaseException:
                loaded.clear()
                raise
        return loaded[0]

    def look_up(name: str) -> Any:
        if name in served:
            announce(f"the stand-ins for {module.__name__}.py are in use")
            return getattr(stand_ins, name)
        if name == "__all__":
            return [*served, *(key for key in (vars(own_module()) if own else ()) if not key.startswith("_"))]
        if own is None or name.startswith("__"):
            raise AttributeError(f"there is no {module.__name__}.py on the import path that defines {name}")
        return getattr(own_module(), name)

    vars(module)["__getattr__"] = look_up


def names_beyond_stand_ins(script: str, config: Config) -> list[str]:
    """Classes of a fork that take arguments which the stand-in lacks. These must be the fork's own."""
    names = []
    for node in filter(None, (config.data, *config.callbacks.values())):
        home, _, name = str(node.get("_target_")).rpartition(".")
        if home == script and name in stand_ins.__all__:
            try:
                arguments = {key: None for key in node if not key.startswith("_")}
                inspect.signature(getattr(stand_ins, name)).bind_partial(**arguments)
            except TypeError:
                names.append(name)
    return names
