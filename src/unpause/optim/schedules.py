"""Schedules as factors on each group's own rate. They count the scheduler's calls: steps or epochs.

Each factor is a plain function, which LambdaLR leaves out of its state, so a checkpoint holds only the position.
"""

import math
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def warmup_constant(optimizer: Optimizer, warmup: int) -> LambdaLR:
    """Rises in a line to the full rate, which update number `warmup` is the first to use, and stays there."""
    _check_counts(warmup=warmup)
    return LambdaLR(optimizer, lambda done: (done + 1) / warmup if done + 1 < warmup else 1.0)


def warmup_linear(optimizer: Optimizer, warmup: int, total: int, floor: float = 0.0) -> LambdaLR:
    """Warms up, then falls in a line to `floor` times the rate, which it reaches after `total` updates."""
    return _warmup_then(optimizer, warmup, total, floor, lambda progress: 1 - progress)


def warmup_cosine(optimizer: Optimizer, warmup: int, total: int, floor: float = 0.0) -> LambdaLR:
    """Warms up, then falls along half a cosine to `floor` times the rate, which it reaches after `total` updates."""
    return _warmup_then(optimizer, warmup, total, floor, lambda progress: (1 + math.cos(math.pi * progress)) / 2)


def hold_then_decay(optimizer: Optimizer, hold: int, decay: int) -> LambdaLR:
    """Keeps the full rate `hold` times, then takes `decay` lower ones, evenly spaced between it and zero."""
    _check_counts(hold=hold, decay=decay)
    return LambdaLR(optimizer, lambda done: min(1.0, max(0.0, (hold + decay - done) / (decay + 1))))


def _warmup_then(
    optimizer: Optimizer, warmup: int, total: int, floor: float, shape: Callable[[float], float]
) -> LambdaLR:
    _check_counts(warmup=warmup, total=total)
    if not 0 <= floor <= 1:
        raise ValueError(f"floor is a fraction of the rate, from 0 to 1, not {floor}")

    def factor(done: int) -> float:
        if done < warmup:
            return min(1.0, (done + 1) / warmup)
        if done >= total:
            return floor
        return floor + (1 - floor) * shape((done - warmup) / (total - warmup))

    return LambdaLR(optimizer, factor)


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        # Lightning gives -1 or inf as the length of a run without a limit.
        if not 0 <= count < math.inf:
            raise ValueError(f"{name} must be a finite count, 0 or more, not {count}")
        if 0 < count < 1:
            raise ValueError(f"{name} is a count, not a fraction: write int({count} * total)")
