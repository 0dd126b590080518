"""The names of tensors: wrappers' prefixes, and the patterns that rules use."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from unpause import terminal
from unpause.bridge.internals.state_dicts import WRAPPERS
from unpause.errors import Refused

T = TypeVar("T")


def unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPERS)


def bare(key: str) -> str:
    """Also without DDP's `module`, which can be a real submodule's name too."""
    return ".".join(part for part in unwrapped(key).split(".") if part != "module")


class KeyFinder:
    """Finds one set's key for another's, whichever of the two was wrapped."""

    def __init__(self, keys: Collection[str]) -> None:
        self._exact = {unwrapped(key): key for key in keys}
        counts = Counter(map(bare, keys))
        self._bare = {bare(key): key for key in keys if counts[bare(key)] == 1}

    def __call__(self, key: str) -> str | None:
        return self._exact.get(unwrapped(key)) or self._bare.get(bare(key))


def strip_wrappers(weights: Mapping[str, T]) -> dict[str, T]:
    stripped = {unwrapped(key): value for key, value in weights.items()}
    while stripped and all(key.startswith("module.") for key in stripped):
        stripped = {key.removeprefix("module."): value for key, value in stripped.items()}
    return stripped


def matches(pattern: str, key: str) -> bool:
    return _match(pattern, unwrapped(key)) is not None


def select(pattern: str, keys: Collection[str], rule: str, where: str) -> list[str]:
    """The keys that the pattern names. Naming none is refused."""
    if selected := [key for key in keys if matches(pattern, key)]:
        return selected
    raise Refused(f"{rule}: {pattern!r} matches nothing in {where}. {suggest(pattern, keys)}")


def rewrite(key: str, pattern: str, template: str) -> str:
    """The new name of a key that matches the pattern."""
    match = _match(pattern, unwrapped(key))
    assert match is not None
    *texts, rest = match.groups("")
    head = re.sub(r"\*", lambda _: texts.pop(0), template.removesuffix("."))
    return (head + rest).removeprefix(".")


def suggest(pattern: str, keys: Iterable[str]) -> str:
    """A sentence that helps to mend a pattern."""
    split = [unwrapped(key).split(".") for key in keys]
    paths = {".".join(parts[:end]) for parts in split for end in range(1, len(parts) + 1)}
    if any(matches(f"*.{pattern}", path) for path in paths):
        return f"Did you mean '*.{pattern}'?"
    if nearest := difflib.get_close_matches(pattern, paths, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"The names there start with {terminal.name_some(list(dict.fromkeys(parts[0] for parts in split)), 8)}."


def _match(pattern: str, key: str) -> re.Match[str] | None:
    stars = "(.*?)".join(re.escape(text) for text in pattern.removesuffix(".").split("*"))
    return re.fullmatch(rf"{stars}(\..*)?", key)
