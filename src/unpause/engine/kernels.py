"""GPU kernels that are not deterministic, which torch reveals only by a warning when one runs."""

import contextlib
import re
import warnings
from typing import Any

from unpause import terminal
from unpause.bridge.internals.loops import replaced

_WARNING = re.compile(r"(.{1,60}?) (does not have a deterministic implementation|defaults to a non-deterministic)")


def noting_unrepeatable(kernels: set[str]) -> contextlib.AbstractContextManager[None]:
    """Adds their names to the set."""
    show = warnings.showwarning

    def note(message: Warning | str, *details: Any, **more: Any) -> None:
        if (kernel := _WARNING.match(str(message))) is None:
            show(message, *details, **more)
        elif kernel[1] not in kernels:
            kernels.add(kernel[1])
            terminal.warn(
                f"{kernel[1]} is not deterministic, so a resume of this run will not be exact."
                " trainer.deterministic=true picks a kernel that is, where there is one."
            )

    return replaced(warnings, "showwarning", note)
