"""Writing files so that a kill or a power cut leaves the old content or the new, never a mix."""

import contextlib
import os
import shutil
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


def partial_path(path: Path) -> Path:
    """Where a file is written before it takes its name. Whatever a kill leaves there is removed at launch."""
    return path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")


def write_text(path: Path, text: str) -> None:
    partial = partial_path(path)
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync_directory(path: Path) -> None:
    """Makes a rename in this folder survive a power cut, on the systems that offer it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    """Removes a file, a link or a whole folder. A folder loses its name first, so none is ever seen half removed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path if path.name.endswith(PARTIAL_SUFFIX) else path.rename(partial_path(path)))
    else:
        path.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        remove(path)
