import collections
import dataclasses
import datetime
import enum
import functools
import io
import itertools
import pathlib
import random
import types

import numpy as np
import pytest
import torch

from unpause.state.parts import NotPlain
from unpause.state.plain import from_plain, same, to_plain

Pair = collections.namedtuple("Pair", "left right")


class Phase(enum.Enum):
    WARM = "warm"


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: float


def through_a_file(value):
    file = io.BytesIO()
    torch.save(to_plain(value), file)
    file.seek(0)
    return from_plain(torch.load(file, weights_only=True))


@pytest.mark.parametrize(
    "value",
    [
        None,
        2**127,
        "é\ud7ff",
        b"",
        bytearray(b"\xff\0"),
        1 + 2j,
        (1, ("tuple", [2])),
        {1: "a", (2, 3): None},
        {"a": {4, 5}},
        frozenset({1}),
        range(2, 9, 3),
        collections.OrderedDict(b=1, a=2),
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
        collections.deque([1, 2], maxlen=2),
        Pair(1, 2.5),
        Phase.WARM,
        Point(1.5),
        types.SimpleNamespace(a=1),
        pathlib.Path("a/b"),
        datetime.datetime(2020, 1, 2, 3),
        np.float32(0.1),
        np.float64(0.1),
        np.str_("text"),
        torch.bfloat16,
        torch.Size([2, 3]),
        torch.nn.functional.gelu,
    ],
    ids=repr,
)
def test_value_comes_back_equal_and_of_its_type(value):
    back = through_a_file(value)
    assert (type(back), back, repr(back)) == (type(value), value, repr(value))


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=np.uint16).reshape(2, 3).T,
        np.array(1.5),
        np.zeros((0, 3)),
        np.array(["a", "bc"]),
        np.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f8")]),
        np.array([None, "a"], dtype=object),
    ],
    ids=repr,
)
def test_array_keeps_its_type_shape_and_order(array):
    back = through_a_file(array)
    assert (back.dtype, back.shape, back.tolist()) == (array.dtype, array.shape, array.tolist())
    assert np.isfortran(back) == np.isfortran(array)
    assert back.flags.writeable


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random.Random(1), lambda g: g.gauss(0, 1)),
        (np.random.RandomState(1), lambda g: g.randn()),
        (np.random.default_rng(1), lambda g: g.random()),
        (np.random.Generator(np.random.Philox(1)), lambda g: g.random()),
        (torch.Generator().manual_seed(1), lambda g: torch.randn(1, generator=g).item()),
        (itertools.count(3, 2), next),
    ],
)
def test_generator_goes_on_where_it_was(generator, draw):
    draw(generator)
    back = through_a_file(generator)
    assert [draw(back) for _ in range(3)] == [draw(generator) for _ in range(3)]


def test_partial_and_local_class_come_back():
    class Local:
        pass

    assert through_a_file(functools.partial(max, 3))(2) == 3
    assert type(through_a_file(Local())) is Local


def test_plain_form_shares_no_memory_with_either_side():
    tensor = torch.zeros(2)
    plain = to_plain([tensor])
    tensor += 1
    from_plain(plain)[0].add_(2)
    assert plain[0].tolist() == [0, 0]


def test_view_is_saved_without_its_base():
    assert to_plain(torch.zeros(1000)[:2]).untyped_storage().nbytes() == 8


def test_nan_is_the_same_as_itself():
    value = [float("nan"), torch.tensor([float("nan"), 1])]
    assert same(to_plain(value), to_plain(value))
    assert not same(to_plain(value), to_plain([0.0, value[1]]))


def test_large_opaque_and_circular_values_are_refused():
    circle = []
    circle.append(circle)
    for value, reason in (torch.zeros(10**4), "larger"), ([iter([])], "list_iterator"), (circle, "holds itself"):
        with pytest.raises(NotPlain, match=reason):
            to_plain(value, limit_bytes=20_000)
