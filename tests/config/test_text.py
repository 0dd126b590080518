from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from unpause.config.keys import flatten
from unpause.config.text import dump_yaml, parse_value, read_yaml
from unpause.errors import Refused


def read(content):
    Path("a.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_yaml(Path("a.yaml")).values


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1e-4", 1e-4), ("1.e-5", 1e-5), ("-2E3", -2000.0), (".5", 0.5), ("0.", 0.0), ("55_000", 55000)],
        *[("010", 10), ("08", 8), ("0x10", 16), ("12:30", "12:30"), ("01:00:00:00", "01:00:00:00")],
        *[("2024-01-31", "2024-01-31"), ("0,1", "0,1"), ("'1e-4'", "1e-4"), ("1.2.3", "1.2.3"), ("=", "=")],
        *[("True", True), ("off", False), ("null", None), ("[1e-3, a]", [1e-3, "a"]), ("{on: 1}", {"on": 1})],
    ],
)
def test_value_reads_as_meant_in_a_file_and_on_the_command_line(text, value):
    assert repr(read(f"key: {text}")["key"]) == repr(parse_value(text)) == repr(value)


@pytest.mark.parametrize("text", ["run #3", "a: b", "*.png", "&x", "%d", "@me", "- a", "C:\\data", "!"])
def test_override_text_stays_text(text):
    assert parse_value(text) == text


def test_file_saved_on_windows_reads():
    assert read("\ufeffname: café\r\nlr: 1e-4\r\n") == {"name": "café", "lr": 1e-4}


def test_merged_keys_may_be_set_again():
    assert read("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}")["b"] == {"x": 1, "y": 3}


def aliases(levels):
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, levels)]
    return "\n".join(["a0: &a0 [x]", *lines])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a:\n  b: 1\n  b: 2\n", r"line 3: duplicate key a\.b, first set on line 2"),
        ("a:\n\tb: 1\n", "line 2: .*spaces, not tabs"),
        ("a: [1, 2\nb: 3\n", "line 2: .*from line 1"),
        ("a: {b: ${c}}\n", r"line 1: .*quotes around"),
        ("a: 1\nb:\xa02\nc: 3\n", "no-break space"),
        ("a: 1\n---\nb: 2\n", "line 2: .*single document"),
        ("a: 1\nb: café\n".encode("cp1252"), "line 2: .*UTF-8"),
        ("a: 1\n".encode("utf-16"), "line 1: .*UTF-8"),
        ("a: \x00", "not valid YAML"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: the tag .* is not supported"),
        ("a: !!int [1]", "line 1"),
        ("- a\n", "is not a config"),
        ("a: &a [*a]", "line 1: the alias"),
        (aliases(12), "line 6: .*100,000 values"),
        ("a: " + "[" * 100_000, "50 levels"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "50 levels"),
        ("a: " + "x" * 1_000_000, "larger than 1,000,000 bytes"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_file_is_refused_with_its_name(content, expected):
    with pytest.raises(Refused, match=f"(?s)^a.yaml.*{expected}"):
        read(content)


TEXT = st.text() | st.sampled_from(["1e3", "12:30", "010", "no", "2024-01-31", "<<", "~", "0x1", "1_0"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(VALUES)
def test_dumped_values_read_back_equal_here_and_with_pyyaml(value):
    text = dump_yaml({"key": value})
    assert read(text) == yaml.safe_load(text) == {"key": value}


def test_flatten_opens_only_lists_that_hold_mappings():
    tree = {"a": {"b": [1, 2], "c": [{"d": 3}, 4], "e": {}}, "f": None}
    assert flatten(tree) == {"a.b": [1, 2], "a.c.0.d": 3, "a.c.1": 4, "f": None}
