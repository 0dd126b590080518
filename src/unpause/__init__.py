"""Train PyTorch Lightning models from a config. Stop at any moment and resume bit for bit."""

import importlib
from typing import TYPE_CHECKING, Any

from unpause.errors import Diverged, Paused, Refused

if TYPE_CHECKING:
    from unpause.workflows.api import Run, fit

__version__ = "0.1.0"
__all__ = ["Diverged", "Paused", "Refused", "Run", "fit"]


def __getattr__(name: str) -> Any:
    # These need torch, which the commands that only look at files must not load.
    if name in ("Run", "fit"):
        return getattr(importlib.import_module("unpause.workflows.api"), name)
    raise AttributeError(f"module 'unpause' has no attribute {name!r}")
