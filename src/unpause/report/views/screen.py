"""The terminal as the views see it: its width, its colours, and text that is never read as markup."""

import io
import os
import shutil
import sys

from rich.cells import cell_len, set_cell_size
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from unpause import terminal
from unpause.report.wording import printable

STATUS_STYLES = {
    "running": "bold green",
    "finished": "blue",
    "paused": "yellow",
    "pending": "dim",
    "killed": "red",
    "failed": "red",
    "diverged": "red",
    "damaged": "magenta",
}

_PIPE_WIDTH = 240  # A pipe has no edge, and `grep` wants whole lines.


def open_console() -> Console:
    interactive = terminal.is_interactive()
    size = shutil.get_terminal_size((80 if sys.stdout.isatty() else _PIPE_WIDTH, 24))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    return Console(
        width=None if interactive else size.columns,  # None follows a window that is resized.
        force_terminal=interactive,
        color_system="standard" if interactive and not os.environ.get("NO_COLOR") else None,
        markup=False,
        emoji=False,
        highlight=False,
    )


def display(console: Console, view: RenderableType) -> None:
    # Printed by Python, so that a closed pipe ends this command as it ends the others.
    with console.capture() as captured:
        console.print(view, crop=False)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def text(content: object, style: str = "") -> Text:
    return Text(printable(content), style, overflow="fold")


def shorten(words: str, width: int) -> str:
    """In the middle, since names and paths differ at both ends."""
    if cell_len(words) <= width:
        return words
    tail = set_cell_size(words[::-1], width // 2)[::-1].lstrip()
    return set_cell_size(words, max(width - cell_len(tail) - 1, 0)).rstrip() + "…" + tail


def heading(title: str, note: str = "") -> Text:
    return Text.assemble("\n", (title, "bold"), (f"  {printable(note)}" if note else "", "dim"))


def table(*headings: str) -> Table:
    """An indented table without rules. A heading that starts with > is set to the right."""
    grid = Table(box=None, padding=(0, 0, 0, 2), header_style="dim", show_header=any(h.strip(">") for h in headings))
    for title in headings:
        right = title.startswith(">")
        grid.add_column(text(title.removeprefix(">")), justify="right" if right else "left", overflow="fold")
    return grid


def bar(share: float, width: int, style: str, console: Console) -> Text:
    filled = min(round(share * width), width)
    full, empty = ("#", ".") if console.options.ascii_only else ("━", "─")
    return Text.assemble((full * filled, style), (empty * (width - filled), "dim"))
