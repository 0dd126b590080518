"""Makes a changed setting win over the state that a checkpoint restores, or refuses it.

Each checkpoint records what its launch built, before anything was trained or loaded. Whatever this launch builds
differently is the effect of the change.
"""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from unpause.engine.parts import checksum, is_whole
from unpause.runs.plan import without_effect
from unpause.terminal import name_some

_SAMPLE = 1024
_RATES = ("lr", "initial_lr")


def describe_weights(model: torch.nn.Module) -> dict[str, Any]:
    """A sample of each tensor tells whether it was initialised in another way."""
    described = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor):
            sample = _sample(tensor) if is_whole(tensor) else None
            described[name] = (tuple(tensor.shape), tensor.requires_grad, sample)
    return described


def describe_callbacks(callbacks: Sequence[Any]) -> dict[str, Any]:
    return {callback.state_key: _settings(callback.state_dict()) for callback in callbacks}


def describe_optimizers(trainer: Any) -> list[dict[str, Any]]:
    return [
        {
            "kinds": [type(part).__name__ for part in (optimizer, *_schedulers(trainer, optimizer))],
            "groups": [_settings(group) for group in optimizer.param_groups],
            "schedulers": [_settings(scheduler.state_dict()) for scheduler in _schedulers(trainer, optimizer)],
        }
        for optimizer in trainer.optimizers
    ]


def scheduler_steps(trainer: Any) -> list[list[int | None]]:
    return [
        [getattr(scheduler, "last_epoch", None) for scheduler in _schedulers(trainer, optimizer)]
        for optimizer in trainer.optimizers
    ]


class Changes:
    def __init__(self, before: dict[str, Any], now: dict[str, Any], folder: str) -> None:
        self._before, self._now, self._folder = before, now, folder
        self._replayed: dict[int, tuple[list[dict[str, Any]], list[dict[str, Any]]]] = {}

    def check_parameter_shapes(self) -> None:
        """Buffers may differ: a live model that has trained before may have grown one."""
        before, now = self._before["weights"], self._now["weights"]
        self._check_shapes(
            [name for name in before if before[name][1]] + [name for name in now if name in before and now[name][1]]
        )

    def _check_shapes(self, names: Sequence[str]) -> None:
        before, now = self._before["weights"], self._now["weights"]
        reshaped = [name for name in dict.fromkeys(names) if before.get(name, [0])[0] != now.get(name, [0])[0]]
        if reshaped:
            raise without_effect(f"The model's tensors no longer fit ({name_some(reshaped)})", self._folder)

    def check_weights(self, config_changed: bool) -> None:
        before, now = self._before["weights"], self._now["weights"]
        self._check_shapes([*before, *now])
        refrozen = [name for name in now if before[name][1] != now[name][1]]
        if refrozen and config_changed:
            raise without_effect(f"The optimizer's parameters are fixed ({name_some(refrozen)})", self._folder)

    def edit_checkpoint(self, checkpoint: dict[str, Any], model: torch.nn.Module, config_changed: bool) -> None:
        """A buffer that training never touched, such as a noise schedule, takes its new value."""
        stored, built = checkpoint.get("state_dict", {}), dict(model.named_buffers())
        overridden = []
        for name, (_, _, sample) in self._now["weights"].items():
            old = self._before["weights"][name][2]
            if sample != old and name in stored and config_changed:
                if name in built and _sample(stored[name]) == old:
                    stored[name] = built[name].clone()
                else:
                    overridden.append(name)
        if overridden:
            raise without_effect(f"The checkpoint replaces the new values of {name_some(overridden)}", self._folder)
        for key, state in checkpoint.get("callbacks", {}).items():
            state.update(_changed(self._before["callbacks"].get(key, {}), self._now["callbacks"].get(key, {})))

    def replay_schedules(self, trainer: Any, steps: Sequence[Sequence[int | None]]) -> bool:
        """Steps the new schedulers up to where the old ones stood. Call it before any state is loaded into them.

        Returns whether any optimizer has other settings.
        """
        before, now = self._before["optimizers"], self._now["optimizers"]
        if [one["kinds"] for one in before] != [one["kinds"] for one in now]:
            raise without_effect("The saved state belongs to other optimizers or schedulers", self._folder)
        for index, optimizer in enumerate(trainer.optimizers):
            if len(before[index]["groups"]) != len(now[index]["groups"]):
                raise without_effect("The saved state belongs to other parameter groups", self._folder)
            schedulers = _schedulers(trainer, optimizer)
            if before[index] != now[index] and schedulers and all(map(_is_replayable, schedulers)):
                for scheduler, count in zip(schedulers, steps[index], strict=True):
                    self._advance(scheduler, count or 0)
                groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
                self._replayed[index] = copy.deepcopy((groups, [scheduler.state_dict() for scheduler in schedulers]))
        return before != now

    def apply_to_optimizers(self, trainer: Any) -> None:
        """After the checkpoint has been loaded for the last time."""
        pairs = zip(trainer.optimizers, self._before["optimizers"], self._now["optimizers"], strict=True)
        for index, (optimizer, before, now) in enumerate(pairs):
            if before == now:
                continue
            for number, group in enumerate(optimizer.param_groups):
                like = number if number < len(now["groups"]) else 0  # a group that a hook added follows the first
                _retune(group, before["groups"][like], now["groups"][like])
            schedulers = _schedulers(trainer, optimizer)
            if index in self._replayed:
                groups, states = self._replayed[index]
                for group, settings in zip(optimizer.param_groups, groups, strict=False):
                    group.update(settings)
            else:
                changes = map(_changed, before["schedulers"], now["schedulers"])
                states = [scheduler.state_dict() | new for scheduler, new in zip(schedulers, changes, strict=True)]
            for scheduler, state in zip(schedulers, states, strict=True):
                scheduler.load_state_dict(state)

    def _advance(self, scheduler: LRScheduler, count: int) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            try:
                for _ in range(count - scheduler.last_epoch):
                    scheduler.step()
            except ValueError:
                raise without_effect("The run is past the end of the new schedule", self._folder) from None


def _retune(group: dict[str, Any], before: dict[str, Any], now: dict[str, Any]) -> None:
    """A rate keeps the factor by which it has decayed so far."""
    group.update({key: value for key, value in _changed(before, now).items() if key not in _RATES})
    base = "initial_lr" if "initial_lr" in before and "initial_lr" in now else "lr"
    if before.get(base) != now.get(base):
        for key in set(_RATES) & group.keys():
            group[key] = now[base] * (group[key] / before[base]) if before[base] else now[base]


def _schedulers(trainer: Any, optimizer: Any) -> list[Any]:
    return [entry.scheduler for entry in trainer.lr_scheduler_configs if entry.scheduler.optimizer is optimizer]


def _is_replayable(scheduler: Any) -> bool:
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


def _changed(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in now.items() if key in before and before[key] != value}


def _settings(state: dict[str, Any]) -> dict[str, Any]:
    """The entries made of numbers and text. A rate may be a tensor."""
    state = {key: float(value) if key in _RATES and value is not None else value for key, value in state.items()}
    return {key: copy.deepcopy(value) for key, value in state.items() if key != "params" and _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str, type(None))


def _sample(tensor: torch.Tensor) -> Any:
    if tensor.layout is not torch.strided:
        return None
    flat = tensor.detach().reshape(-1)
    return checksum(flat[:: max(len(flat) // _SAMPLE, 1)])
