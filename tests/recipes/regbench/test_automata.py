import itertools
import random
import statistics

import pytest
import torch

from unpause.recipes.regbench.automata import Automaton
from unpause.recipes.regbench.data import IGNORED, RegBench, collate, decode


def automaton(*states):
    return Automaton(tuple(tuple(edges.items()) for edges in states))


def words(machine, length, state=0):
    if length == 0:
        return {""}
    return {letter + rest for letter, to in machine.states[state] for rest in words(machine, length - 1, to)}


def test_automata_of_one_language_have_one_canonical_form():
    small = automaton({"a": 1}, {"b": 0, "c": 1})
    unrolled = automaton({"a": 3}, {"b": 0, "c": 3}, {"a": 1}, {"b": 2, "c": 1}, {"r": 0})
    assert unrolled.canonical() == small


def test_states_that_differ_only_far_ahead_stay_apart():
    chain = automaton({"a": 1}, {"a": 2}, {"a": 3}, {"b": 0})
    assert chain.canonical() == chain


def test_canonical_form_keeps_the_language():
    rng = random.Random(0)
    for drawn in (Automaton.draw(rng) for _ in range(50)):
        assert words(drawn.canonical(), 6) == words(drawn, 6)


@pytest.fixture(scope="module")
def data():
    return RegBench(train_examples=2500, val_examples=100, test_examples=100)


def test_examples_have_the_statistics_of_the_published_generator(data):
    examples = list(data.splits["train"])
    assert statistics.mean(len(text) - 1 for text, _ in examples) == pytest.approx(375, abs=6)
    assert statistics.mean(len(machine.states) for _, machine in examples) == pytest.approx(6.9, abs=0.2)
    assert statistics.mean(len(set(text) - {"|"}) for text, _ in examples) == pytest.approx(7.4, abs=0.2)


def test_no_language_comes_twice(data):
    automata = list(itertools.chain.from_iterable(split.automata for split in data.splits.values()))
    assert len({machine.canonical() for machine in automata}) == len(automata) == 2700


def test_test_set_does_not_depend_on_the_size_of_the_training_set(data):
    assert list(RegBench(train_examples=3, test_examples=100).splits["test"]) == list(data.splits["test"])


def test_batch_pads_ignores_separators_and_holds_the_true_law():
    machine = automaton({"a": 1}, {"b": 0, "c": 1})
    inputs, targets, extras = collate([("ab|ac", machine), ("ac", machine)])
    assert [decode(row) for row in inputs] == ["ab|a", "a..."]
    assert targets.tolist() == [[2, IGNORED, 1, 3], [3, IGNORED, IGNORED, IGNORED]]
    assert torch.equal(extras["truth"][0, :, 1:4], torch.tensor([[0, 0.5, 0.5], [1, 0, 0], [1, 0, 0], [0, 0.5, 0.5]]))
