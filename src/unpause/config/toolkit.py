"""The sections that switch on a callback."""

from unpause.config.section import Section


class Ema(Section):
    decay: float = 0.999
    warmup: bool = True


class Guard(Section):
    patience: int = 5
    timeout: str | float | None = "1h"
    """End the job after this long without progress; null switches the watchdog off."""


class Media(Section):
    every: int = 1000
