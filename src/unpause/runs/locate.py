"""Which folder a command means."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from unpause.config.request import Destination
from unpause.errors import Refused
from unpause.runs.folder import RunFolder, find_run, local_path, runs_root
from unpause.runs.identity import LIMITS, Settings, differences, portable_name, result_settings, short_hash
from unpause.runs.record import RunRecord


@dataclass(frozen=True)
class Place:
    folder: RunFolder
    fork_of: Path | None = None
    """The checkpoint of another run that this one begins from."""
    unnamed: bool = False


def locate(destination: Destination, stem: str, settings: Settings) -> Place:
    """`settings` are the chosen ones."""
    root = local_path(destination.root) if destination.root else runs_root()
    chosen = None
    if destination.run_dir is not None:
        chosen = RunFolder(local_path(destination.run_dir).absolute())
    elif destination.name is not None:
        chosen = RunFolder((root / local_path(destination.name)).absolute())
    if destination.resume is not None:
        return _resumed(destination.resume, chosen, settings)
    if chosen is not None:
        return Place(chosen)
    return Place(RunFolder((root / f"{portable_name(stem)}-{short_hash(settings)}").absolute()), unnamed=True)


def run_of_checkpoint(path: Path) -> RunFolder | None:
    """The run whose checkpoints/ holds this name, whether or not the file is still there."""
    folder = RunFolder(path.absolute().parent.parent)
    return folder if path.suffix == ".ckpt" and path.absolute().parent == folder.checkpoints else None


def is_ours(resume: str) -> bool:
    """Whether the argument of -r names a run of unpause or one of its checkpoints."""
    with contextlib.suppress(Refused):
        owner = run_of_checkpoint(local_path(resume))
        return bool(find_run(str(owner.path) if owner else resume))
    return False


def near_unfinished(folder: RunFolder, settings: Settings) -> tuple[RunFolder, list[str]] | None:
    """A run beside this one that the user may have meant to continue, with the keys in which it differs."""
    stem = folder.path.name.rpartition("-")[0]
    for path in sorted(folder.path.parent.glob(f"{stem}-*/run.json")):
        with contextlib.suppress(OSError, ValueError, Refused):
            record = RunRecord.read(path)
            if path.parent == folder.path or record.status == "finished" or record.step == 0:
                continue
            found = differences(result_settings(record.config), settings)
            if all(change.is_path or change.is_layout or change.key in LIMITS for change in found):
                return RunFolder(path.parent), [change.key for change in found]
    return None


def _resumed(text: str, chosen: RunFolder | None, settings: Settings) -> Place:
    path = local_path(text)
    owner = run_of_checkpoint(path)
    parent = find_run(str(owner.path) if owner else text)
    if owner is None or path.name in ("last.ckpt", "final.ckpt"):
        if chosen not in (None, parent):
            raise Refused(f"-r already names the folder {parent}. Leave out --run-dir and -n, or fork a checkpoint.")
        return Place(parent)
    step = re.fullmatch(r"step-(\d+)\.ckpt", path.resolve().name)
    if step is None:
        raise Refused(f"{text} is not a save point, so no run continues from it. To start from it: init.from={text}")
    if chosen in (None, parent) and _continues_in_place(parent, int(step[1]), text):
        return Place(parent)
    experiment = short_hash({key: value for key, value in settings.items() if key not in LIMITS})
    fork = parent.path.with_name(f"{parent.path.name}-from-{int(step[1])}-{experiment}")
    return Place(chosen or RunFolder(fork), fork_of=parent.step_checkpoint(int(step[1])))


def _continues_in_place(run: RunFolder, step: int, text: str) -> bool:
    # A job script that named the newest checkpoint must keep meaning this run after newer ones are written.
    with contextlib.suppress(Refused):
        if any(text in launch.command for launch in run.read_record().launches):
            return True
    return step == max(run.step_checkpoints(), default=None)
