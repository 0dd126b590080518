from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn

from unpause.optim import hold_then_decay


def adam_held_then_decayed(network: nn.Module, learning_rate: float, trainer: pl.Trainer) -> Any:
    """What both stages return from `configure_optimizers`: half of the run at the full rate, then down to zero."""
    optimizer = torch.optim.Adam(network.parameters(), learning_rate, foreach=True)
    steps = int(trainer.estimated_stepping_batches)
    schedule = hold_then_decay(optimizer, hold=steps // 2, decay=steps - steps // 2)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
