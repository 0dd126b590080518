"""The pictures, videos and captions of media/, made ready to go inside a page."""

import base64
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from PIL import Image

from unpause import terminal
from unpause.runs.folder import RunFolder

_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".webp": "image/webp",
    ".gif": "image/gif",
    ".svg": "image/svg+xml",
    ".mp4": "video/mp4",
    ".webm": "video/webm",
    ".txt": "text/plain",
}
_STILLS = (".png", ".jpg", ".jpeg")
_LARGE_BYTES = 300_000
_LONGEST_SIDE = 1600
_MOST_FRAMES = 60
_MOST_VARIANTS = 16
_STEP = re.compile(r"(?:^|[-_.])step[-_=]?(\d+)")


@dataclass
class Track:
    """What one run wrote under one key."""

    key: str
    run: int
    files: list[tuple[int | None, Path]]
    """By step. A picture whose name holds no step has None."""
    frames: list[dict[str, Any]] = field(default_factory=list)
    """Those that went into the page."""


def collect_media(folders: Sequence[RunFolder], budget: float) -> list[Track]:
    """Tracks add frames in turn, so each has its newest and a spread of the rest when `budget` bytes run out."""
    tracks = [Track(key, run, files) for run, folder in enumerate(folders) for key, files in _by_key(folder).items()]
    queues = list(_queues(tracks))
    full: set[int] = set()
    for turn in zip_longest(*queues):
        for index, file in enumerate(turn):
            if file is None or index in full:
                continue
            step, path = file
            try:
                kind, content = _load(path, budget)
            except (OSError, Image.DecompressionBombError) as error:
                terminal.warn(f"{path} is left out of the report: {error}")
                continue
            if content is None or len(content) * 4 / 3 > budget:
                full.add(index)
                continue
            budget -= len(content) * 4 / 3  # base64
            tracks[index].frames.append({"step": step, **_embed(kind, content)})
    for track in tracks:
        track.frames.sort(key=lambda frame: frame["step"] or 0)
    return tracks


def _queues(tracks: Sequence[Track]) -> Iterator[list[tuple[int | None, Path]]]:
    """Each track's files, the most wanted first. A test writes a key for every batch, which would fill the page."""
    variants: Counter[Path] = Counter()
    for track in tracks:
        path = track.files[0][1]
        is_variant = path.name.startswith("step-")
        variants[path.parent] += is_variant
        most = 0 if is_variant and variants[path.parent] > _MOST_VARIANTS else _MOST_FRAMES
        yield [track.files[index] for index in _coarse_to_fine(len(track.files))[:most]]


def _by_key(folder: RunFolder) -> dict[str, list[tuple[int | None, Path]]]:
    """train/samples/step-00000010.png is step 10 of train/samples, and map.png is all there is of map."""
    keys: dict[tuple[str, str], list[tuple[int | None, Path]]] = defaultdict(list)
    for path in sorted(folder.media.rglob("*")):
        if path.suffix.lower() not in _TYPES or path.name.startswith(".") or not path.is_file():
            continue
        numbered = _STEP.search(path.stem)
        rest = _STEP.sub("", path.stem, count=1).strip("-_.")
        key = unquote((path.parent.relative_to(folder.media) / rest).as_posix())
        keys["media" if key == "." else key, path.suffix].append((int(numbered[1]) if numbered else None, path))
    # A slider shows one file a step, so a picture and its caption cannot share one.
    kinds = Counter(key for key, _ in keys)
    return {
        key + suffix * (kinds[key] > 1): sorted(files, key=lambda file: file[0] or 0)
        for (key, suffix), files in keys.items()
    }


def _coarse_to_fine(count: int) -> list[int]:
    """Every index: the last, the first, then ever finer steps between them."""
    return sorted(range(count), key=lambda index: (index != count - 1, index != 0, -(index & -index)))


def _load(path: Path, budget: float) -> tuple[str, bytes | None]:
    suffix, size = path.suffix.lower(), path.stat().st_size
    if suffix in _STILLS and size > _LARGE_BYTES and budget > 0:
        smaller = io.BytesIO()
        with Image.open(path) as picture:
            picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
            picture.convert("RGBA").save(smaller, "webp", quality=90, method=0)
        return "image/webp", smaller.getvalue()
    return _TYPES[suffix], path.read_bytes() if size <= budget else None


def _embed(kind: str, content: bytes) -> dict[str, str]:
    if kind == "text/plain":
        return {"kind": "text", "content": content.decode(errors="replace")}
    return {"kind": kind.partition("/")[0], "content": f"data:{kind};base64,{base64.b64encode(content).decode()}"}
