"""A native config to a checked Config, or to a refusal that names the place, the key and the fix."""

import functools
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from unpause.config.dialects import trainer_keys
from unpause.config.keys import join_key
from unpause.config.request import origin_of
from unpause.config.schema import Config
from unpause.config.shorthands import spelt_out
from unpause.errors import Refused, did_you_mean

_MOST_PROBLEMS = 5
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "bool_type": "true or false",
    "list_type": "a list, such as [a, b]",
    "dict_type": "a mapping, such as {key: value}",
    "model_type": "a mapping, such as {key: value}",
}


def check_config(native: Mapping[str, Any], origins: Mapping[str, str] | None = None) -> Config:
    """`origins` says where each dotted key was set. Live objects may stand inside nodes and in `trainer`."""
    spelt = spelt_out(native)
    try:
        config = Config.model_validate(spelt)
        problems = dict(_missing_targets(config))
    except ValidationError as invalid:
        problems = _explain(invalid, spelt)
    if problems:
        lines = [f"{origin_of(origins or {}, key)}: {problem}" for key, problem in problems.items()]
        more = ["There is more after these."] if len(lines) > _MOST_PROBLEMS else []
        raise Refused("\n".join(lines[:_MOST_PROBLEMS] + more))
    return config


def _missing_targets(config: Config) -> Iterator[tuple[str, str]]:
    callbacks = {f"callbacks.{name}": node for name, node in config.callbacks.items()}
    for key, node in {"model": config.model, "data": config.data, **callbacks}.items():
        if node is None:
            continue
        if "_target_" not in node:
            near = [name for name in node if name.strip("_").lower() in ("target", "traget", "class", "class_path")]
            fix = f"Write _target_ for {near[0]}." if near else f"Add {key}._target_, such as my_module.MyClass."
            yield key, f"{key} does not name the class to build. {fix}"
        elif isinstance(node["_target_"], int | float | list | dict | None):
            yield f"{key}._target_", f"{key}._target_ must be a dotted name, such as my_module.MyClass."


def _explain(invalid: ValidationError, native: Mapping[str, Any]) -> dict[str, str]:
    by_key: dict[str, list[Any]] = {}
    for error in invalid.errors(include_url=False)[:50]:
        by_key.setdefault(_key_of(error, native), []).append(error)
    # A value that fits no member of a union fails once for each. The deepest failure is the one that was meant.
    deepest = {
        key: errors for key, errors in by_key.items() if not any(other.startswith(f"{key}.") for other in by_key)
    }
    # A mistyped key is both unknown and missing, and the first says more.
    ordered = sorted(deepest.items(), key=lambda item: item[1][0]["type"] == "missing")
    return {key: _describe(key, errors) for key, errors in ordered}


def _key_of(error: Any, native: Any) -> str:
    """Pydantic's location, less the names of the union members that it tried."""
    names = []
    for name in error["loc"]:
        if (isinstance(native, Mapping) and name in native) or (isinstance(native, list) and isinstance(name, int)):
            names.append(name)
            native = native[name]
    return join_key(*names, error["loc"][-1] if error["type"] == "missing" else "")


def _describe(key: str, errors: list[Any]) -> str:
    error = next((error for error in errors if error["type"] not in _EXPECTED), errors[0])
    kind, given = error["type"], _shown(error["input"])
    if kind in ("extra_forbidden", "invalid_key"):
        return f"unknown key {key}.{_nearest_key(key)}"
    if kind == "missing":
        example = ", such as model: {_target_: my_module.MyModel}" if key == "model" else ""
        return f"{key} is missing. Add it{example}."
    if kind == "value_error":
        reason = str(error["ctx"]["error"])
        return (f"{key}: {reason}" if key else reason) + ("" if reason[-1:] in ".?" else ".")
    if kind in _EXPECTED:
        expected = " or ".join(dict.fromkeys(_EXPECTED[error["type"]] for error in errors))
        return f"{key} must be {expected}, not {given}."
    if kind == "too_short":
        return f"{key} must not be empty."
    return f"{key} {error['msg'].replace('Input should', 'must').replace('String should', 'must')}, not {given}."


def _shown(value: Any) -> str:
    if isinstance(value, bool | None):
        return {True: "true", False: "false", None: "null"}[value]
    return f"the text {value[:60]!r}" if isinstance(value, str) else repr(value)[:60]


def _nearest_key(key: str) -> str:
    if key in known_keys():
        return " In a file, put each part of a dotted key on a line of its own, indented under the one before."
    *parents, name = key.split(".")
    section = join_key(*(parent for parent in parents if not parent.isdigit()))
    siblings = [known.rpartition(".")[2] for known in known_keys() if known.rpartition(".")[0] == section]
    everywhere = [*known_keys(), *(f"trainer.{argument}" for argument in trainer_keys.CURRENT if argument != "logger")]
    elsewhere = [known for known in everywhere if known.endswith(f".{name}")]
    hint = did_you_mean(name, siblings, join_key(*parents, " ").rstrip())
    if len(elsewhere) == 1 and not (parents and "Did you mean" in hint):
        return f" Did you mean {elsewhere[0]}?"
    return hint if parents or "Did you mean" in hint else f"{hint} Values of your own go under vars."


@functools.cache
def known_keys(section: type[BaseModel] = Config) -> list[str]:
    """Every dotted key of the schema."""
    keys = []
    for name, field in section.model_fields.items():
        keys.append(spelling := field.alias or name)
        for inner in _sections_in(field.annotation):
            keys += [f"{spelling}.{key}" for key in known_keys(inner)]
    return list(dict.fromkeys(keys))


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if typing.get_origin(annotation):
        for argument in typing.get_args(annotation):
            yield from _sections_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
