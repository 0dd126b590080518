"""Where a run's time went, over all its launches."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from unpause.errors import Refused
from unpause.report.summary import Summary
from unpause.runs.folder import RunFolder
from unpause.runs.metrics import read_rows
from unpause.runs.record import timestamp

KINDS = {
    "training": "training",
    "data": "waiting for data",
    "validating": "validating",
    "saving": "saving",
    "starting": "starting",
    "lost": "lost steps",
}
"""Each kind of time, and what to call it."""

_DONE_AGAIN = ("training", "data", "validating")


@dataclass(frozen=True)
class LaunchTime:
    seconds: dict[str, float]
    last_step: int
    """The furthest step on record. A killed launch could not write it to run.json."""
    lost_steps: int
    started: float
    ended: float


@dataclass(frozen=True)
class TimeAccount:
    launches: list[LaunchTime]
    seconds_between: float
    """Time between launches, in a queue for example. The run did not use it, so it has no share."""
    seconds_per_step: float | None
    """The newest launch's pace, with validation and saves."""

    @property
    def seconds(self) -> dict[str, float]:
        return {kind: sum(launch.seconds.get(kind, 0.0) for launch in self.launches) for kind in KINDS}

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def shares(self) -> dict[str, float]:
        total = self.total
        return {kind: seconds / total if total else 0.0 for kind, seconds in self.seconds.items()}

    @property
    def lost_steps(self) -> int:
        return sum(launch.lost_steps for launch in self.launches)

    def to_json(self) -> dict[str, Any]:
        return {
            "total_seconds": self.total,
            "seconds": self.seconds,
            "shares": self.shares,
            "lost_steps": self.lost_steps,
            "seconds_between_launches": self.seconds_between,
        }


def account_for(run: Summary) -> TimeAccount:
    launches = run.record.launches
    began = {index: timestamp(launch.started) for index, launch in enumerate(launches)}
    rows = defaultdict(list)
    for row in _read_timings(run.folder):
        # A run.json that was made anew counts its launches from 0 again.
        if row["time"] >= began.get(row["launch"], math.inf):
            rows[row["launch"]].append(row)

    # From the newest launch back: a step was lost if any later launch began before it.
    kept_until = math.inf
    if run.status in ("killed", "failed", "diverged"):
        kept_until = max(run.folder.step_checkpoints(), default=0)
        if run.folder.final.exists() and run.record.stages_done:
            kept_until = max(kept_until, run.step)
    times = []
    for index, launch in reversed(list(enumerate(launches))):
        last_step = max(launch.first_step, launch.last_step, *(row["step"] for row in rows[index]))
        ended = max([timestamp(launch.ended or launch.started), *(row["time"] for row in rows[index])])
        lost_steps = int(last_step - min(max(kept_until, launch.first_step), last_step))
        seconds = _split(rows[index], launch.first_step, kept_until)
        # A launch is recorded only once it holds the folder, which may be well after its process began.
        started = min(began[index], ended - sum(seconds.values()))
        times.append(LaunchTime(seconds, last_step, lost_steps, started, ended))
        if launch.resumed or last_step > launch.first_step:  # One that died while starting never chose a step.
            kept_until = min(kept_until, launch.first_step)
    times.reverse()

    gaps = (after.started - before.ended for before, after in pairwise(times))
    return TimeAccount(times, sum(max(gap, 0.0) for gap in gaps), _pace(rows[len(launches) - 1]))


def _read_timings(folder: RunFolder) -> list[dict[str, Any]]:
    try:
        return list(filter(_is_timing, read_rows(folder.timings)))
    except OSError as error:
        raise Refused(f"Cannot read {folder}/timings.jsonl: {error.strerror}.") from None


def _is_timing(row: dict[str, Any]) -> bool:
    seconds = row.get("seconds")
    return (
        isinstance(seconds, dict)
        and all(isinstance(row.get(key), int) for key in ("launch", "step"))
        and all(isinstance(number, int | float) for number in (row.get("time"), *seconds.values()))
    )


def _split(rows: list[dict[str, Any]], step: int, kept_until: float) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for row in rows:
        if row["step"] <= kept_until:
            lost = 0.0
        elif step >= kept_until:
            lost = 1.0
        else:
            lost = (row["step"] - kept_until) / (row["step"] - step)
        for kind, spent in row["seconds"].items():
            wasted = spent * lost if kind in _DONE_AGAIN else 0.0
            seconds[kind] += spent - wasted
            seconds["lost"] += wasted
        step = row["step"]
    return dict(seconds)


def _pace(rows: list[dict[str, Any]]) -> float | None:
    training = [row for row in rows if "training" in row["seconds"]]
    if len(training) < 2 or training[-1]["step"] <= training[0]["step"]:
        return None
    return float((training[-1]["time"] - training[0]["time"]) / (training[-1]["step"] - training[0]["step"]))
