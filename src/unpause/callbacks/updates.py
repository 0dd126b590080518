"""Stands between the backward pass and each optimizer's update, and can call the update off.

No callback hook can do that. Clearing the gradients instead would break users' hooks that read them, the gradient
scaler, and optimizers that count their own steps.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

_ABSENT = object()


class _CalledOff(Exception):
    """Unwinds an optimizer's `step` from inside its closure."""


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class UpdateGate:
    """Calls `on_loss(loss)` before each backward pass, and updates only if `allows(optimizer)`."""

    def __init__(self, trainer: Any, on_loss: Callable[[Tensor], None], allows: Callable[[Optimizer], bool]) -> None:
        is_manual = not trainer.lightning_module.automatic_optimization
        if is_manual:  # they then run inside `training_step`, which torch.compile may be tracing
            on_loss, allows = torch.compiler.disable(on_loss), torch.compiler.disable(allows)
        self._on_loss, self._allows = on_loss, allows
        self._plugin = plugin = trainer.precision_plugin
        self._pre_backward, self._optimizer_step = plugin.pre_backward, plugin.optimizer_step
        self._replaced = {name: vars(plugin).get(name, _ABSENT) for name in ("pre_backward", "optimizer_step")}
        self._is_stepping = False
        self._hooks = []
        plugin.pre_backward = self._see_loss
        if trainer.strategy.handles_gradient_accumulation:
            return  # DeepSpeed keeps the gradients and the update to itself
        plugin.optimizer_step = self._step
        if is_manual:
            stock = (optimizer for optimizer in trainer.optimizers if hasattr(optimizer, "register_step_pre_hook"))
            self._hooks = [optimizer.register_step_pre_hook(self._before_bare_step) for optimizer in stock]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for name, method in self._replaced.items():
            if method is _ABSENT:
                vars(self._plugin).pop(name, None)
            else:
                setattr(self._plugin, name, method)

    def _see_loss(self, tensor: Tensor, module: Any) -> Tensor:
        self._on_loss(tensor)  # before a gradient scaler multiplies it
        return self._pre_backward(tensor, module)

    def _step(self, optimizer: Optimizer, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        results = []
        # It moves the weights between calls of its closure.
        origin = [one.detach().clone() for one in parameters_of(optimizer)] if isinstance(optimizer, LBFGS) else []

        def checked_closure() -> Any:
            results.append(closure())
            if not self._allows(optimizer):
                if len(results) == 1 or origin:
                    raise _CalledOff
                # An optimizer that has perturbed the weights must run to its end, to put them back.
                optimizer.zero_grad(set_to_none=False)
            return results[-1]

        self._is_stepping = True
        try:
            return self._optimizer_step(optimizer, model=model, closure=checked_closure, **kwargs)
        except _CalledOff:
            if len(results) > 1:
                _rewind(optimizer, origin)
            return results[-1]
        finally:
            self._is_stepping = False

    def _before_bare_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """For a model that steps the optimizer itself, past Lightning's wrapper."""
        has_closure = len(args) > 1 or kwargs.get("closure") is not None
        if not (self._is_stepping or has_closure or self._allows(optimizer)):
            optimizer.zero_grad(set_to_none=True)


@torch.no_grad()
def _rewind(optimizer: Optimizer, origin: list[Tensor]) -> None:
    for parameter, value in zip(parameters_of(optimizer), origin, strict=True):
        parameter.copy_(value)
    optimizer.state.clear()  # its history describes points that were given up
