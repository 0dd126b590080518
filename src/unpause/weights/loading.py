"""Putting weights that already have the model's names into it."""

from pathlib import Path
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from unpause import terminal
from unpause.errors import Refused
from unpause.weights.names import unwrapped
from unpause.weights.reading import Weights


def load_whole(model: torch.nn.Module, weights: Weights) -> Any:
    """A lenient `load_state_dict` that also takes whole tensors for a model that is already sharded."""
    state = model.state_dict()
    return model.load_state_dict({key: _like(value, state.get(key)) for key, value in weights.items()}, strict=False)


def load_all(model: torch.nn.Module, weights: Weights, path: Path) -> None:
    """Refuses weights that leave any part of the model untrained, or that belong to a part that it lacks."""
    state = model.state_dict(keep_vars=True)
    keys = {unwrapped(key): key for key in state}
    weights = {keys.get(unwrapped(key), key): value for key, value in weights.items()}
    advice = "Check the overrides and the model's code. To adapt weights to another model, train with init.from."
    for key, value in weights.items():
        target = state.get(key)
        is_sized = isinstance(target, torch.Tensor) and not is_lazy(target) and not key.endswith("_extra_state")
        if is_sized and value.shape != state[key].shape:
            raise Refused(f"{key} is {list(value.shape)} in {path} and {list(state[key].shape)} in the model. {advice}")
    missing, unexpected = load_whole(model, weights)
    # A tied weight is often stored under only one of its names.
    reached = {id(state[key]) for key in weights if key in state}
    missing = [key for key in missing if id(state.get(key)) not in reached]
    problems = [f"lacks {terminal.name_some(missing)}"] if missing else []
    problems += [f"has {terminal.name_some(unexpected)}, which the model lacks"] if unexpected else []
    if problems and (getattr(model, "strict_loading", True) or not reached):
        raise Refused(f"{path} does not fit the model: it {', and '.join(problems)}. {advice}")
    if problems:
        terminal.warn(f"{path} {', and '.join(problems)}. The model allows that with strict_loading = False.")


def _like(value: Any, target: Any) -> Any:
    if not hasattr(target, "device_mesh") or hasattr(value, "device_mesh"):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.to(target.dtype).contiguous(), target.device_mesh, target.placements)
