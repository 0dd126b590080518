"""YAML text to plain values and back. Loads without pydantic and OmegaConf."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import yaml

from unpause.config.keys import join_key
from unpause.config.limits import MAX_CHARACTERS, MAX_DEPTH, MAX_FILE_BYTES, MAX_VALUES
from unpause.errors import Refused

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_EXPONENT = r"[eE][-+]?[0-9]+"
# PyYAML follows YAML 1.1, where 1e-4 is text, 12:30 is 750, 010 is 8 and 2024-01-31 is a date.
_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF",
    "int": rf"[-+]?(?:{_DIGITS}|0x[0-9a-fA-F]{{1,64}})",
    "float": rf"[-+]?(?:(?:{_DIGITS}\.(?:{_DIGITS})?|\.{_DIGITS})(?:{_EXPONENT})?|{_DIGITS}{_EXPONENT}"
    r"|\.(?:inf|Inf|INF))|\.(?:nan|NaN|NAN)",
    "merge": r"<<",
}
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012
    yaml_constructors: dict[Any, Any] = {}  # noqa: RUF012


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either our loader or a YAML 1.1 loader would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _construct_int(loader: Any, node: yaml.ScalarNode) -> int:
    return int(text := loader.construct_scalar(node), 16 if "x" in text else 10)


def _refuse_tag(loader: Any, node: yaml.Node) -> None:
    problem = f"the tag {node.tag.replace(_TAG, '!!')} is not supported. Name an object to build with _target_"
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    # Only double quotes bring these line breaks back unchanged.
    return dumper.represent_scalar(_TAG + "str", text, '"' if re.search("[\n\x85\u2028\u2029]", text) else None)


def _represent_list(dumper: _Dumper, items: list[Any]) -> yaml.Node:
    on_one_line = not any(isinstance(item, dict | list | tuple) for item in items)
    return dumper.represent_sequence(_TAG + "seq", items, flow_style=on_one_line)


for _kind, _pattern in _PLAIN_SCALARS.items():
    for _class in _Loader, _Dumper:
        _class.add_implicit_resolver(_TAG + _kind, re.compile(rf"(?:{_pattern})\Z"), None)
for _kind in "null", "bool", "float", "str", "seq", "map":
    _Loader.add_constructor(_TAG + _kind, yaml.SafeLoader.yaml_constructors[_TAG + _kind])
_Loader.add_constructor(_TAG + "int", _construct_int)
_Loader.add_constructor(_TAG + "python/tuple", yaml.SafeLoader.construct_yaml_seq)
_Loader.add_constructor(None, _refuse_tag)
_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, _represent_list)
_Dumper.add_representer(tuple, _represent_list)  # type: ignore[arg-type]
_Dumper.add_multi_representer(PurePath, lambda dumper, path: dumper.represent_str(str(path)))


@dataclass(frozen=True)
class Document:
    values: dict[str, Any]
    origins: dict[str, str]
    """Where each dotted key was set."""


def dump_yaml(mapping: Mapping[str, Any]) -> str:
    return yaml.dump(dict(mapping), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def read_yaml(path: Path, label: str | None = None, may_be_list: bool = False) -> Document:
    """The mapping in a file. Messages call the file by `label`, or else by its path."""
    label = label or str(path)
    text = _read_text(path, label)
    try:
        values, lines = _parse(text)
    except yaml.MarkedYAMLError as error:
        raise Refused(_explain(error, text, label)) from None
    except (yaml.YAMLError, ValueError, KeyError) as error:
        raise Refused(f"{label} is not valid YAML: {str(error).splitlines()[0]}.") from None
    if not isinstance(values, dict | None) and not (may_be_list and isinstance(values, list)):
        raise Refused(
            f"{label} is not a config. Write it as `key: value` lines, such as `model: {{_target_: my.Model}}`."
        )
    top: Any = {} if values is None else values
    return Document(top, {key: f"{label}, line {line}" for key, line in lines.items()})


def parse_value(text: str) -> Any:
    """A value from the command line, read as it would be in a file. Raises ValueError."""
    if not text.startswith(("[", "{", '"', "'")) and not _is_typed_scalar(text):
        return text  # YAML would cut `a #b` short, and read `a: b` as a mapping.
    try:
        return _parse(text)[0]
    except (yaml.YAMLError, KeyError) as error:
        raise ValueError(getattr(error, "problem", error)) from None


def _is_typed_scalar(text: str) -> bool:
    return any(re.fullmatch(_PLAIN_SCALARS[kind], text) for kind in ("null", "bool", "int", "float"))


def _read_text(path: Path, label: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise Refused(f"{label} is larger than {MAX_FILE_BYTES:,} bytes, the limit for a config. Is it one?")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise Refused(f"{label} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Refused(f"{label}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def _parse(text: str) -> tuple[Any, dict[str, int]]:
    _check_size(text)
    loader = _Loader(text)
    root = loader.get_single_node()
    if root is None:
        return None, {}
    lines = dict(_check_keys(root, ""))
    return loader.construct_document(root), lines


def _check_size(text: str) -> None:
    """Measure the document with its aliases expanded, from the parser's events, before anything is built."""
    values = characters = 0
    anchored: dict[str, tuple[int, int, int]] = {}  # values, characters, height
    open_nodes: list[list[Any]] = []  # anchor, values and characters before it, height of its children
    for event in yaml.parse(text, _Loader):
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([event.anchor, values, characters, 0])
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before, below = open_nodes.pop()
            height = below + 1
            anchored[anchor] = values - values_before, characters - characters_before, height
        elif isinstance(event, yaml.ScalarEvent):
            values, characters = values + 1, characters + len(event.value)
            anchored[event.anchor or ""] = 1, len(event.value), 0
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise _problem(f"the alias *{event.anchor} has no finished anchor &{event.anchor} before it", event)
            more_values, more_characters, height = anchored[event.anchor]
            values, characters = values + more_values, characters + more_characters
        if open_nodes:
            open_nodes[-1][3] = max(open_nodes[-1][3], height)
        if len(open_nodes) + height > MAX_DEPTH:
            raise _problem(f"nesting is past the limit of {MAX_DEPTH} levels", event)
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            limit = f"{MAX_VALUES:,} values and {MAX_CHARACTERS:,} characters"
            raise _problem(f"with its aliases expanded, the config is past the limit of {limit}", event)


