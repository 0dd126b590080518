"""Objects from config nodes. An error in the user's own code passes through unwrapped."""

import functools
import importlib
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from unpause.bridge.namespace import NAMES, in_namespace
from unpause.bridge.signatures import Where, check_arguments
from unpause.config.schema import RUN_DIR
from unpause.errors import Refused, did_you_mean

_AS_OMEGACONF = ("omegaconf", "none")
_DIRECTIVES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "_partial_": (lambda value: isinstance(value, bool), "true or false"),
    "_recursive_": (lambda value: isinstance(value, bool), "true or false"),
    "_args_": (lambda value: isinstance(value, list | tuple), "a list"),
    # The other words are Hydra's.
    "_convert_": (lambda value: value in (*_AS_OMEGACONF, "all", "partial", "object"), "all or omegaconf"),
}


def import_target(target: Any, what: str = "_target_") -> Any:
    """The object at a dotted path. `what` starts the message when there is none."""
    if callable(target):
        return target
    if not isinstance(target, str) or not re.fullmatch(r"[\w-]+(\.[\w-]+)+", target):
        raise Refused(f"{what} is {target!r}, and it must be a dotted path such as my_package.models.Model.")
    first, *rest = target.split(".")
    found = _import_module(first, target, what)
    if found is None:
        here = [module.name for module in pkgutil.iter_modules([str(Path.cwd())])]
        raise Refused(
            f"{what}: cannot import {target}, because there is no module {first}.{did_you_mean(first, here)}"
            " Run from the folder that holds it, name that folder in import_path, or install its package."
        )
    path = first
    for name in rest:
        inner = getattr(found, name, None)
        if inner is None and path in sys.modules:  # `from .Net import Net` in a package hides the module Net
            inner = getattr(sys.modules[path], name, None)
        if inner is None and hasattr(found, "__path__"):
            inner = _import_module(f"{path}.{name}", target, what)
        if inner is None:
            known = [module.name for module in pkgutil.iter_modules(getattr(found, "__path__", []))]
            known += [other for other in dir(found) if not other.startswith("_")]
            hint = did_you_mean(name, known, f"{path}.")[:300]
            if isinstance(found, ModuleType) and not {"__file__", "__path__"} & vars(found).keys():  # a stand-in
                hint = f" If it is in a {path}.py, run from the folder that holds it, or name that in import_path."
            raise Refused(f"{what}: cannot import {target}, because {path} has no {name}.{hint}")
        found, path = inner, f"{path}.{name}"
    return found


def _import_module(name: str, target: str, what: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name == name:
            return None
        line = traceback.extract_tb(error.__traceback__)[-1]
        raise Refused(
            f"{what}: cannot import {target}: {error} ({line.filename}, line {line.lineno})."
            " Install it, or name its folder in import_path."
        ) from None


def is_node(value: Any) -> bool:
    return isinstance(value, Mapping) and "_target_" in value


def named_targets(value: Any) -> Iterator[str]:
    if is_node(value) and isinstance(value["_target_"], str):
        yield value["_target_"]
    for _, child in _children(value):
        yield from named_targets(child)


@dataclass(frozen=True)
class Builder:
    namespace: str = NAMES[0]
    run_dir: str = ""
    where: Where = lambda _key: "config"

    def check(self, value: Any, key: str) -> None:
        """Imports every target and checks its keys, so that a typo costs no time spent on building."""
        if not is_node(value):
            children = _children(value)
        else:
            self._check_directives(value, key)
            arguments = _arguments(value)
            check_arguments(
                self.target(value, key),
                arguments,
                key,
                self.where,
                positional=len(value.get("_args_", ())),
                complete=not value.get("_partial_"),
            )
            recursive = value.get("_recursive_", True)
            children = [*arguments.items(), ("_args_", value.get("_args_"))] if recursive else []
        for name, child in children:
            self.check(child, f"{key}.{name}")

    def _check_directives(self, node: Mapping[str, Any], key: str) -> None:
        for name, (fits, expected) in _DIRECTIVES.items():
            if name in node and not fits(node[name]):
                inner = f"{key}.{name}"
                raise Refused(f"{self.where(inner)}: {inner} is {node[name]!r}, and it must be {expected}.")

    def target(self, node: Mapping[str, Any], key: str) -> Callable[..., Any]:
        path = node["_target_"]
        what = f"{self.where(f'{key}._target_')}: {key}._target_"
        found = import_target(in_namespace(path, self.namespace) if isinstance(path, str) else path, what)
        if not callable(found):
            raise Refused(f"{what} names {path}, which is not a class or a function.")
        return found

    def build(self, value: Any, key: str, convert: str = "all", recursive: bool = True) -> Any:
        if isinstance(value, str):
            return value.replace(RUN_DIR, self.run_dir)
        if recursive and is_node(value):
            return self._call(value, key, value.get("_convert_", convert))
        if type(value) not in (dict, list):
            return value
        built = {name: self.build(child, f"{key}.{name}", convert, recursive) for name, child in _children(value)}
        return built if isinstance(value, dict) else list(built.values())

    def _call(self, node: Mapping[str, Any], key: str, convert: str) -> Any:
        def argument(value: Any, name: Any) -> Any:
            built = self.build(value, f"{key}.{name}", convert, node.get("_recursive_", True))
            return _as_omegaconf(built) if convert in _AS_OMEGACONF and type(built) in (dict, list) else built

        function = self.target(node, key)
        positional = [argument(value, f"_args_.{index}") for index, value in enumerate(node.get("_args_", ()))]
        keywords = {name: argument(value, name) for name, value in _arguments(node).items()}
        if node.get("_partial_"):
            return functools.partial(function, *positional, **keywords)
        try:
            return function(*positional, **keywords)
        except Exception as error:
            # Lightning's own classes check their settings, and a traceback into them helps nobody.
            if getattr(function, "__module__", "").startswith(NAMES) and is_complaint(error):
                raise Refused(f"{self.where(key)}: {key}: {error}") from None
            raise


def is_complaint(error: Exception) -> bool:
    """Whether this is how Lightning rejects a setting."""
    return (
        isinstance(error, ValueError | TypeError | ImportError) or type(error).__name__ == "MisconfigurationException"
    )


def _arguments(node: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in node.items() if name != "_target_" and name not in _DIRECTIVES}


def _children(value: Any) -> list[tuple[Any, Any]]:
    if type(value) is dict:
        return list(value.items())
    return list(enumerate(value)) if type(value) is list else []


def _as_omegaconf(value: Any) -> Any:
    from omegaconf import OmegaConf

    return OmegaConf.create(value, flags={"allow_objects": True})
