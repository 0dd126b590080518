"""Hooks that Lightning 1.x called and 2.x passes over in silence."""

import functools
from collections.abc import Callable
from typing import Any

from unpause.compat.inspecting import is_mentioned, is_running_step, own_method

# A removed hook, and the hooks of today at whose start it runs.
_MOMENTS = {
    "on_batch_end": ("on_train_batch_end",),
    "on_batch_start": ("on_train_batch_start",),
    "on_epoch_end": ("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end"),
    "on_epoch_start": ("on_train_epoch_start", "on_validation_epoch_start", "on_test_epoch_start"),
    "on_pretrain_routine_end": ("on_fit_start",),
    "on_pretrain_routine_start": ("on_fit_start",),
}
_STEP_ENDS = {f"{step}_end": step for step in ("training_step", "validation_step", "test_step")}


def removed_hooks(instance: Any) -> list[str]:
    """Current code may use such a name for a method that it calls itself, which must not run twice."""
    hooks = (*_MOMENTS, *_STEP_ENDS)
    return [hook for hook in hooks if own_method(instance, hook) and not is_mentioned(instance, hook, outside=hooks)]


def revived(cls: type, hook: str, leading: int) -> dict[str, Callable[..., Any]]:
    """Today's hooks, made to call the removed one as well."""
    if hook in _STEP_ENDS:
        return {_STEP_ENDS[hook]: _followed_by(getattr(cls, _STEP_ENDS[hook]), hook)}
    return {moment: _preceded_by(getattr(cls, moment), hook, leading) for moment in _MOMENTS[hook]}


def _preceded_by(function: Callable[..., Any], hook: str, leading: int) -> Callable[..., Any]:
    def both(self: Any, *args: Any, **kwargs: Any) -> Any:
        getattr(self, hook)(*args[:leading])
        return function(self, *args, **kwargs)

    return both


def _followed_by(step: Callable[..., Any], hook: str) -> Callable[..., Any]:
    @functools.wraps(step)
    def both(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = step(self, *args, **kwargs)
        finished = getattr(self, hook)(output) if is_running_step(self.trainer, _STEP_ENDS[hook]) else None
        return output if finished is None else finished

    return both
