"""Tensors that FSDP2 or tensor parallelism has split over the ranks."""

import sys
from typing import Any

from torch import Tensor, nn


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """This rank's part, which shares its memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def sharded_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)] if fsdp else []


def reshard(model: nn.Module) -> None:
    """Drops the gathered weights that FSDP2 keeps after a forward pass, and would use again in the next."""
    for module in sharded_modules(model):
        module.reshard()
