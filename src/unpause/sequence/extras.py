"""A batch's extra values go, by name, to the functions and modules that ask for them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn


def call(function: Callable[..., Any], *arguments: Any, extras: Mapping[str, Any]) -> Any:
    """Calls with the arguments, and with each extra that one of the remaining parameters names."""
    try:
        parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    except ValueError:  # functions written in C have no signature
        return function(*arguments)
    remaining = list(parameters)[len(arguments) :]
    return function(*arguments, **{name: extras[name] for name in remaining if name in extras})
