"""Takes checkpoints to the disk, one at a time, while training goes on."""

import dataclasses
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Trainer

from unpause import terminal
from unpause.bridge.internals import saving, sharding, strategies
from unpause.bridge.ranks import Ranks
from unpause.callbacks.shards import local
from unpause.checkpoints import yielding_pickle
from unpause.checkpoints.schema import KEY, RunMetadata
from unpause.checkpoints.shares import Share, write_together
from unpause.checkpoints.snapshot import Snapshots
from unpause.checkpoints.store import CheckpointStore
from unpause.engine.context import LaunchContext
from unpause.engine.parts.tensors import is_whole
from unpause.engine.saving import frozen_weights
from unpause.engine.saving.resting_state import resting_tensors
from unpause.engine.saving.sharing import share_of
from unpause.errors import Failed
from unpause.loggers.base import run_loggers
from unpause.runs import requests
from unpause.runs.files import remedy

MOST_FAILURES = 5
RETRY_SECONDS = 1.0
"""The first wait after a failure. It doubles with each."""


class SaveCost(NamedTuple):
    cpu_seconds: float
    device_seconds: float
    """How long the snapshot held up a GPU, after the CPU had gone on."""
    seconds: float


class _Torn(Exception):
    """Calls off the commit of a snapshot whose source was written to while it was copied."""


