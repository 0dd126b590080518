"""Parameter groups, optimizers and schedulers that hooks add in training, which Lightning cannot load into new ones."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from pytorch_lightning import Trainer

from unpause.bridge.internals.members import kept_with_listing, named_parameters

Groups = list[list[str | None]]
"""The parameters' names in each group; None for one that is not the model's."""


class OptimizerChanges:
    """Notes what the start of each epoch does to the optimizers."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._at_start: list[Any] = []
        self.groups_at_epoch_start: list[int] = []
        self.replacing_epochs: set[int] = set()
        """The epochs whose start hooks put in another optimizer or scheduler."""

    def before_epoch_start(self) -> None:
        self._at_start = _parts(self._trainer)
        self.groups_at_epoch_start = group_counts(self._trainer)

    def after_epoch_start(self) -> None:
        if list(map(id, _parts(self._trainer))) != list(map(id, self._at_start)):
            self.replacing_epochs.add(self._trainer.current_epoch)


def _parts(trainer: Trainer) -> list[Any]:
    return [*trainer.optimizers, *(entry.scheduler for entry in trainer.lr_scheduler_configs)]


def kinds(trainer: Trainer) -> list[str]:
    return [type(part).__name__ for part in _parts(trainer)]


def group_names(trainer: Trainer) -> list[Groups]:
    names = _names_by_id(trainer.lightning_module)
    return [
        [list(map(names.get, map(id, group["params"]))) for group in optimizer.param_groups]
        for optimizer in trainer.optimizers
    ]


@kept_with_listing
def _names_by_id(model: torch.nn.Module) -> dict[int, str]:
    return {id(parameter): name for name, parameter in named_parameters(model)}


def group_counts(trainer: Trainer) -> list[int]:
    return [len(optimizer.param_groups) for optimizer in trainer.optimizers]


def regroup(trainer: Trainer, saved: Sequence[Groups]) -> None:
    """Gives each optimizer the groups that it had. Their settings come with its state, which is loaded next."""
    parameters = dict(named_parameters(trainer.lightning_module))
    for optimizer, now, groups in zip(trainer.optimizers, group_names(trainer), saved, strict=False):
        if now != groups and all(name in parameters for group in groups for name in group):
            rebuilt = [{**optimizer.defaults, "params": [parameters[str(name)] for name in group]} for group in groups]
            optimizer.param_groups[:] = rebuilt


@contextlib.contextmanager
def only_first_groups(trainer: Trainer, counts: Sequence[int]) -> Iterator[None]:
    """Shows a hook that fires again the groups that it saw the first time, so that it can add its own once more."""
    whole = [(optimizer, list(optimizer.param_groups)) for optimizer in trainer.optimizers]
    for (optimizer, _), count in zip(whole, counts, strict=False):
        del optimizer.param_groups[count:]
    yield
    for optimizer, groups in whole:
        optimizer.param_groups[:] = groups


def restore_precision(trainer: Trainer, states: Sequence[dict[str, Any]]) -> None:
    """torch casts loaded state to its parameter's type, which rounds the float32 state of a bfloat16 weight."""
    for optimizer, stored in zip(trainer.optimizers, states, strict=False):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for index, values in stored.get("state", {}).items():
            live = optimizer.state.get(parameters[index], {}) if isinstance(index, int) else {}
            for name, now in live.items():
                value = values.get(name)
                if type(now) is type(value) is torch.Tensor and now.dtype != value.dtype:
                    live[name] = value.to(now.device, copy=True)
