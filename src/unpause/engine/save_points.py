"""What happens at a save point: the ranks agree, in one all-reduce, whether to save, pause or requeue."""

import functools
import time
from typing import Any

from unpause import terminal
from unpause.bridge.internals import logged, loops
from unpause.bridge.internals.loops import SavePoint
from unpause.checkpoints.retention import Shelf
from unpause.config.schema import Checkpoint, parse_cadence
from unpause.engine import kernels
from unpause.engine.cadence import Timetable, falls_on
from unpause.engine.job import Job
from unpause.engine.progress import Progress
from unpause.engine.run_state import RunState
from unpause.engine.saver import Saver, Written
from unpause.engine.watchdog import Watchdog
from unpause.errors import did_you_mean
from unpause.slurm.limits import GraceCheck

REQUEUE = "signal USR1"


class SavePoints:
    def __init__(
        self, job: Job, trainer: Any, state: RunState, progress: Progress, watchdog: Watchdog, settings: Checkpoint
    ) -> None:
        self._job, self._trainer, self._state, self._progress, self._watchdog = job, trainer, state, progress, watchdog
        self._settings = settings
        self._milestones = None if settings.keep_every is None else parse_cadence(settings.keep_every)
        self.saver = Saver(job, trainer, watchdog.beat)
        self.timetable = Timetable(settings.every)
        self.shelf = Shelf(metric=settings.monitor, mode=settings.mode)
        self.paused_by: str | None = None
        self._stall = 0.0
        self._grace = GraceCheck()
        self._monitor_checked = False

    def continue_shelf(self, stored: dict[str, Any]) -> None:
        shelf = Shelf(**stored)
        if (shelf.metric, shelf.mode) != (self.shelf.metric, self.shelf.mode):
            # The best by the old measure stay on the disk, as milestones.
            steps = (*shelf.milestones, *(step for _, step in shelf.best))
            shelf = Shelf(steps, self.shelf.metric, self.shelf.mode)
        self.shelf = shelf

    def visit(self, point: SavePoint, forced: bool = False) -> None:
        job, wishes = self._job, self._job.wishes
        job.step = point.step
        signalled = wishes.save
        needed = due = False
        if job.ranks.is_first:
            self._learn(self.saver.poll())
            if self._settings.background and point.step > 0 and not point.closing:
                self.saver.prepare()
            needed = self._shelve(point) or bool(job.requests) or point.closing or forced
            due = self.timetable.is_due(point) or self.saver.wants_retry
            self._grace.warn_if_short(self._progress.longest_validation)
        save, must_save, pause, debugger = job.ranks.maximum(
            due,
            needed or signalled,
            wishes.pause is not None or (signalled and job.requeues),
            wishes.debugger,
        )
        if save or must_save or pause:
            self._save(point, needed=bool(must_save or pause), wait=bool(pause or point.closing))
        if signalled:
            wishes.save = False
            terminal.say(f"Saving step {point.step}, on signal USR1.")
        if self._has_cudnn_dropout:
            kernels.reseed_cudnn_dropout(self._trainer.strategy.root_device)
        if pause:
            self.paused_by = self.pause_reason() or REQUEUE
            loops.leave_loop(self._trainer)
        if debugger:
            self._debug()
        self._progress.tick()

    @functools.cached_property
    def _has_cudnn_dropout(self) -> bool:
        return kernels.has_cudnn_dropout(self._trainer.lightning_module, self._trainer.strategy.root_device)

    def pause_reason(self) -> str | None:
        """A collective. Any other reason wins over a requeue, so that a cancelled job stays cancelled."""
        wishes = self._job.wishes
        reasons = self._job.ranks.from_all((wishes.pause, REQUEUE if wishes.save and self._job.requeues else None))
        return next((reason for kind in zip(*reasons, strict=True) for reason in kind if reason), None)

    def save_final(self) -> None:
        self._save(None, needed=True, wait=True)

    def _save(self, point: SavePoint | None, needed: bool, wait: bool) -> None:
        job = self._job
        # The first rank reports its progress through a write; the others have none to report meanwhile.
        with self._progress.spending("saving"), self._watchdog.resting(not job.ranks.is_first):
            self._learn(self.saver.wait())
            started = time.monotonic()
            path = job.folder.final if point is None else job.folder.step_checkpoint(point.step)
            background = self._settings.background and not wait
            self.saver.save(self._state.capture(point), path, self.shelf, needed, background)
            if not background:
                job.ranks.wait()
            self._stall = time.monotonic() - started
            self._grace.note_save(self._stall)
            if not wait and not self.saver.is_writing:
                self.timetable.learn(self._stall, self._stall)
        self.timetable.restart()
        self._progress.note_time()

    def _learn(self, written: Written | None) -> None:
        if written is not None:
            # On the CPU the writer's work is taken from training too.
            shares_cpu = self._trainer.strategy.root_device.type == "cpu"
            cost = self._stall + written.device_seconds + shares_cpu * written.cpu_seconds
            self.timetable.learn(cost, written.seconds)
            self._grace.note_save(written.seconds)

    def _shelve(self, point: SavePoint) -> bool:
        """Whether this step has earned a lasting place. Only fixed points count, so the cadence has no say."""
        before = self.shelf
        if self._milestones is not None and point.step > 0 and falls_on(self._milestones, point):
            self.shelf = self.shelf.with_milestone(point.step)
        validated, self._progress.validated = self._progress.validated, False
        if before.metric is not None and point.step > 0 and (validated or not point.mid_epoch):
            values = logged.newest_values(self._trainer)
            if before.metric in values:
                self.shelf = self.shelf.with_score(float(values[before.metric]), point.step, self._settings.keep_best)
                self._monitor_checked = True
            elif not self._monitor_checked and (validated or point.closing or not self._trainer.enable_validation):
                hint = did_you_mean(before.metric, values)
                terminal.warn(f"checkpoint.monitor is {before.metric}, which was not logged, so none is best.{hint}")
                self._monitor_checked = True
        return self.shelf is not before and (self.shelf.milestones, self.shelf.best) != (before.milestones, before.best)

    def _debug(self) -> None:
        self._job.wishes.debugger = False
        with self._watchdog.resting():
            if self._job.ranks.is_first:
                trainer, model = self._trainer, self._trainer.lightning_module  # noqa: F841 (for the user)
                terminal.say(f"After step {self._job.step}. `trainer` and `model` are in reach; `c` goes on.")
                breakpoint()
            self._job.ranks.wait()
