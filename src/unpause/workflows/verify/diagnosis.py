"""From the traces of the runs to the first difference and its likely cause."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from unpause.workflows.verify.traces import (
    ABSENT,
    CLUES,
    GENERATOR,
    METRICS,
    OUTPUTS,
    TRAINING,
    Difference,
    Trace,
    differences,
    differing_names,
)

Cause = Literal["data", "generators", "outside", "restoring", "start", "unknown"]


@dataclass(frozen=True)
class Finding:
    difference: Difference
    resumed_at: int | None
    """The last resume before it. None for a run that differs from itself."""
    cause: Cause
    clues: Sequence[Difference] = ()


@dataclass(frozen=True)
class Verdict:
    finding: Finding | None = None
    by_the_clock: Sequence[str] = ()
    """Outputs that differ between two straight runs with equal weights."""
    validation_varies: bool = False
    trains_alike: bool = False
    """Whether the finding is only in what the run puts out."""


def agree(straight: Trace, interrupted: Trace) -> bool:
    return not any(differences(straight, interrupted, (*TRAINING, *OUTPUTS)))


def dormant(straight: Trace, interrupted: Trace, first_resume: int) -> list[Difference]:
    """What was equal until the first resume and differs in the last step, although training has not felt it yet."""
    noise = differing_names(straight, interrupted, CLUES, before=first_resume + 1)
    by_kind: dict[str, Difference] = {}
    for place, values in differences(straight, interrupted, CLUES, noise):
        # A module that a launch has not imported yet has no variables.
        values = {name: pair for name, pair in values.items() if ABSENT not in pair}
        if values and place.step == straight.last_step and place.kind != "validation batch":
            by_kind.setdefault(place.kind, Difference(place, values))
    return list(by_kind.values())


def diagnose(straight: Trace, interrupted: Trace, again: Trace, resumes: Sequence[int]) -> Verdict:
    """`again` is a second straight run."""
    if first := next(differences(straight, again, TRAINING), None):
        return Verdict(_explain(first, straight, again, None, ()))
    # Until its first resume, the interrupted run is a straight one too.
    early = differing_names(straight, interrupted, OUTPUTS, before=min(resumes))
    by_the_clock = list(dict.fromkeys([*differing_names(straight, again, OUTPUTS), *early]))
    varies = bool(by_the_clock and differing_names(straight, again, ["validation batch"]))
    found = [
        next(differences(straight, interrupted, TRAINING), None),
        next(differences(straight, interrupted, OUTPUTS, by_the_clock), None),
    ]
    first = min(filter(None, found), key=lambda difference: difference.place, default=None)
    if first is None:
        return Verdict(None, by_the_clock, varies)
    # The weights of a step are read after the resume that follows it, and all else before.
    read_in = first.place.step + (first.place.kind in ("weights", "optimizer"))
    resumed_at = max((step for step in resumes if step < read_in), default=None)
    noise = differing_names(straight, again, CLUES)
    return Verdict(_explain(first, straight, interrupted, resumed_at, noise), by_the_clock, varies, found[0] is None)


def _explain(first: Difference, one: Trace, other: Trace, resumed_at: int | None, noise: Sequence[str]) -> Finding:
    def clue(kind: str) -> Difference | None:
        """The latest in step that is not after the difference, and in that step the first."""
        found = [each for each in differences(one, other, [kind], noise) if each.place.step <= first.place.step]
        return next((each for each in found if each.place.step == found[-1].place.step), None)

    step, kind = first.place.step, first.place.kind
    if kind in ("weights", "optimizer") and step in (0, resumed_at):
        return Finding(first, resumed_at, "restoring" if step else "start")
    batch = clue("batch") or (clue("validation batch") if kind == METRICS else None)
    generators, outside = clue("generators"), clue("outside")
    cause: Cause = "unknown" if resumed_at is None and outside is None else "outside"
    if batch is not None:
        cause, generators = "data", None
    elif generators or (outside and any(str(pair[0]).startswith(GENERATOR) for pair in outside.values.values())):
        cause = "generators"
    return Finding(first, resumed_at, cause, [one for one in (batch, generators, outside) if one is not None])
