"""Hooks whose arguments have changed since Lightning 1.x."""

import inspect
from collections.abc import Callable
from typing import Any

from unpause.compat.inspecting import argument_names, own_method

_BATCH = ("batch", "batch_idx")

# The arguments that Lightning always passes today. A callback gets `trainer` and `pl_module` before them.
_TODAY: dict[str, tuple[str, ...]] = {
    "backward": ("loss",),
    "configure_gradient_clipping": ("optimizer", "gradient_clip_val", "gradient_clip_algorithm"),
    "lr_scheduler_step": ("scheduler", "metric"),
    "on_after_batch_transfer": ("batch", "dataloader_idx"),
    "on_before_batch_transfer": ("batch", "dataloader_idx"),
    "on_before_optimizer_step": ("optimizer",),
    "on_predict_batch_end": ("outputs", *_BATCH),
    "on_predict_batch_start": _BATCH,
    "on_test_batch_end": ("outputs", *_BATCH),
    "on_test_batch_start": _BATCH,
    "on_test_epoch_end": (),
    "on_train_batch_end": ("outputs", *_BATCH),
    "on_train_batch_start": _BATCH,
    "on_train_epoch_end": (),
    "on_validation_batch_end": ("outputs", *_BATCH),
    "on_validation_batch_start": _BATCH,
    "on_validation_epoch_end": (),
    "optimizer_step": ("epoch", "batch_idx", "optimizer", "optimizer_closure"),
    "optimizer_zero_grad": ("epoch", "batch_idx", "optimizer"),
    "transfer_batch_to_device": ("batch", "device", "dataloader_idx"),
}

_INDEX_NAMES = ("optimizer_idx", "opt_idx", "optimizer_i")
_FLAGS = ("on_tpu", "using_native_amp", "using_lbfgs")


def has_old_signature(instance: Any, hook: str, leading: int) -> bool:
    function = own_method(instance, hook)
    if function is None:
        return False
    names = argument_names(function)[leading:]
    if hook == "on_train_batch_end" and names[:1] == ["batch"]:
        return True
    return any(name in _INDEX_NAMES for name in names) or fails_today(instance, hook, leading)


def fails_today(instance: Any, hook: str, leading: int) -> bool:
    """A hook that merely keeps an old argument, with a default, may belong to code that runs on today's Lightning."""
    try:
        inspect.signature(getattr(type(instance), hook)).bind(None, *[None] * leading, *_TODAY[hook])
    except TypeError:
        return True
    return False


def old_hooks(instance: Any, leading: int) -> list[str]:
    return [hook for hook in _TODAY if has_old_signature(instance, hook, leading)]


def surely_old(hooks: list[str]) -> bool:
    """With several evaluation loaders, current code may require `dataloader_idx` in their batch hooks too."""
    return any(
        "_batch_" not in hook or not hook.startswith(("on_validation", "on_test", "on_predict")) for hook in hooks
    )


def translated(
    function: Callable[..., Any], hook: str, leading: int, recall: Callable[[str, dict[str, Any]], Any]
) -> Callable[..., Any]:
    """Today's hook, which calls the old one. `recall(name, given)` supplies an argument that is no longer passed."""
    today = _TODAY[hook]
    wanted = _meanings(argument_names(function)[leading:], today)

    def call_old(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip((*today, "dataloader_idx"), args[leading:], strict=False)), **kwargs}
        if "outputs" in given:
            given["outputs"] = getattr(given["outputs"], "as_before", given["outputs"])
        values = [given[name] if name in given else recall(name, given) for name in wanted]
        return function(self, *args[:leading], *values)

    return call_old


def _meanings(names: list[str], today: tuple[str, ...]) -> list[str]:
    """Hooks are called by position, so users name the arguments as they like. Unknown names take the free places."""
    known = (*today, *_FLAGS, "dataloader_idx", "outputs", "optimizer", "unused")
    free = iter([name for name in today if name not in names])
    return [
        "optimizer_idx" if name in _INDEX_NAMES else name if name in known else next(free, "dataloader_idx")
        for name in names
    ]
