"""The short ways to write a section, spelt out."""

import re
from collections.abc import Mapping
from typing import Any

SWITCHES = ("ema", "guard", "media")
"""Sections that `true` switches on with their defaults, and `false` off."""
COLLECTIONS = ("callbacks", "loggers")
_LISTS = ("stages", "import_path", "may_change")
_ONE_KEY = {"init": "from", "lr": "base"}
_NULL_MEANS_DEFAULT = ("trainer", "checkpoint", "state", "torch", "compat", "vars", "import_path")


def spelt_out(native: Mapping[str, Any]) -> dict[str, Any]:
    """Anything that is no known shorthand stays as it is, for the schema to judge."""
    config = {key: value for key, value in native.items() if not (value is None and key in _NULL_MEANS_DEFAULT)}
    for key, value in config.items():
        if key in SWITCHES and isinstance(value, bool):
            config[key] = {} if value else None
        elif key in _ONE_KEY and value is False:
            config[key] = None
        elif key in _ONE_KEY and isinstance(value, str | float | int | list):
            config[key] = {_ONE_KEY[key]: value}
        elif key in _LISTS and isinstance(value, str):
            config[key] = [value]
        elif key in _LISTS and isinstance(value, tuple):
            config[key] = list(value)
        elif key in COLLECTIONS:
            named = by_name(value, key).items()
            config[key] = {
                name: {} if entry is True else entry
                for name, entry in named
                if entry is not None and entry is not False
            }
    return config


def by_name(entries: Any, section: str) -> dict[str, Any]:
    """Callbacks or loggers as a mapping. In a list, an entry is named after its class."""
    if entries is None or entries is False:
        return {}
    if isinstance(entries, Mapping) and not _class_of(entries):
        return {str(name): entry for name, entry in entries.items()}
    named: dict[str, Any] = {}
    for entry in entries if isinstance(entries, list | tuple) else [entries]:
        if isinstance(entry, str):
            name, entry = (entry, {}) if section == "loggers" else (_name_of(entry), {"_target_": entry})
        elif isinstance(entry, Mapping) and len(entry) == 1 and not _class_of(entry):
            ((name, entry),) = entry.items()
            entry = {} if entry is None else entry
        else:
            is_value = isinstance(entry, int | float | list | None)
            target = _class_of(entry) if isinstance(entry, Mapping) else None if is_value else type(entry)
            name = _name_of(target or len(named))
        named[_unused(str(name), named)] = entry
    return named


def _class_of(node: Mapping[str, Any]) -> Any:
    return node.get("_target_") or (node["target"] if isinstance(node.get("target"), str) else None)


def _name_of(target: Any) -> str:
    """EarlyStopping becomes early_stopping."""
    name = str(getattr(target, "__name__", target)).rpartition(".")[2]
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
