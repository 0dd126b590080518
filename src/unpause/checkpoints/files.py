"""Checkpoint files: written whole or not at all, and checked before they are trusted.

A checkpoint is the zip file that torch.save writes, which has a CRC for each member. A sharded one is a folder, with
our own part and a list of CRCs beside the strategy's files.
"""

import io
import json
import os
import pickle
import threading
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from unpause.checkpoints import yielding_pickle
from unpause.errors import Refused
from unpause.runs.files import partial_path, remove, sync_directory
from unpause.runs.record import FORMAT

OWN_KEY = "unpause"
_OWN_FILE = "unpause.pt"
_CHECKSUMS = "checksums.json"
_PIECE = 16 * 2**20


class Damaged(Refused):
    """The file is not what was written."""


def write(checkpoint: dict[str, Any], path: Path, before_commit: Callable[[], None], beat: Callable[[], None]) -> None:
    """Raises OSError if the disk refuses, and then leaves nothing behind. `beat` is called as bytes go out."""
    partial = partial_path(path)
    try:
        _save(checkpoint, partial, beat)
        before_commit()
        partial.replace(path)
        sync_directory(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def commit_shards(own: dict[str, Any] | None, partial: Path, path: Path, before_commit: Callable[[], None]) -> None:
    """Completes the folder that every rank has written into, and gives it its name."""
    _save(own, partial / _OWN_FILE, lambda: None)
    files = sorted(file for file in partial.rglob("*") if file.is_file())
    (partial / _CHECKSUMS).write_text(json.dumps({file.relative_to(partial).as_posix(): _crc(file) for file in files}))
    for file in *files, partial / _CHECKSUMS:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    sync_directory(partial)
    before_commit()
    remove(path)  # a rename cannot replace a folder; only a step that is saved twice has one
    partial.rename(path)
    sync_directory(path.parent)


def check(path: Path) -> None:
    """Reads all of it. Raises Damaged."""
    try:
        if path.is_dir():
            checksums = json.loads((path / _CHECKSUMS).read_bytes())
            bad = next((name for name, crc in checksums.items() if _crc(path / name) != crc), None)
        else:
            with zipfile.ZipFile(path) as archive:
                bad = archive.testzip()
    except PermissionError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from None
    except Exception as error:  # a broken header fails in many ways
        raise Damaged(f"{path} is damaged ({error}).") from None
    if bad is not None:
        raise Damaged(f"{path} is damaged ({bad} fails its checksum).")


def read_own(path: Path) -> dict[str, Any] | None:
    """Our part of a run's checkpoint, without reading its weights. None if another program wrote the file."""
    try:
        if path.is_dir():
            own = torch.load(path / _OWN_FILE, map_location="cpu", weights_only=True)
        else:
            own = torch.load(path, map_location="cpu", weights_only=False, mmap=True).get(OWN_KEY)
    except (RuntimeError, pickle.UnpicklingError) as error:
        raise Damaged(f"{path} is damaged ({str(error).splitlines()[0]}).") from None
    except (ImportError, AttributeError) as error:
        raise Refused(f"{path} holds an object whose code cannot be imported: {error}. Put that code back.") from None
    if own is not None and own["format"] > FORMAT:
        raise Refused(f"{path} has format {own['format']}, and this unpause reads up to {FORMAT}. Upgrade unpause.")
    return own


def load(path: Path, weights_only: bool = False) -> dict[str, Any]:
    """Checks and loads one of a run's own files, merging shards. Without `weights_only` it may run pickled code."""
    check(path)
    if not path.is_dir():
        return torch.load(path, map_location="cpu", weights_only=weights_only)
    from unpause.bridge.internals.strategies import merge_shards

    return {**merge_shards(path), OWN_KEY: read_own(path)}


class _Sink(io.RawIOBase):
    """Unbuffered, so that a process forked during the write holds nothing that it could flush."""

    def __init__(self, file: io.FileIO, beat: Callable[[], None]) -> None:
        self._file, self._beat = file, beat
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        # An exception must not pass through torch's writer, which then fails again as it is destroyed.
        view = memoryview(data).cast("B")
        done = 0
        try:
            while done < len(view) and self.error is None:
                done += self._file.write(view[done : done + _PIECE])
                self._beat()
        except OSError as error:
            self.error = error
        return len(view)


def _save(content: dict[str, Any] | None, path: Path, beat: Callable[[], None]) -> None:
    with path.open("wb", buffering=0) as file:
        sink = _Sink(file, beat)
        in_background = threading.current_thread() is not threading.main_thread()
        torch.save(content, sink, yielding_pickle if in_background else pickle)  # type: ignore[arg-type]
        if sink.error is not None:
            raise sink.error
        os.fsync(file.fileno())


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while piece := file.read(_PIECE):
            crc = zlib.crc32(piece, crc)
    return crc
