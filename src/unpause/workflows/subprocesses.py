"""Trains in child processes, which never outlive this one. Loads without torch."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from unpause.runs.signals import end_with_parent

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_child(
    arguments: Sequence[str],
    *,
    module: str = "unpause",
    environment: Mapping[str, str] | None = None,
    output: Path | None = None,
    passed_on: Iterable[int] = (),
    meanwhile: Callable[[], None] = lambda: None,
) -> int:
    """Runs `python -m MODULE ARGUMENTS` and returns its exit code, or minus the signal that ended it.

    `output` takes all that it prints; without one it has this process's terminal. The signals in `passed_on` go to the
    child in place of this process. `meanwhile` is called ten times a second.
    """
    with contextlib.ExitStack() as stack:
        streams = {}
        if output is not None:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stack.enter_context(output.open("ab"))}
            streams["stderr"] = subprocess.STDOUT
        child = stack.enter_context(started(arguments, module=module, environment=environment, **streams))
        stack.enter_context(handling(passed_on, child.send_signal))
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return child.wait(0.1)
            meanwhile()


@contextlib.contextmanager
def started(
    arguments: Sequence[str], *, module: str = "unpause", environment: Mapping[str, str] | None = None, **streams: Any
) -> Iterator["subprocess.Popen[bytes]"]:
    """The child and all that it has started are killed when the block ends. Call it from the main thread."""
    with subprocess.Popen(
        [sys.executable, "-m", module, *arguments],
        env=environment,
        start_new_session=True,
        preexec_fn=functools.partial(end_with_parent, os.getpid()),
        **streams,
    ) as child:
        try:
            yield child
        finally:
            kill_group(child.pid)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS answers the second for a group of zombies
        os.killpg(leader, signal.SIGKILL)


@contextlib.contextmanager
def handling(numbers: Iterable[int], handle: Callable[[int], Any]) -> Iterator[None]:
    """A signal that is ignored, as HUP is under nohup, stays so."""
    heard = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda number, _frame: handle(number)) for number in heard}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
