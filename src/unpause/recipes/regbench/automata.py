"""RegBench's random automata, and the sequences that they write."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

LETTERS = "abcdefghijklmnopqr"
SEPARATOR = "|"
VOCABULARY = "." + LETTERS + SEPARATOR
"""A token's id is its index here. The dot pads."""

Edges = tuple[tuple[str, int], ...]
"""A state's outgoing edges: letters, in order, with the states that they lead to."""


@dataclass(frozen=True)
class Automaton:
    """It starts in state 0. Every state accepts, and a missing edge rejects."""

    states: tuple[Edges, ...]

    @classmethod
    def draw(cls, rng: random.Random) -> "Automaton":
        count = rng.randint(4, 12)
        alphabet = rng.sample(LETTERS, rng.randint(4, len(LETTERS)))
        states = []
        for state in range(count):
            degree = rng.randint(1, 3)
            targets = rng.sample([other for other in range(count) if other != state], degree)
            states.append(tuple(sorted(zip(rng.sample(alphabet, degree), targets, strict=True))))
        return cls(tuple(states))

    def canonical(self) -> "Automaton":
        """The smallest automaton of this language, numbered so that equal languages give equal automata."""
        groups = self._equivalent_states()
        visited, numbers = [0], {groups[0]: 0}
        for state in visited:  # grows as it goes: breadth first
            for _, target in self.states[state]:
                if groups[target] not in numbers:
                    numbers[groups[target]] = len(visited)
                    visited.append(target)
        return Automaton(
            tuple(tuple((letter, numbers[groups[to]]) for letter, to in self.states[state]) for state in visited)
        )

    def _equivalent_states(self) -> list[int]:
        """Moore's algorithm: split groups of states until all members' edges lead to the same groups."""
        groups = [0] * len(self.states)
        while True:
            behaviours = [[(letter, groups[to]) for letter, to in edges] for edges in self.states]
            refined = [behaviours.index(behaviour) for behaviour in behaviours]
            if refined == groups:
                return groups
            groups = refined

    def write(self, rng: random.Random) -> str:
        """One example: 10 to 19 random walks of 1 to 49 letters."""
        return SEPARATOR.join(self._walk(rng.randint(1, 49), rng) for _ in range(rng.randint(10, 19)))

    def _walk(self, length: int, rng: random.Random) -> str:
        state, letters = 0, []
        for _ in range(length):
            letter, state = rng.choice(self.states[state])
            letters.append(letter)
        return "".join(letters)

    def allowed_after_each(self, text: str) -> Iterator[str]:
        """For each character of an example, the letters that may follow it."""
        state = 0
        for character in text:
            state = 0 if character == SEPARATOR else dict(self.states[state])[character]
            yield "".join(letter for letter, _ in self.states[state])


def distinct_automata(seed: int) -> Iterator[Automaton]:
    """An endless supply, in which no language comes twice."""
    rng, seen = random.Random(seed), set()
    while True:
        automaton = Automaton.draw(rng).canonical()
        if automaton not in seen:
            seen.add(automaton)
            yield automaton
