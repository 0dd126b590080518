"""Lines with a label in a column of their own."""

import shutil
import textwrap

from unpause import terminal
from unpause.report.wording import printable

_COLUMN = 14
_WIDEST = 100


def label(text: str) -> str:
    return text.ljust(_COLUMN)


def say_entry(title: str, *paragraphs: str, style: str | None = None) -> None:
    """Only a terminal gets folded lines: `grep` wants whole ones."""
    width = max(min(shutil.get_terminal_size().columns, _WIDEST) - _COLUMN - 1, 20)
    lines = list(map(printable, paragraphs))
    if terminal.is_interactive():
        lines = [part for line in lines for part in textwrap.wrap(line, width, break_on_hyphens=False)]
    for number, line in enumerate(lines):
        terminal.say(terminal.styled(label("" if number else title), "dim") + terminal.styled(line, style))
