"""A launch's output: shown, kept in logs/, and with one status line at the bottom of a terminal."""

import contextlib
import logging
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from unpause import terminal

_CONTROL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CLEAR_LINE = "\r\x1b[K"


class Output:
    def __init__(self, log: TextIO, shown: bool) -> None:
        self._log, self._shown = log, shown
        self.stdout, self.stderr = sys.stdout, sys.stderr
        self.is_live = shown and terminal.is_interactive(self.stdout)
        self._has_status = False
        self._mid_line = False

    def status(self, text: str) -> None:
        """Replaces the status line, which the log does not get."""
        if not self._mid_line:
            self._show(self.stdout, _CLEAR_LINE + text[: shutil.get_terminal_size().columns - 1])
            self._has_status = bool(text)

    def keep(self, text: str) -> None:
        """To the log alone."""
        text = text.replace("\r\n", "\n")
        if "\r" not in text:  # another library's progress bar
            with contextlib.suppress(OSError, ValueError):
                self._log.write(_CONTROL_CODE.sub("", text))

    def write(self, stream: TextIO, text: str) -> None:
        if self._has_status:
            self.status("")
        if self._shown or self._log.closed:
            self._show(stream, text)
        self._mid_line = not text.endswith("\n") if text else self._mid_line
        self.keep(text)

    def _show(self, stream: TextIO, text: str) -> None:
        # A closed terminal or pipe must not end a run before it has saved.
        with contextlib.suppress(OSError):
            try:
                stream.write(text)
            except UnicodeEncodeError:
                stream.write(text.encode("ascii", "replace").decode())
            stream.flush()


class _Stream:
    def __init__(self, output: Output, stream: TextIO) -> None:
        self._output, self._stream = output, stream

    def write(self, text: str) -> int:
        self._output.write(self._stream, text)
        return len(text)

    def flush(self) -> None:
        """Every write is flushed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def kept_in(path: Path, shown: bool) -> Iterator[Output]:
    log = path.open("a", encoding="utf-8", errors="replace", buffering=1)
    output = Output(log, shown)
    out: Any = _Stream(output, sys.stdout)
    err: Any = _Stream(output, sys.stderr)
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    plain = [handler for handler in handlers if type(handler) is logging.StreamHandler]
    moved = {handler: handler.stream for handler in plain if handler.stream in (output.stdout, output.stderr)}
    for handler, stream in moved.items():
        handler.setStream(err if stream is output.stderr else out)
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield output
    finally:
        output.write(output.stdout, "")
        for handler, stream in moved.items():
            handler.setStream(stream)
        with contextlib.suppress(OSError):
            log.close()
