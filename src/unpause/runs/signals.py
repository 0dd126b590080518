"""Signals only set flags; the next save point acts on them. Loads without torch, so it is in place from the start."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import NoReturn

EXIT_INTERRUPTED = 130


@dataclass
class Wishes:
    """What the world outside has asked of this process and has not had yet."""

    pause: str | None = None
    """The reason."""
    save: bool = False
    """USR1."""
    debugger: bool = False
    debug: bool = False
    """Whether USR2 opens the debugger."""


@contextlib.contextmanager
def listening(at_once: Callable[[], None] | None = None, to_the_end: bool = False) -> Iterator[Wishes]:
    """A second Ctrl-C calls `at_once`, or else raises KeyboardInterrupt.

    The old handlers come back afterwards, unless the process is about to end: a late TERM would change its exit code.
    """
    wishes, owner = Wishes(), os.getpid()
    interrupted = False

    def handle(number: int, _frame: FrameType | None) -> None:
        nonlocal interrupted
        name = signal.Signals(number).name[3:]
        if os.getpid() != owner:
            # A process that the user's code forked: multiprocessing ends those with TERM.
            if name == "TERM":
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif name == "USR1":
            wishes.save = True
        elif name == "USR2":
            faulthandler.dump_traceback(2)
            wishes.debugger = wishes.debug
        elif name == "INT" and interrupted:
            if at_once is not None:
                at_once()
            raise KeyboardInterrupt
        else:
            wishes.pause = wishes.pause or f"signal {name}"
            interrupted = interrupted or name == "INT"
            if name == "INT" and os.isatty(2) and not int(os.environ.get("LOCAL_RANK", "0")):
                os.write(2, b"\r\x1b[KPausing at the next save point. Ctrl-C again exits at once.\n")

    before = {}
    if threading.current_thread() is threading.main_thread():
        for name in "SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2":
            number = getattr(signal, name, None)
            if number is not None and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):
                before[number] = signal.signal(number, handle)
    try:
        yield wishes
    finally:
        for number, handler in before.items():
            ignored = to_the_end and number != signal.SIGINT
            signal.signal(number, signal.SIG_IGN if ignored else signal.SIG_DFL if handler is None else handler)


def exit_now(code: int = EXIT_INTERRUPTED) -> NoReturn:
    """Ends the process without waiting for threads, workers or other ranks."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            stream.flush()
    os._exit(code)
