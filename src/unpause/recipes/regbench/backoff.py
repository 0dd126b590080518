"""The baseline: an n-gram model with back-off, counted from the example's own past."""

from collections import Counter

import torch
from torch import Tensor

from unpause.recipes.regbench.automata import SEPARATOR, VOCABULARY

START = "_"
"""Pads the beginning of every string, so that first letters have a context too."""


class Backoff:
    def __init__(self, order: int) -> None:
        self.order = order
        self.counts: Counter[str] = Counter()
        self.letters: list[str] = []
        self.string = ""
        self.read(SEPARATOR)

    def read(self, character: str) -> None:
        if character == SEPARATOR:
            self.string = ""
            for _ in range(self.order - 1):
                self._append(START)
        else:
            self._append(character)
            if character not in self.letters:
                self.letters.append(character)

    def _append(self, character: str) -> None:
        self.string += character
        for length in range(min(self.order, len(self.string)) + 1):  # the empty run counts all characters
            self.counts[self._last(length)] += 1

    def _last(self, length: int) -> str:
        return self.string[len(self.string) - length :]

    def predict(self) -> dict[str, float]:
        """The next letter's probabilities. Each context leaves to the shorter one what its own counts do not use."""
        chances = {letter: self.counts[letter] / self.counts[""] for letter in self.letters}
        for length in range(1, self.order):
            context = self._last(length)
            seen = {letter: self.counts[context + letter] / self.counts[context] for letter in self.letters}
            leftover = 1 - sum(seen.values())
            unseen = sum(chances[letter] for letter in self.letters if not seen[letter])
            chances = {letter: seen[letter] or leftover * chances[letter] / unseen for letter in self.letters}
        return chances


def backoff_probabilities(text: str, order: int) -> Tensor:
    """(length, vocabulary): the prediction after each character of the text."""
    model, rows = Backoff(order), []
    for character in text:
        model.read(character)
        chances = model.predict()
        rows.append([chances.get(token, 0.0) for token in VOCABULARY])
    return torch.tensor(rows)
