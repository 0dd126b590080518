"""Lightning's checkpoint dictionary, without Lightning's way of writing it."""

import contextlib
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from torch.optim import Optimizer

from unpause.bridge.internals.loops import forget_restart
from unpause.bridge.internals.members import modules_with_buffers
from unpause.bridge.internals.patches import patches_of, set_private
from unpause.bridge.internals.state_dicts import with_versions
from unpause.bridge.internals.steps import pin_step
from unpause.bridge.internals.wide_loads import load_if_wide, with_quick_groups
from unpause.bridge.namespace import derives_from
from unpause.bridge.trainer_parts import callbacks_of
from unpause.ownership import is_lightning
from unpause.runs.files import read_patiently


def dump(trainer: Trainer) -> dict[str, Any]:
    """What `save_checkpoint` would write. It holds the live tensors."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def on_load(trainer: Trainer, loaded: Callable[[dict[str, Any]], None], optimizers_fit: Callable[[], bool]) -> None:
    """`loaded` may edit each checkpoint before anything is restored from it. Only a run's own files come this way.

    `optimizers_fit` prepares the optimizers for their state, and answers whether to load it now.
    """

    def load_own(load: Callable[..., Any], path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        # Lightning drops its weights_only argument for the strategies that restore late.
        checkpoint = read_patiently(path, lambda: load(path, weights_only=False))
        loaded(checkpoint)
        return checkpoint

    def restore_optimizers(restore: Callable[[], None]) -> None:
        if not optimizers_fit():
            return
        stock = [
            one
            for one in trainer.optimizers
            if getattr(type(one), "load_state_dict", None) is Optimizer.load_state_dict
        ]
        held: list[Any] = [(one, one.state, one.param_groups) for one in stock]
        with contextlib.ExitStack() as hooks:
            for one in stock:
                hooks.enter_context(one.register_load_state_dict_pre_hook(with_quick_groups))
            restore()
        # torch's load puts in new containers, while a scheduler or an inner optimizer may share the old ones.
        for optimizer, state, groups in held:
            for old, new in (state, optimizer.state), *zip(groups, optimizer.param_groups, strict=True):
                if old is not new:
                    old.clear()
                    old.update(new)
            optimizer.state, optimizer.param_groups = state, groups

    patches_of(trainer).around(trainer.strategy, "load_checkpoint", load_own)
    patches_of(trainer).around(trainer._checkpoint_connector, "restore_optimizers_and_schedulers", restore_optimizers)


def loads_plainly(strategy: Any) -> bool:
    """Whether it only reads the file, and hands the weights to the model."""
    methods = type(strategy).load_checkpoint, type(strategy).load_model_state_dict
    return all(one.__qualname__.startswith("Strategy.") and is_lightning(one.__module__) for one in methods)


def read_with(
    trainer: Trainer,
    in_memory: Callable[[Path], dict[str, Any] | None],
    complete: Callable[[dict[str, Any], Path], dict[str, Any]],
) -> None:
    """Call it before `on_load`, whose listener then sees each checkpoint as `complete` returns it."""

    def load_whole(load: Callable[..., Any], path: Any, **options: Any) -> dict[str, Any]:
        return complete(in_memory(Path(path)) or load(path, **options), Path(path))

    patches_of(trainer).around(trainer.strategy, "load_checkpoint", load_whole)


def load_again(trainer: Trainer, path: Path) -> dict[str, Any]:
    """Everything but the loops' counters. From the file, because hooks may have edited what was loaded before."""
    connector = trainer._checkpoint_connector
    connector.resume_start(str(path), weights_only=False)
    connector.restore_model()
    connector.restore_datamodule()
    connector.restore_callbacks()
    connector.restore_precision_plugin_state()
    with contextlib.ExitStack() as hooks:
        for optimizer in trainer.optimizers:
            # Or the device would have to hold the old state and the new at once.
            if type(optimizer).__module__.startswith("torch.optim."):
                hooks.enter_context(optimizer.register_load_state_dict_pre_hook(lambda one, _: one.state.clear()))
        connector.restore_optimizers_and_schedulers()
    checkpoint = connector._loaded_checkpoint
    connector.resume_end()
    return checkpoint


