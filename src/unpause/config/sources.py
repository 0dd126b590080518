"""Finds the files that a command line names, and lays files and overrides over each other."""

# ruff: noqa: PTH110, PTH111, PTH112, PTH113
# Unlike pathlib, os.path does not raise on a name that is too long or a user who does not exist.

import os
import re
from pathlib import Path
from typing import Any

from unpause.config.interpolation import Interpolator, first_unresolved
from unpause.config.keys import join_key, walk
from unpause.config.limits import MAX_DEPTH
from unpause.config.shorthands import COLLECTIONS, SWITCHES, by_name, spelt_out
from unpause.config.text import Document, parse_value, read_yaml
from unpause.errors import Refused, did_you_mean

COMMAND_LINE = "command line"
_PACKAGE = Path(__file__).parent.parent


def recipe_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_PACKAGE.glob("recipes/*/*.yaml"))}


def preset_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_PACKAGE.glob("config/presets/*.yaml"))}


def is_override(argument: str) -> bool:
    """A file's path may hold `=` too, as the folders of sweeps do."""
    looks_like_one = "=" in argument or re.fullmatch(r"~[^/]+", argument) is not None
    return looks_like_one and not (argument.endswith((".yaml", ".yml", ".json")) and os.path.isfile(argument))


def read_source(argument: str) -> Document:
    """A file, recipe:NAME or preset:NAME."""
    kind, _, name = argument.partition(":")
    if kind in ("recipe", "preset"):
        files = recipe_files() if kind == "recipe" else preset_files()
        if name not in files:
            raise Refused(f"There is no {argument}.{did_you_mean(name, files, f'{kind}:')}")
        return read_yaml(files[name], argument)
    path = Path(os.path.expanduser(argument))
    if os.path.isdir(path):
        fix = f"To continue that run, use -r {argument}." if (path / "run.json").exists() else "Name a YAML file."
        raise Refused(f"{argument} is a folder, not a config. {fix}")
    if not os.path.exists(path):
        raise Refused(f"{argument}: no such file.{_instead_of(path)}")
    return read_yaml(path, argument)


def _instead_of(missing: Path) -> str:
    for kind, files in ("recipe", recipe_files()), ("preset", preset_files()):
        if str(missing) in files:
            return f" Did you mean {kind}:{missing}?"
    if missing.suffix not in (".yaml", ".yml") and re.fullmatch(r"\w+(\.\w+)+", str(missing)):
        return f" To set a key, write {missing}=VALUE, without spaces."
    beside = [path.name for path in missing.parent.glob("*.y*ml")] if os.path.isdir(missing.parent) else []
    hint = did_you_mean(missing.name, beside, str(missing).removesuffix(missing.name))
    return hint if "Did you mean" in hint or len(beside) <= 10 else ""


def with_file(base: Document, patch: Document) -> Document:
    """Mappings merge key by key. Anything else, a list too, replaces what was there."""
    return Document(_laid_over(base.values, patch.values, (), base), base.origins | patch.origins)


def with_override(base: Document, override: str) -> Document:
    """KEY=VALUE sets or adds a key, as do +KEY=VALUE and ++KEY=VALUE. ~KEY removes one."""
    key, _, text = override.partition("=")
    if not re.fullmatch(r"(\+{1,2}|~)?[\w/-]+(\.[\w/-]+|\[\d+\])*", key) or key.startswith("-"):
        raise Refused(f"{COMMAND_LINE}: {override} is not an override. Write KEY=VALUE, such as trainer.max_steps=100.")
    names = tuple(re.findall(r"[\w/-]+", key))
    if len(names) > MAX_DEPTH:
        raise Refused(f"{COMMAND_LINE}: {key[:40]}... is past the limit of {MAX_DEPTH} levels of nesting.")
    try:
        value = _REMOVE if key.startswith("~") else parse_value(text)
    except ValueError as error:
        fix = "Write a list as [a, b], a mapping as {a: 1}, and other text in quotes that the shell leaves alone"
        raise Refused(f"{COMMAND_LINE}: the value of {key} is malformed ({error}): {text[:80]}\n{fix}.") from None
    if text == "" and value is not _REMOVE:
        raise Refused(
            f"{COMMAND_LINE}: {override} has no value. Write {key}=null for none, or {key}=\"''\" for no text."
        )
    dotted = join_key(*names)
    set_here = [dotted, *(below for below, _ in walk(value, dotted))]
    sections = [join_key(*names[:length]) for length in range(1, len(names))]
    origins = dict.fromkeys(sections, COMMAND_LINE) | base.origins | dict.fromkeys(set_here, COMMAND_LINE)
    return Document(_set(base.values, names, value, (), base), origins)


_REMOVE = object()


def _set(tree: Any, names: tuple[str, ...], value: Any, place: tuple[Any, ...], whole: Document) -> Any:
    if not names:
        return _laid_over(tree, value, place, whole)
    name, rest = names[0], names[1:]
    if not (isinstance(tree, list) and name.isdecimal()):
        tree = _opened(tree, place, whole)
    slot: Any
    if isinstance(tree, list):
        if not name.isdecimal() or int(name) >= len(tree):
            entries = f"a list of {len(tree)}, counted from 0"
            raise Refused(f"{COMMAND_LINE}: there is no {join_key(*place, name)}: {join_key(*place)} is {entries}.")
        changed: Any = list(tree)
        slot, old = int(name), tree[int(name)]
    else:
        changed = dict(tree) if isinstance(tree, dict) else {}
        slot = next((known for known in changed if str(known) == name), name)
        removes = value is _REMOVE or (value is None and not rest and place == ("callbacks",) and changed)
        if removes and slot not in changed:
            hint = did_you_mean(name, map(str, changed), join_key(*place, " ").rstrip())
            raise Refused(f"{COMMAND_LINE}: there is no {join_key(*place, name)} to remove.{hint}")
        old = changed.get(slot)
    if value is _REMOVE and not rest:
        del changed[slot]
    else:
        changed[slot] = _set(old, rest, value, (*place, slot), whole)
    return changed


def _laid_over(base: Any, patch: Any, place: tuple[Any, ...], whole: Document) -> Any:
    if patch == "???" and base is not None:
        return base
    if patch is True and isinstance(base, dict) and join_key(*place) in SWITCHES:
        return base
    if not isinstance(patch, dict) or not isinstance(base := _opened(base, place, whole), dict):
        return patch
    return base | {name: _laid_over(base.get(name), value, (*place, name), whole) for name, value in patch.items()}


def _opened(value: Any, place: tuple[Any, ...], whole: Document) -> Any:
    """A value in the form that keys can be set in, so that setting one keeps the others."""
    if isinstance(value, str) and "${" in value:
        resolved = Interpolator(whole.values, whole.origins).resolve(value, place)
        value = value if first_unresolved(resolved) else resolved
    if isinstance(value, list | str) and join_key(*place) in COLLECTIONS:
        return by_name(value, place[0])
    if isinstance(value, str | int | float | list) and len(place) == 1:
        return spelt_out({place[0]: value})[place[0]]
    return value
