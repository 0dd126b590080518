"""A `pickle_module` for torch.save in a thread beside training.

Pickling holds the interpreter's lock, and training would stand still for all of it. So it goes in short turns, which
follow each other closely only while training waits, as for a device or a batch.
"""

import contextlib
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from torch.serialization import DEFAULT_PROTOCOL

_TURN_SECONDS = 2e-4
_SHORT_PAUSE, _LONG_PAUSE = 2e-5, 1e-3

Reductions = dict[int, Any]
"""By their ids, tensors that keep their form and storage: what each gave to pickle, or None before the first time."""

_thread = threading.local()


@contextlib.contextmanager
def reusing(reductions: Reductions) -> Iterator[None]:
    """Pickles these tensors as it did before. Fewer new objects mean fewer full garbage collections."""
    _thread.reductions = reductions
    try:
        yield
    finally:
        del _thread.reductions


class Pickler(pickle.Pickler):
    _resumed_at = 0.0

    def reducer_override(self, value: Any) -> Any:
        self._let_training_in()
        reductions = getattr(_thread, "reductions", {})
        if id(value) not in reductions:
            return NotImplemented
        if reductions[id(value)] is None:
            reductions[id(value)] = value.__reduce_ex__(DEFAULT_PROTOCOL)
        return reductions[id(value)]

    def _let_training_in(self) -> None:
        if time.perf_counter() - self._resumed_at > _TURN_SECONDS:
            before = _training_seconds()
            time.sleep(_SHORT_PAUSE)
            if _training_seconds() != before:  # it is at work, and will want the lock again at once
                time.sleep(_LONG_PAUSE)
            self._resumed_at = time.perf_counter()


def _training_seconds() -> float:
    """The processor time of the thread that trains. Where that cannot be read, a clock that always moves."""
    if sys.platform != "linux":
        return time.perf_counter()
    return time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))
