"""The ways into Lightning's loops. Methods are wrapped on the instance, which is the same under both import names.

No public hook serves as a save point: each fires before something that belongs to its step, such as the step's log
row, its validation or a plateau scheduler.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from unpause.bridge.internals.steps import completed_steps, pin_step
from unpause.bridge.namespace import NAMES, namespace_of


class SavePoint(NamedTuple):
    """A moment between two steps when logging, validation and every scheduler have settled."""

    step: int
    epoch: int
    """Completed epochs."""
    mid_epoch: bool
    closing: bool
    """Training has reached its end, and only the closing hooks are left."""


def wrap(
    owner: Any, name: str, before: Callable[[], Any] | None = None, after: Callable[[], Any] | None = None
) -> None:
    method = getattr(owner, name)

    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        if before is not None:
            before()
        result = method(*arguments, **keywords)
        if after is not None:
            after()
        return result

    setattr(owner, name, wrapped)


@contextlib.contextmanager
def replaced(owner: Any, name: str, stand_in: Any) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def on_save_point(trainer: Any, visit: Callable[[SavePoint], None], on_batch: Callable[[], None]) -> None:
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    end_batch, end_epoch = epoch.on_advance_end, fit.on_advance_end
    closed = False

    def after_batch(fetcher: Any) -> None:
        nonlocal closed
        end_batch(fetcher)
        on_batch()
        if not (epoch._num_ready_batches_reached() or epoch._should_accumulate()):
            closed = epoch.done
            visit(SavePoint(epoch._batches_that_stepped, trainer.current_epoch, True, closed))
        pin_step(trainer, epoch._batches_that_stepped + 1)

    def after_epoch() -> None:
        pin_step(trainer, completed_steps(trainer))
        # An epoch that was cut short has had its last save point: a higher limit must be able to go on inside it.
        cut_short = closed or getattr(trainer, "unpause_resumed_at_limit", False)
        end_epoch()
        if not cut_short:
            visit(SavePoint(completed_steps(trainer), trainer.current_epoch, False, fit.done))

    epoch.on_advance_end, fit.on_advance_end = after_batch, after_epoch
    wrap(epoch, "run", before=lambda: pin_step(trainer, completed_steps(trainer) + 1))
    wrap(fit, "on_run_start", before=lambda: pin_step(trainer, completed_steps(trainer)))


def on_built(trainer: Any, built: Callable[[], None], placed: Callable[[], None], running: Callable[[], None]) -> None:
    """Three moments of every stage that lie between public hooks.

    `built`: setup() and configure_model() have run, and no checkpoint is loaded yet. `placed`: the model is on its
    device and the optimizers are new. `running`: the loop is next.
    """
    if trainer.strategy.restore_checkpoint_after_setup:
        wrap(trainer.strategy, "setup", before=built, after=placed)
    else:
        wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", before=built)
        wrap(trainer.strategy, "setup", after=placed)
    wrap(trainer, "_run_stage", before=running)


def before_fit_teardown(trainer: Any, call: Callable[[], None]) -> None:
    """After on_fit_end, whose last receiver is the model, and before the teardown hooks let go of things."""

    def arm() -> None:
        model, undo = trainer.lightning_module, contextlib.ExitStack()

        def on_fit_end() -> None:
            undo.close()
            model.on_fit_end()
            call()

        if trainer.state.fn == "fit":
            undo.enter_context(replaced(model, "on_fit_end", on_fit_end))

    wrap(trainer, "_run_stage", after=arm)


def on_train_loader_built(trainer: Any, call: Callable[[], None]) -> None:
    fit, last = trainer.fit_loop, [None]

    def check() -> None:
        if fit._combined_loader is not last[0]:
            last[0] = fit._combined_loader
            call()

    wrap(fit, "setup_data", after=check)


def after_train_start(trainer: Any, call: Callable[[], None]) -> None:
    wrap(trainer.fit_loop, "on_run_start", after=call)


def after_batch_is_logged(trainer: Any, call: Callable[[], None]) -> None:
    """Before the batch's validation. `on_train_batch_end` comes before its row is written."""
    wrap(trainer.fit_loop.epoch_loop, "on_advance_end", before=call)