def fit_counters(trainer: Trainer) -> dict[str, Any]:
    counters = trainer.fit_loop.state_dict()
    counters["state_dict"] = {}  # the loaders' own states
    return counters


def batches_in_epoch(counters: dict[str, Any]) -> int:
    return int(counters["epoch_loop.batch_progress"]["current"]["ready"])


def set_fit_counters(trainer: Trainer, counters: dict[str, Any], step: int) -> None:
    """So that a stage after `fit` sees the same epoch and step, whether or not `fit` ran in this process."""
    trainer.fit_loop.load_state_dict(counters)
    forget_restart(trainer)
    pin_step(trainer, step)


def keep_file_names(callback: Any) -> None:
    """A step that runs again after a kill must overwrite its ModelCheckpoint file, not add a -v1 beside it."""
    set_private(callback, "_enable_version_counter", False)


def before_lightning_saves(trainer: Trainer, listener: Callable[[str], None]) -> None:
    """Tells the path of each file that `trainer.save_checkpoint` is about to write."""

    def save_checkpoint(save: Callable[..., None], filepath: Any, *arguments: Any, **keywords: Any) -> None:
        listener(str(filepath))
        save(filepath, *arguments, **keywords)

    patches_of(trainer).around(trainer, "save_checkpoint", save_checkpoint)


def forget_weight_averages(trainer: Trainer) -> None:
    """WeightAveraging loads raw weights while it has its average, and averaged ones in a process that never trained."""
    for callback in callbacks_of(trainer):
        if derives_from(callback, "WeightAveraging"):
            set_private(callback, "_average_model", None)


def ties_first_weights(callback: Any) -> bool:
    """ModelPruning resets weights by sharing their memory with its copy of them, which no checkpoint shows."""
    return derives_from(callback, "ModelPruning") and bool(callback._use_lottery_ticket_hypothesis)


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Those that a SequentialLR or ChainedScheduler holds."""
    return list(getattr(scheduler, "_schedulers", ()))


def allow_other_keys(trainer: Trainer, allowed: Callable[[], bool], too_early: Callable[[], Container[str]]) -> None:
    """A start hook may add a submodule, which is not there yet when Lightning loads the weights.

    The keys that are `too_early` may not even have their shapes yet, and are left for a later load.
    """

    def load_model(load: Callable[..., None], checkpoint: dict[str, Any], strict: bool = True) -> None:
        if late := too_early():
            weights = {key: one for key, one in checkpoint["state_dict"].items() if key not in late}
            checkpoint = {**checkpoint, "state_dict": with_versions(weights, checkpoint["state_dict"])}
        if not (loads_plainly(trainer.strategy) and load_if_wide(trainer.lightning_module, checkpoint["state_dict"])):
            load(checkpoint, strict and not allowed())

    patches_of(trainer).around(trainer.strategy, "load_model_state_dict", load_model)


def remove_only_within(trainer: Trainer, folder: Path) -> None:
    """Keeps a ModelCheckpoint from deleting files elsewhere."""

    def remove_inside(remove: Callable[[str], None], path: str) -> None:
        if Path(path).is_relative_to(folder):
            remove(path)

    patches_of(trainer).around(trainer.strategy, "remove_checkpoint", remove_inside)


def all_buffers(module: Any) -> dict[str, tuple[Any, str, bool]]:
    """By full name: the owner, its own name for it and whether it is persistent. `named_buffers` omits those unset."""
    return {
        f"{prefix}.{name}" if prefix else name: (owner, name, name not in owner._non_persistent_buffers_set)
        for prefix, owner in modules_with_buffers(module)
        for name in owner._buffers.keys()  # noqa: SIM118 (a scripted module's table does not iterate)
    }