class Saver:
    def __init__(self, context: LaunchContext, trainer: Trainer, beat: Callable[[], None]) -> None:
        self._context, self._trainer, self._beat = context, trainer, beat
        self._snapshots = Snapshots()
        self._saves_shards = strategies.saves_shards(trainer.strategy)
        self._thread = ThreadPoolExecutor(1, "unpause-writer")
        self._in_flight: Future[SaveCost | None] | None = None
        self._preparing: Future[None] | None = None
        self._frozen_keys: list[str] = []
        """Of the save in flight."""
        self._copies_late, self._has_discarded = True, False
        self._failures = 0
        self._failed_at = 0.0
        self._asked: list[Path] = []
        """The `unpause save` requests that the save in flight answers."""
        self.store = CheckpointStore(context.folder, self._before_commit)
        self.store.on_commit += [self._retain, self._record, self._upload]

    @property
    def wants_retry(self) -> bool:
        waited = time.monotonic() - self._failed_at
        has_waited = self._failures > 0 and waited > RETRY_SECONDS * 2 ** (self._failures + 2)
        return self._in_flight is None and (has_waited or self._has_discarded)

    @property
    def is_writing(self) -> bool:
        return self._in_flight is not None

    def prepare(self) -> None:
        """Once the optimizers have their state, the writer gets the first snapshot's memory ready."""
        if self._preparing is None and (self._context.is_rank_zero or self._saves_shards):
            strategy = self._trainer.strategy
            is_known = sharding.saves_distributed(strategy) or not strategies.splits_model(strategy)
            size = _changing_bytes(self._trainer) if is_known else 0
            self._preparing = self._thread.submit(self._snapshots.prepare, size)

    def finish_copying(self) -> None:
        """The optimizer is about to change its state, which the newest save may still be copying."""
        self._snapshots.finish_copying()

    def poll(self) -> SaveCost | None:
        return self.wait() if self._in_flight is not None and self._in_flight.done() else None

    def wait(self) -> SaveCost | None:
        """For the save in flight, whose error it raises."""
        future, self._in_flight = self._in_flight, None
        return None if future is None else future.result()

    def save(
        self, checkpoint: dict[str, Any], metadata: RunMetadata, path: Path, needed: bool, background: bool
    ) -> None:
        """A collective. A `needed` save is tried until it is written; any other gives way to a later one."""
        context, self._has_discarded = self._context, False
        self.finish_copying()
        if context.is_rank_zero:
            metrics = context.journal.metrics
            assert metrics is not None
            metadata = dataclasses.replace(metadata, metrics_bytes=metrics.length)
            metrics.try_write()
            for logger in run_loggers(self._trainer):
                logger.flush_for_checkpoint(metadata.step)
            asked, context.requests = context.requests, []
            self._asked += asked
        if background and self._preparing is not None:
            self._preparing.exception()  # waits; if it found no memory, the snapshot asks again
        if self._saves_shards:
            share = share_of(self._trainer, checkpoint, metadata, context.ranks.rank)
            background = background and share.write_rest is None
            share = share.copied_into(self._snapshots) if background else share
            write = functools.partial(self._write_share, share, context.ranks.for_the_writer(), metadata)
        elif context.is_rank_zero:
            checkpoint[KEY] = metadata.stored()
            if context.config.checkpoint.frozen == "once":
                self._frozen_keys = frozen_weights.keys_in(checkpoint.get("state_dict", {}), self._trainer)
            # A late copy may have to be discarded, so a needed save makes none.
            resting = resting_tensors(self._trainer) if background and self._copies_late and not needed else ()
            content = (
                self._snapshots.take(checkpoint, resting, [metadata.initial.get("weights")])
                if background
                else checkpoint
            )
            attempt = functools.partial(self.store.save_file, content, path, self._beat, self._frozen_keys)
            write = functools.partial(self._write, attempt)
        else:
            return
        if background:
            self._in_flight = self._thread.submit(write, path, needed)
        else:
            write(path, needed)

    def close(self) -> None:
        """Lets the save in flight finish, whatever else has gone wrong, unless it needs ranks that may be gone."""
        self._thread.shutdown(wait=not (self.is_writing and self._saves_shards and self._context.ranks.size > 1))
        self._snapshots.release()

    def _write(self, attempt: Callable[[], None], path: Path, needed: bool) -> SaveCost | None:
        started, cpu_started = time.monotonic(), time.thread_time()
        device_seconds = self._snapshots.wait()
        while True:
            try:
                self._context.journal.lease.confirm()
                with yielding_pickle.reusing(self._snapshots.reductions):
                    attempt()
                break
            except OSError as error:
                self._note_failure(error, path)
            except _Torn:
                self._discard(path)
            if not needed:
                return None
            time.sleep(RETRY_SECONDS * 2 ** (self._failures - 1))
            self._beat()
        self._failures = 0
        return SaveCost(time.thread_time() - cpu_started, device_seconds, time.monotonic() - started)

    def _discard(self, path: Path) -> None:
        self._copies_late, self._has_discarded = False, True
        terminal.warn(
            f"The optimizer's state changed while it was copied for {path.name}, so that checkpoint is discarded."
            " The next step is saved instead, and from now on training waits for the whole copy."
        )

    def _note_failure(self, error: OSError, path: Path) -> None:
        self._failures, self._failed_at = self._failures + 1, time.monotonic()
        problem = f"Cannot write {path.name} in {self._context.folder}: {error.strerror or error}."
        if self._failures >= MOST_FAILURES:
            raise Failed(
                f"{problem} That is {self._failures} failures in a row. The older checkpoints are whole."
                f" {remedy(error)}, and the same command continues from the newest."
            )
        terminal.warn(f"{problem} Nothing was deleted, and the save will be tried again.")

    def _write_share(
        self, share: Share, ranks: Ranks, metadata: RunMetadata, path: Path, needed: bool
    ) -> SaveCost | None:
        """Rank 0 decides on each attempt and commits. The others write into each folder that it names."""
        if not ranks.is_rank_zero:
            self._snapshots.wait()
            while (folder := ranks.broadcast(None)) is not None:
                write_together(share, folder, ranks, self._beat)
            return None

        def fill(folder: Path) -> dict[str, int]:
            folder.mkdir()
            return write_together(share, ranks.broadcast(folder), ranks, self._beat)

        cost = self._write(lambda: self.store.save_shards(fill, metadata, path, self._beat), path, needed)
        ranks.broadcast(None)
        return cost

    def _before_commit(self) -> None:
        """The checkpoint names the length of metrics.jsonl, so those rows must be on the disk first."""
        if self._copies_late and self._snapshots.is_torn():
            raise _Torn
        journal = self._context.journal
        assert journal.metrics is not None
        if error := journal.metrics.try_write():
            raise error
        journal.metrics.sync()
        journal.lease.confirm()
        if self._context.mirror is not None:
            self._context.mirror.confirm()

    def _retain(self, _path: Path, metadata: RunMetadata) -> None:
        try:
            self.store.retain(metadata.retention, self._context.config.checkpoint.keep)
        except OSError as error:
            terminal.warn(f"The checkpoint is saved, but {error.filename} could not be updated: {error.strerror}.")

    def _record(self, _path: Path, metadata: RunMetadata) -> None:
        best = metadata.retention.summary()
        self._context.journal.update(step=metadata.step, epoch=metadata.epoch, code=metadata.code, best=best)
        asked, self._asked = self._asked, []
        requests.answer(asked, "running", metadata.step)

    def _upload(self, _path: Path, metadata: RunMetadata) -> None:
        context, signals = self._context, self._context.signals
        if (mirror := context.mirror) is not None:
            spare = [path for step, path in self.store.steps().items() if step not in metadata.retention.kept]
            is_ending = signals.pause is not None or (context.requeues and signals.save_time is not None)
            mirror.note_commit(spare, is_urgent=is_ending)


def _changing_bytes(trainer: Trainer) -> int:
    """Without frozen weights, which many models leave out of their checkpoints."""
    model = trainer.lightning_module
    tensors = [one for one in model.parameters() if one.requires_grad]
    tensors += [getattr(owner, name) for owner, name, persistent in saving.all_buffers(model).values() if persistent]
    states = [state for optimizer in trainer.optimizers for state in getattr(optimizer, "state", {}).values()]
    tensors += [one for state in states if isinstance(state, dict) for one in state.values()]
    own = map(local, tensors)
    return sum(one.nbytes for one in own if one is not None and is_whole(one) and one.layout is torch.strided)