def around_epoch_start(trainer: Any, before: Callable[[], None], after: Callable[[], None]) -> None:
    wrap(trainer.fit_loop, "on_advance_start", before, after)


def repeat_epoch_start_hooks(trainer: Any, epoch: int) -> None:
    """As they fired in an earlier epoch."""
    call = importlib.import_module(f"{namespace_of(type(trainer))}.trainer.call")
    with replaced(trainer.fit_loop.epoch_progress.current, "completed", epoch):
        call._call_callback_hooks(trainer, "on_train_epoch_start")
        call._call_lightning_module_hook(trainer, "on_train_epoch_start")


def continue_fit(
    trainer: Any, mid_epoch: bool, restore: Callable[[Callable[[], None], Callable[[], None]], None]
) -> None:
    """Replaces Lightning's restart logic, which skips or repeats work around a validation or an epoch's end.

    `restore` is given two functions, which fire the train-start hooks and the open epoch's start hooks once more.
    """
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def start_training() -> None:
        fit.reset()
        fit.on_run_start()

    def start_epoch() -> None:
        if mid_epoch:
            for tracker in fit.epoch_progress.total, fit.epoch_progress.current:
                tracker.ready -= 1  # the epoch's start counts them again
                tracker.started -= 1
            fit.on_advance_start()

    def run() -> None:
        forget_restart(trainer)
        restore(start_training, start_epoch)
        with contextlib.suppress(StopIteration):
            if mid_epoch:
                trainer.unpause_resumed_at_limit = epoch.done
                with replaced(epoch, "reset", lambda: None):
                    fit.advance()
                fit.on_advance_end()
            while not fit.done:
                fit.on_advance_start()
                fit.advance()
                fit.on_advance_end()
        fit.on_run_end()

    fit.run = run
    # The check ran in the first launch; again, it would fire the user's validation hooks once too often.
    trainer.num_sanity_val_steps = 0


def forget_restart(trainer: Any) -> None:
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    for loop in fit, epoch, epoch.val_loop, epoch.automatic_optimization, epoch.manual_optimization:
        # Not through the `restarting` setter, which answers true whenever max_steps is set.
        loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False


def skip_loop(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """`fit` then sets everything up and loads the checkpoint, and trains nothing."""
    trainer.num_sanity_val_steps = 0
    return replaced(trainer.fit_loop, "run", lambda: None)


def leave_loop(trainer: Any) -> NoReturn:
    """Ends the stage with its teardown hooks. `should_stop` would validate and close the epoch first, and any other
    exception would tell callbacks and loggers that the run failed."""
    exceptions = importlib.import_module(f"{namespace_of(type(trainer))}.utilities.exceptions")
    raise exceptions._TunerExitException


def disable_signal_handling(trainer: Any) -> None:
    """Lightning's handlers run collectives and save inside the handler, which hangs a job."""
    trainer._signal_connector.register_signal_handlers = lambda: None
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def batches_done(trainer: Any) -> int:
    """In the open epoch."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def set_batches_done(trainer: Any, in_epoch: int, total_factor: float) -> None:
    """Counts the work done so far in batches of another size."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    for name in "ready", "started", "processed", "completed":
        setattr(progress.current, name, in_epoch)
        setattr(progress.total, name, round(getattr(progress.total, name) * total_factor))


def watch_limits(trainer: Any, on_read: Callable[[], None]) -> None:
    """Tells when code outside Lightning and unpause asks how long training is. Nothing else could know that."""
    base = type(trainer)
    ours = tuple(f"{name}." for name in (*NAMES, "unpause.engine", "unpause.bridge", "unpause.data"))

    def watched(name: str) -> property:
        read = getattr(base, name).fget

        def getter(self: Any) -> Any:
            if not sys._getframe(1).f_globals.get("__name__", "").startswith(ours):
                on_read()
            return read(self)

        return property(getter)

    properties = {name: watched(name) for name in ("max_steps", "max_epochs", "estimated_stepping_batches")}
    trainer.__class__ = type(base.__name__, (base,), {**properties, "__module__": base.__module__})
