"""Takes the fingerprints of the steps after each save, and stores them beside the checkpoint."""

import contextlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from torch import Tensor
from torch.optim import Optimizer

from unpause.bridge.internals import members, saving, steps
from unpause.engine.context import LaunchContext
from unpause.fingerprints.sampling import Sampler
from unpause.fingerprints.tensors import gradients_of, weights_of
from unpause.fingerprints.values import (
    encode_fingerprints,
    fingerprint_batch,
    fingerprint_each,
    fingerprint_global_rng,
)
from unpause.fingerprints.variables import module_variables, object_attributes
from unpause.replicas import replicas_of

_MOST_CPU_BYTES = 8 * 2**20

Rows = list[tuple[int, str, dict[str, Any]]]
"""The step, the kind and the fingerprints."""
RowsByRank = dict[int, Rows]
"""Under `replicas`, each replica stands for a rank, and replica 0 alone has the rows of what they share."""


class Recording:
    """The timeline calls it only while `is_on`, so other steps pay nothing."""

    def __init__(self, context: LaunchContext, trainer: Trainer) -> None:
        self._context, self._trainer = context, trainer
        self.is_on = False
        self.seconds = 0.0
        """What the newest recording has taken from training."""
        self._last_step = 0
        self._wants_variables = False
        self._saves: dict[int, int] = {}
        """The step of each, with the last step that is recorded for it. Saves that follow closely overlap."""
        self._rows: RowsByRank = {}
        self._weights, self._gradients = Sampler(_MOST_CPU_BYTES), Sampler(_MOST_CPU_BYTES)
        self._thread = ThreadPoolExecutor(1, "unpause-fingerprints")

    def take_until(self, last_step: int) -> None:
        self.is_on, self._wants_variables = True, True
        self._last_step = max(self._last_step, last_step)
        if (replicas := replicas_of(self._trainer)) is not None and self not in replicas.listeners:
            replicas.listeners.append(self)

    def begin_after(self, step: int, is_end: bool) -> None:
        """A checkpoint of this step is being written."""
        if count := self._context.config.resume.check:
            for rank in self._context.own_ranks:
                with contextlib.suppress(OSError):
                    self._context.folder.fingerprints_after(step, rank).unlink()  # of an earlier save of this step
            self._saves[step] = step + count
            self.note_why_not(step, "training had ended there" if is_end else "the launch ended in the next step")
            self.take_until(step + count)
            self.seconds = 0.0

    def note_why_not(self, step: int, why: str) -> None:
        """What a resume from this checkpoint says if it finds no step."""
        self._store([step], {rank: [(step, "facts", {"why": why})] for rank in self._context.own_ranks})

    def batch_begins(self, batch: Any) -> None:
        if self._wants_variables:
            self._wants_variables = False
            self._take("outside", lambda: module_variables(self._context.sources.current()))
            self._take("attributes", lambda: object_attributes(self._trainer))
        if replicas_of(self._trainer) is None:
            self._take("batch", lambda: fingerprint_batch(batch, "batch"))
            self._take_rng()

    def replica_begins(self, replica: int, batch: Any) -> None:
        if self.is_on:
            self._take("batch", lambda: fingerprint_batch(batch, "batch"), replica)
            self._take_rng(replica)

    def replica_has_loss(self, replica: int, loss: Tensor) -> None:
        if self.is_on:
            self._take("loss", lambda: fingerprint_each({"loss": loss}), replica)
            self._take_rng(replica)

    def before_backward(self, loss: Tensor) -> None:
        if replicas_of(self._trainer) is None:
            self._take("loss", lambda: fingerprint_each({"loss": loss}))

    def before_update(self, optimizer: Optimizer) -> None:
        model = self._trainer.lightning_module
        self._take("gradients", lambda: self._gradients.fingerprint_each(gradients_of(model, optimizer)))

    def end_step(self) -> RowsByRank:
        if replicas_of(self._trainer) is None:
            self._take_rng()
        else:
            for replica in filter(None, self._context.own_ranks):
                self._take("weights", dict, replica)  # this row says that the step is complete
        self._take("weights", lambda: self._weights.fingerprint_each(self._stored_weights()))
        step, rows, self._rows = steps.current_step(self._trainer), self._rows, {}
        self._store(list(self._saves), rows)
        self._saves = {save: last for save, last in self._saves.items() if last > step}
        self.is_on = step < self._last_step
        return rows

    def drop_open_step(self) -> None:
        """At a save point. A hook that ends an epoch early leaves a step begun, which no resume from here sees."""
        self._rows = {}

    def stop(self) -> None:
        """Waits for what is on its way to the disk."""
        self._thread.submit(lambda: None).result()
        self.is_on, self._last_step, self._saves, self._rows = False, 0, {}, {}

    def close(self) -> None:
        self._thread.shutdown()

    def _take(self, kind: str, read: Callable[[], dict[str, Any]], replica: int | None = None) -> None:
        rank = self._context.ranks.rank if replica is None else replica
        if replica is None and rank and replicas_of(self._trainer) is not None:
            return
        started = time.monotonic()
        self._rows.setdefault(rank, []).append((steps.current_step(self._trainer), kind, read()))
        self.seconds += time.monotonic() - started

    def _take_rng(self, replica: int | None = None) -> None:
        self._take("generators", lambda: fingerprint_global_rng(self._trainer.strategy.root_device), replica)

    def _stored_weights(self) -> dict[str, Tensor]:
        """A buffer that is not persistent may be scratch memory, with anything in it."""
        model = self._trainer.lightning_module
        with members.unchanging(model):
            buffers, weights = saving.all_buffers(model), weights_of(model)
        for name, (_, _, persistent) in buffers.items():
            if not persistent:
                weights.pop(name, None)
        return weights

    def _store(self, saves: list[int], by_rank: RowsByRank) -> None:
        """The thread waits for a GPU and for the disk, so that training waits for neither."""
        for rank, rows in by_rank.items():
            paths = [self._context.folder.fingerprints_after(save, rank) for save in saves]
            if self._trainer.strategy.root_device.type == "cpu":
                _append(paths, rows)
            else:
                self._thread.submit(_append, paths, rows)
            self._thread.submit(_sync, paths)


def _append(paths: list[Path], rows: Rows) -> None:
    text = "".join(encode_fingerprints(*row) for row in rows)
    for path in paths:
        with contextlib.suppress(OSError):  # a full disk costs the check, and not the run
            path.parent.mkdir(exist_ok=True)
            with path.open("a") as file:
                file.write(text)


def _sync(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError), path.open("rb") as file:
            os.fsync(file.fileno())
