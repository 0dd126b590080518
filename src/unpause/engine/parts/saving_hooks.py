"""Keeps the user's saving hooks from changing the run: when it saves must not decide its result."""

import copy
from typing import Any

import torch
from pytorch_lightning import Trainer

from unpause.bridge.internals import saving
from unpause.bridge.internals.fields import module_tables, state_dict_code
from unpause.bridge.internals.writes import WriteLog
from unpause.bridge.markers import has_declared_state
from unpause.bridge.trainer_parts import callbacks_of
from unpause.ownership import is_lightning
from unpause.state.kinds import has_values, is_users_hook
from unpause.state.references import modules_of


def has_saving_hooks(trainer: Trainer) -> bool:
    """Whether a checkpoint's ordinary keys may hold anything but the live state. A library loads what it stores."""
    modules = [module for _, module in modules_of(trainer.lightning_module)]
    return _has_hook(trainer, "on_save_checkpoint") or any(map(is_users_hook, state_dict_code(modules)))


def has_loading_hooks(trainer: Trainer) -> bool:
    kind = type(trainer.lightning_module)
    return _has_hook(trainer, "on_load_checkpoint") or kind.load_state_dict is not torch.nn.Module.load_state_dict


def _has_hook(trainer: Trainer, name: str) -> bool:
    owners = trainer.lightning_module, *(one for one in callbacks_of(trainer) if not has_declared_state(one))
    empty = f"Callback.{name}", f"CheckpointHooks.{name}"
    hooks = (getattr(owner, name) for owner in owners)
    return not all(getattr(hook, "__qualname__", "") in empty and is_lightning(hook.__module__) for hook in hooks)


def dump_and_undo(trainer: Trainer) -> tuple[dict[str, Any], bool]:
    """Lightning's checkpoint as the hooks make it, and whether they changed tensors or optimizers to make it.

    A hook may swap averages into the weights, or put an optimizer in eval mode, and the way back may round.
    """
    tables = [table for module in trainer.lightning_module.modules() for table in module_tables(module)[1:]]
    tensors = [(one, one.data) for table in tables for one in table.values() if has_values(one)]
    tables += [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    copies = [(table, dict(table)) for table in tables]
    with WriteLog() as writes:
        checkpoint = saving.dump(trainer)
    swapped = [(one, data) for one, data in tensors if not one.is_set_to(data)]
    edited = [
        (table, before) for table, before in copies if list(map(id, table.values())) != list(map(id, before.values()))
    ]
    if not (writes or swapped or edited):
        return checkpoint, False
    live = {id(one) for one, _ in swapped} | {id(table) for table, _ in edited}
    checkpoint = _set_apart(checkpoint, writes, live, {})
    writes.undo()
    for one, data in swapped:
        one.data = data
    for table, before in edited:
        table.clear()
        table.update(before)
    return checkpoint, True


def _set_apart(value: Any, writes: WriteLog, live: set[int], copies: dict[int, Any]) -> Any:
    """With copies of whatever is about to be put back."""
    if isinstance(value, torch.Tensor):
        if writes.has_written(value):
            return copies.setdefault(id(value), value.detach().clone())
        return value.detach() if id(value) in live else value
    if isinstance(value, dict):
        parts = {key: _set_apart(part, writes, live, copies) for key, part in value.items()}
        if id(value) not in live and all(parts[key] is part for key, part in value.items()):
            return value
        apart = copy.copy(value)
        apart.update(parts)
        return apart
    if type(value) in (list, tuple):
        return type(value)(_set_apart(part, writes, live, copies) for part in value)
    return value
