"""The settings in which runs differ."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from unpause.runs.identity import is_without_effect

Settings = Mapping[str, Any]
"""Leaves by dotted key."""

ABSENT = "-"


def differing_keys(runs: Sequence[Settings]) -> list[str]:
    """The keys that tell the runs apart: first by whether they bear on the result, then by how many runs and values."""
    seen: dict[str, list[str]] = {}
    for settings in runs:
        for key, value in settings.items():
            # Not ==: to a Trainer 1 is one batch and 1.0 is all of them.
            seen.setdefault(key, []).append(repr(value))
    distinct = {key: set(values) for key, values in seen.items()}
    sections = {key[:index] for key in seen for index, character in enumerate(key) if character == "."}
    keys = [
        key
        for key, values in seen.items()
        # `ema: null` beside another run's `ema.decay` is told by the latter.
        if (len(values) < len(runs) or len(distinct[key]) > 1) and not (key in sections and distinct[key] == {"None"})
    ]
    return sorted(keys, key=lambda key: (is_without_effect(key), -len(seen[key]), -len(distinct[key]), key))


def spell(value: Any) -> str:
    """A value as one would type it in an override."""
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def spell_in(settings: Settings, key: str) -> str:
    return spell(settings[key]) if key in settings else ABSENT


def short_names(keys: Sequence[str]) -> list[str]:
    """Each key's shortest ending that no other key shares: `lr` for model.lr."""

    def shortest(key: str) -> str:
        parts = key.split(".")
        for start in reversed(range(1, len(parts))):
            ending = ".".join(parts[start:])
            says_something = len(ending) > 1 and not ending[0].isdigit() and not ending.startswith("_")
            if says_something and sum(f".{other}".endswith(f".{ending}") for other in keys) == 1:
                return ending
        return key

    return [shortest(key) for key in keys]
