"""Parameter groups and learning-rate schedules, for `configure_optimizers`."""

from unpause.optim.groups import parameter_groups
from unpause.optim.schedules import hold_then_decay, warmup_constant, warmup_cosine, warmup_linear

__all__ = ["hold_then_decay", "parameter_groups", "warmup_constant", "warmup_cosine", "warmup_linear"]
