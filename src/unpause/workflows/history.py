"""What a run folder has committed. The checkpoints are the truth, and run.json only adds to them."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from unpause import terminal
from unpause.checkpoints import files
from unpause.checkpoints.retention import duplicate
from unpause.config.load import check_config
from unpause.errors import Refused
from unpause.runs.files import partial_path, remove
from unpause.runs.folder import RunFolder
from unpause.runs.identity import Settings, result_settings
from unpause.runs.plan import Past
from unpause.runs.provenance import edited_files
from unpause.runs.record import RunRecord

Own = dict[str, Any]


@dataclass
class History:
    folder: RunFolder
    record: RunRecord
    past: Past | None = None
    save_point: Own | None = None
    final: Own | None = None
    damaged: list[Path] = field(default_factory=list)

    @property
    def own(self) -> Own | None:
        return self.final or self.save_point

    def metrics_bytes(self, stages_done: int, stages: Sequence[str]) -> int:
        """How much of metrics.jsonl belongs to work that will not be done again."""
        if "fit" in stages[stages_done:]:
            return self.save_point["metrics_bytes"] if self.save_point else 0
        if self.final is not None and stages[stages_done - 1] == "fit":
            return self.final["metrics_bytes"]
        return self.record.metrics_bytes if stages_done else 0

    def caveats(self, stages_done: int, stages: Sequence[str]) -> list[str]:
        size = self.folder.metrics.stat().st_size if self.folder.metrics.exists() else 0
        return ["metrics.jsonl has lost rows"] if size < self.metrics_bytes(stages_done, stages) else []

    def set_damaged_aside(self) -> None:
        for path in self.damaged:
            aside = path.with_name(path.name + ".damaged")
            remove(aside)
            path.rename(aside)


def read_history(folder: RunFolder, stages: Sequence[str]) -> History:
    """Removes and overwrites nothing. Refuses a folder that has lost all of its checkpoints."""
    history = History(folder, _read_record(folder))
    record = history.record
    _adopt_copies(folder)
    problems: list[str] = []

    def read(path: Path) -> tuple[bool, Own | None]:
        try:
            files.check(path)
            return True, files.read_own(path)
        except files.Damaged as damage:
            history.damaged.append(path)
            problems.append(str(damage))
            return False, None

    if folder.final.exists():
        history.final = read(folder.final)[1]
    checkpoint, step = None, 0
    for number, path in reversed(folder.step_checkpoints().items()):
        is_good, history.save_point = read(path)
        if is_good:
            checkpoint, step = path, number
            break
    if checkpoint is None and history.final is None and (problems or record.step > 0):
        found = " ".join(problems) or f"{folder} had a checkpoint of step {record.step}, and now it has none."
        raise Refused(f"{found} No good checkpoint is left. Put one back from a backup, or start over with --fresh.")
    for problem in problems:
        terminal.warn(f"{problem} It is set aside, and the one before it is used.")

    own = history.own
    if own is not None:
        fit = own["config"]["stages"].index("fit")
        if history.final is None:
            config, stages_done = own["config"], fit
        else:
            # Stages after `fit` leave no checkpoint, so run.json alone knows of them.
            config = record.config if record.stages_done > fit + 1 else own["config"]
            stages_done = max(record.stages_done, fit + 1)
        diverged = record.status == "diverged"
        history.past = Past(
            _settings(config), checkpoint, own["step"], stages_done, diverged, edited_files(own["code"])
        )
    elif checkpoint is not None:
        _check_foreign(checkpoint)
        history.past = Past(None, checkpoint, step)
    elif record.stages_done > 0 and "fit" not in record.config["stages"]:
        history.past = Past(_settings(record.config), None, 0, record.stages_done, edited=edited_files(record.code))
    elif record.status == "diverged":
        history.past = Past(_settings(record.config), None, diverged=True, edited=edited_files(record.code))
    if history.past is not None:
        point = history.save_point
        reached = {"trainer.max_steps": point["global_step"], "trainer.max_epochs": point["epoch"]} if point else {}
        directories = list({launch.directory for launch in record.launches})
        history.past = replace(history.past, directories=directories, reached=reached)
    return history


def _settings(config: dict[str, Any]) -> Settings:
    # Through the schema, which fills in the keys that a later release has added.
    return result_settings(check_config(config).plain())


def _read_record(folder: RunFolder) -> RunRecord:
    try:
        return RunRecord.read(folder.record)
    except FileNotFoundError:
        return RunRecord()
    except ValueError:
        terminal.warn(f"{folder}/run.json is damaged. It is made anew from the checkpoints.")
        return RunRecord()


def _adopt_copies(folder: RunFolder) -> None:
    """People move a run by copying last.ckpt and best.ckpt alone. Links are about to replace those files."""
    had_steps = bool(folder.step_checkpoints())
    for link in folder.last, folder.best:
        with contextlib.suppress(files.Damaged):
            if link.exists() and not link.is_symlink() and (own := files.read_own(link)) is not None:
                name = folder.final if own["final"] else folder.step_checkpoint(own["step"])
                # Beside save points, a final one without its name is left over from before an extension.
                if not name.exists() and not (own["final"] and had_steps):
                    duplicate(link, partial_path(name))
                    partial_path(name).rename(name)


def _check_foreign(path: Path) -> None:
    if "optimizer_states" not in files.load(path):
        raise Refused(
            f"{path} holds only weights, so training cannot continue from it. Start from it: init.from={path}"
        )
