"""Checks a node's keys against the signature of what it names, before anything is built."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from unpause.errors import Refused, did_you_mean

Where = Callable[[str], str]
"""From a dotted key to the place where it was set."""

_PRIMITIVES = (bool, int, float, str, type(None))


def check_arguments(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    key: str,
    where: Where,
    *,
    positional: int = 0,
    complete: bool = True,
    exact_types: bool = False,
) -> None:
    """Annotations in research code are often loose, so without `exact_types` only text for a number is refused."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # written in C
        return
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    hints = _type_hints(function)
    for name, value in arguments.items():
        place = f"{where(f'{key}.{name}')}:"
        if name not in named and not takes_any:
            raise Refused(f"{place} unknown key {key}.{name}.{did_you_mean(str(name), named, f'{key}.')}")
        if name in hints and not _fits(value, hints[name], exact_types):
            raise Refused(f"{place} {key}.{name} is {value!r}, and it must be {_describe(hints[name])}.")
    given = {*arguments, *(parameter.name for parameter in parameters[:positional])}
    missing = [name for name, parameter in named.items() if parameter.default is parameter.empty and name not in given]
    if missing and complete:
        needed = ", ".join(f"{key}.{name}" for name in missing)
        fix = "Add it to the config."
        if key.startswith(("model.", "data.")):
            owner = key.partition(".")[0]
            fix += f" If your code supplies it, set {key}._partial_=true; if your code builds the whole node,"
            fix += f" {owner}._recursive_=false and {owner}._convert_=omegaconf."
        raise Refused(f"{where(key)}: {getattr(function, '__name__', key)} needs {needed}. {fix}")


def _type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    except Exception:  # names that exist only for a type checker
        return {}


def _options(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _fits(value: Any, hint: Any, exact: bool) -> bool:
    options = _options(hint)
    if not exact:
        return not isinstance(value, str) or not all(option in (bool, int, float, type(None)) for option in options)
    if not isinstance(value, _PRIMITIVES):
        return not all(option in _PRIMITIVES for option in options)
    for option in options:
        # The values of a Literal are left to Lightning, whose message lists them.
        kinds = set(map(type, typing.get_args(option))) if typing.get_origin(option) is typing.Literal else {option}
        if type(value) in kinds or (type(value) is int and float in kinds):
            return True
    return False


def _describe(hint: Any) -> str:
    words = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}
    found = [words.get(typing.get_origin(option) or option) for option in _options(hint)]
    return " or ".join(dict.fromkeys(filter(None, found))) or "something else"
