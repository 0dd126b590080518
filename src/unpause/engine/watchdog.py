"""Notices when a process has stopped making progress."""

import contextlib
from collections.abc import Iterator


class Watchdog:
    """It rests until the first stage runs: nothing tells a slow download in setup() from a hang."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self.armed = False
        self._resting = 0
        self._idle = 0.0

    def beat(self) -> None:
        self._idle = 0.0

    @contextlib.contextmanager
    def resting(self, condition: bool = True) -> Iterator[None]:
        self._resting += condition
        try:
            yield
        finally:
            self.beat()
            self._resting -= condition

    def has_expired(self, passed: float) -> bool:
        """Counts the time that the caller says has passed, so a job that was suspended is not taken for hung."""
        if self.timeout is None or not self.armed or self._resting:
            return False
        self._idle += passed
        return self._idle > self.timeout
