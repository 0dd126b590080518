"""One curve, drawn in Braille dots."""

import math
from collections.abc import Sequence
from itertools import pairwise

from plotille import Canvas
from rich.text import Text

from unpause.report.curves import Curve
from unpause.report.views.screen import shorten
from unpause.report.wording import format_value, printable

_HEIGHT = 7
_LABEL_WIDTH = 9
_BLANK = "\u2800"


def draw_chart(name: str, curve: Curve, restarts: Sequence[int], width: int, log: bool = False) -> Text:
    """`width` columns of text. A mark on the step axis is a restart."""
    columns = max(width - _LABEL_WIDTH - 2, 8)
    finite = curve.finite()
    newest = format_value(curve.values[-1])
    title = Text.assemble((shorten(printable(name), width - len(newest) - 2), "bold"), "  ", (newest, "cyan"))
    bad = curve.non_finite_steps() if len(finite) < len(curve) else []
    notes = [Text(f"{len(bad):,} not finite, from step {bad[0]:,}".rjust(width), "red")] if bad else []
    points = finite.by_step().outline(2 * columns)
    if not points:
        return Text("\n").join([title, *notes])
    low, high = min(value for _, value in points), max(value for _, value in points)
    scale = math.log if log and low > 0 else float
    if log:
        title.append("  log" if low > 0 else "  linear: not all above 0", "dim")

    # Halves, since the span of two finite numbers may overflow.
    bottom, span = scale(low) / 2, scale(high) / 2 - scale(low) / 2
    first, last = points[0][0], points[-1][0]
    canvas = Canvas(columns, _HEIGHT, xmax=2 * columns, ymax=4 * _HEIGHT)
    dots = [
        (
            (step - first) / (last - first or 1) * (2 * columns - 1),
            ((scale(value) / 2 - bottom) / span if span else 0.5) * (4 * _HEIGHT - 1),
        )
        for step, value in points
    ]
    for start, end in pairwise([dots[0], *dots]):
        canvas.line(*start, *end)

    labels = {0: high, _HEIGHT - 1: low} if span else {_HEIGHT // 2: low}
    lines = [title]
    for index, row in enumerate(canvas.plot(linesep="\n").split("\n")):
        label = f"{_label(labels[index])} ┤" if index in labels else "│"
        lines.append(Text.assemble((label.rjust(_LABEL_WIDTH + 2), "dim"), (row.replace(_BLANK, " "), "cyan")))
    return Text("\n").join([*lines, *_step_axis(first, last, restarts, columns), *notes])


def _label(value: float) -> str:
    return label if len(label := format_value(value)) <= _LABEL_WIDTH else f"{value:.2g}"


def _step_axis(first: int, last: int, restarts: Sequence[int], columns: int) -> list[Text]:
    marked = {(step - first) * (columns - 1) // (last - first or 1) for step in restarts if first <= step <= last}
    axis = Text.assemble(("└".rjust(_LABEL_WIDTH + 2), "dim"))
    for column in range(columns):
        axis.append(*(("▲", "yellow") if column in marked else ("─", "dim")))
    left = f"{first:,}"
    ends = left + f" {last:,}".rjust(columns - len(left))
    return [axis, Text(" " * (_LABEL_WIDTH + 2) + ends, "dim")]
