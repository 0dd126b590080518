"""The end of a file of rows, read without the rest of it."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_BLOCK_BYTES = 1 << 16


def last_row(path: Path, keys: Sequence[str], *, whole_file: bool = False) -> dict[str, Any] | None:
    """The newest whole row that has one of the keys, the first key by preference.

    Only the file's last block is searched, unless `whole_file` is set.
    """
    try:
        with path.open("rb") as file:
            end, cut_line = file.seek(0, os.SEEK_END), b""
            while end:
                start = file.seek(max(0, end - _BLOCK_BYTES))
                lines = file.read(end - start) + cut_line
                if start:
                    cut_line, _, lines = lines.partition(b"\n")
                for key in keys:
                    if row := _last_row_in(lines, key):
                        return row
                end = start if whole_file else 0
    except OSError:
        pass  # A run that has logged nothing has no file.
    return None


def _last_row_in(lines: bytes, key: str) -> dict[str, Any] | None:
    quoted, before = json.dumps(key).encode(), len(lines)
    while (found := lines.rfind(quoted, 0, before)) >= 0:
        before = lines.rfind(b"\n", 0, found) + 1
        end = lines.find(b"\n", found)
        try:
            row = json.loads(lines[before : end if end >= 0 else None])
        except ValueError:
            continue
        if isinstance(row, dict) and key in row:
            return row
    return None
