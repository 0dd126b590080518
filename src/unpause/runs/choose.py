"""From the name that a user gives a checkpoint to its file."""

from pathlib import Path

from unpause.errors import Refused
from unpause.runs.folder import RunFolder


def choose_checkpoint(folder: RunFolder, which: str) -> Path:
    """`which` is best, last, a step or a file."""
    steps = folder.step_checkpoints()
    if which not in ("best", "last") and not which.isdecimal():
        for path in Path(which).expanduser(), folder.checkpoints / which:
            if path.exists():
                return path
        raise Refused(f"{which} is not a checkpoint. Give best, last, a step or the path of a file.")
    if not steps and not folder.final.exists() and not folder.last.exists():
        raise Refused(f"{folder} has no checkpoint, so it has no trained weights. Train it first.")
    if which == "last":
        # The link follows a commit, so a kill can leave it one behind.
        return next(path for path in (folder.final, *reversed(steps.values()), folder.last) if path.exists())
    if which == "best":
        if not folder.best.exists():
            raise Refused(f"{folder} has no best checkpoint, which needs checkpoint.monitor. Use --checkpoint last.")
        return folder.best
    if int(which) not in steps:
        raise Refused(f"{folder} has no checkpoint of step {which}. It has: {', '.join(map(str, steps))}.")
    return steps[int(which)]
