"""What a sequence model is trained on and judged by."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from unpause.sequence.extras import call

Measure = Callable[..., Tensor | float]
"""(outputs, targets, any extras by name) to a batch's mean, or to one value for each item, such as a token."""


class Task(nn.Module):
    """A loss and some metrics. Subclass it and override `measure` where they share work.

    A value that is not a scalar is pooled over its items, so that a long batch counts for more than a short one.
    Each of `torchmetrics` is updated with (outputs, targets), in a separate copy for each loader.
    """

    def __init__(
        self,
        loss: Measure,
        val_loss: Measure | None = None,
        metrics: Mapping[str, Measure] | None = None,
        torchmetrics: Mapping[str, Metric] | None = None,
    ) -> None:
        super().__init__()
        self.loss = loss
        self.val_loss = val_loss
        self.functions = dict(metrics or {})
        self.torchmetrics: Any = nn.ModuleDict(torchmetrics)

    def measure(self, outputs: Any, targets: Any, extras: Mapping[str, Any], split: str) -> dict[str, Tensor]:
        """The values to log for a batch of the split train, val or test. The mean of `loss` is what is minimised."""
        loss = self.loss if split == "train" or self.val_loss is None else self.val_loss
        functions = {**self.functions, "loss": loss}
        values = {name: call(function, outputs, targets, extras=extras) for name, function in functions.items()}
        return {name: torch.as_tensor(value) for name, value in values.items()}
