"""One line of the benchmark's table."""

import random
import statistics
from typing import NamedTuple

HEADER = f"{'Measure':<62} {'Median':>7}  {'95% interval':<17} {'Range':<17} Target"


class Row(NamedTuple):
    label: str
    figures: list[float]
    at_most: float | None = None
    at_least: float | None = None

    @property
    def is_missed(self):
        median = statistics.median(self.figures)
        return median > (self.at_most or median) or median < (self.at_least or median)

    def __str__(self):
        low, median, high = (_number(pick(self.figures)) for pick in (min, statistics.median, max))
        target = f"at most {self.at_most}" if self.at_most else f"at least {self.at_least}" if self.at_least else ""
        spread = f"{low} to {high}" if len(self.figures) > 1 else ""
        interval = " to ".join(map(_number, _median_interval(self.figures))) if len(self.figures) > 8 else ""
        verdict = target + ": MISSED" * self.is_missed
        return f"{self.label:<62} {median:>7}  {interval:<17} {spread:<17} {verdict}".rstrip()


def ratios(ours, theirs):
    return [one / other for one, other in zip(ours, theirs, strict=True)]


def scaled(figures, factor):
    return [figure * factor for figure in figures]


def _median_interval(figures):
    """By the bootstrap."""
    draw = random.Random(0).choices
    cuts = statistics.quantiles([statistics.median(draw(figures, k=len(figures))) for _ in range(2000)], n=40)
    return cuts[0], cuts[-1]


def _number(value):
    return f"{value:.{3 if abs(value) < 10 else 1}f}"
