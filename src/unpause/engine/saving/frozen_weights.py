"""Which of the model's weights no optimizer changes."""

from typing import Any

import torch
from pytorch_lightning import Trainer

from unpause import terminal
from unpause.bridge.internals import strategies
from unpause.bridge.internals.members import named_parameters
from unpause.config.schema import CheckpointSettings
from unpause.errors import Refused

_WORTH_BYTES = 10**6
_STATE_PER_WEIGHT = 3
"""A trained weight is stored with Adam's two moments."""


def check_strategy(trainer: Trainer, settings: CheckpointSettings) -> None:
    if settings.frozen == "once" and strategies.splits_model(trainer.strategy):
        raise Refused(
            f"checkpoint.frozen=once needs the whole model on rank 0, and {type(trainer.strategy).__name__} splits it."
            " Set checkpoint.frozen=always."
        )


def keys_in(state_dict: dict[str, Any], trainer: Trainer) -> list[str]:
    """By their memory, since wrappers and saving hooks rename them."""
    addresses = {one.data_ptr() for one in _frozen(trainer)}
    return [key for key, one in state_dict.items() if _is_plain(one) and one.data_ptr() in addresses]


def suggestion(trainer: Trainer, settings: CheckpointSettings) -> list[str]:
    """A line for the header. A model that does not load strictly most likely leaves them out by itself."""
    model = trainer.lightning_module
    if trainer.state.fn != "fit" or strategies.splits_model(trainer.strategy) or not model.strict_loading:
        return []
    frozen = sum(one.nbytes for one in _frozen(trainer))
    trained = sum(one.nbytes for one in model.parameters() if _is_plain(one)) - frozen
    size = terminal.format_bytes(frozen)
    if settings.frozen == "once":
        return [f"{size} of frozen weights are stored once, and not in each checkpoint"]
    if frozen < max(_STATE_PER_WEIGHT * trained, _WORTH_BYTES):
        return []
    return [f"each checkpoint repeats {size} of frozen weights; checkpoint.frozen=once stores them once"]


def _frozen(trainer: Trainer) -> list[torch.Tensor]:
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    trained = {id(one) for group in groups for one in group["params"] if one.requires_grad}
    return [one for _, one in named_parameters(trainer.lightning_module) if id(one) not in trained and _is_plain(one)]


def _is_plain(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter) and (
        not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value) or type(value.data) is not torch.Tensor
    ):
        return False
    return value.layout is torch.strided and value.numel() > 0 and not (value.is_quantized or value.is_meta)