def _check_keys(node: yaml.Node, key: str) -> Iterator[tuple[str, int]]:
    """Each dotted key with its line. PyYAML by itself lets the last of two equal keys win in silence."""
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            if not isinstance(item, yaml.ScalarNode):
                yield join_key(key, index), item.start_mark.line + 1
                yield from _check_keys(item, join_key(key, index))
    elif isinstance(node, yaml.MappingNode):
        seen: dict[str, int] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise _problem("a key must be a name, not a list or a mapping", name)
            if name.tag == _TAG + "merge":
                continue
            if name.tag != _TAG + "int":
                name.tag = _TAG + "str"  # The keys `on`, `no` and `null` are names.
            child = join_key(key, name.value)
            if child in seen:
                raise _problem(f"duplicate key {child}, first set on line {seen[child]}. Keep one of the two", name)
            seen[child] = name.start_mark.line + 1
            yield child, seen[child]
            yield from _check_keys(value, child)


def _problem(text: str, event_or_node: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=event_or_node.start_mark)


def _explain(error: yaml.MarkedYAMLError, text: str, label: str) -> str:
    lines = re.split(r"\r\n|\r|\n", text.rstrip())
    number = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    if error.context_mark and "simple key" in str(error.context):
        number = error.context_mark.line  # The line without a colon, not the one on which that was noticed.
    line = lines[number]
    message = f"{label}, line {number + 1}: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line < number:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    if "nesting depth" in str(error.problem):  # The parser's own bound, which it meets when it reads ahead.
        message += f". The limit is {MAX_DEPTH} levels"
    elif isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError):
        message += ". " + _syntax_hint(line)
    return f"{message}.\n    {line.strip()[:160]}"


def _syntax_hint(line: str) -> str:
    if "\t" in line:
        return "Indent with spaces, not tabs"
    if "\xa0" in line:
        return "This line holds a no-break space, as text copied from a web page often does. Type a space in its place"
    if line.startswith("```"):
        return "Remove the Markdown fence"
    if "${" in line:
        return "Put quotes around a value with ${...} when it stands inside { } or [ ], or holds a colon and a space"
    if '"' in line and "\\" in line:
        return "Put a value with backslashes in single quotes"
    return "Check the indentation, the brackets and the quotes, and that a space follows each key's colon"
