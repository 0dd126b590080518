"""The ways in which a command ends other than by finishing, and their exit codes."""

import difflib
from collections.abc import Iterable

EXIT_FAILED = 1
EXIT_REFUSED = 2
EXIT_PAUSED = 75  # EX_TEMPFAIL of sysexits.h


class Refused(Exception):
    """Bad input, found before anything stored was changed. The message names the cause and the fix."""


class Failed(Exception):
    """The run cannot go on, for a reason that the message explains in full."""


class Diverged(Failed):
    """The loss or the gradients stayed non-finite."""


class Paused(SystemExit):
    """The run stopped early and lost nothing. The same command or call continues it."""

    def __init__(self) -> None:
        super().__init__(EXIT_PAUSED)


def did_you_mean(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence, with a leading space, that offers the nearest choice, or else lists the choices."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f" Did you mean {prefix}{nearest[0]}?"
    return f" Known here: {', '.join(known)}." if known else ""
