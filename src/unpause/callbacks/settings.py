"""Checks of the arguments that callbacks take."""

from collections.abc import Mapping
from typing import Any

from unpause.config.check import check_config
from unpause.errors import Refused


def checked_section(name: str, settings: Mapping[str, Any]) -> Any:
    """The keywords of a callback, held to the rules of the config section that it stands for."""
    config = check_config({"model": {"_target_": "any.Model"}, name: dict(settings)}, {name: "unpause.callbacks"})
    return getattr(config, name)


def checked_count(value: Any, what: str, least: int = 0) -> int:
    if type(value) is not int or value < least:
        raise Refused(f"{what} must be a whole number of at least {least}, not {value!r}.")
    return value
