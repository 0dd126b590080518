"""The step count. `Trainer.global_step` does not serve: it rises once for each optimizer."""

from typing import Any


def completed_steps(trainer: Any) -> int:
    """It rises after a step's validation, so in a step's own hooks this is the step before."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def ends_step(trainer: Any) -> bool:
    """Whether the current training batch is the last of its accumulation window."""
    return not trainer.fit_loop.epoch_loop._should_accumulate()


def current_step(trainer: Any) -> int:
    """The step, counted from 1, that a hook or a logged value belongs to.

    That is the step in progress during a training batch and its validation, and the last one done elsewhere.
    """
    loop = trainer.fit_loop.epoch_loop
    return int(loop._batches_that_stepped) + getattr(trainer, "unpause_step_in_progress", 0)
