"""RegBench's examples. No language is in two splits, or twice in one."""

import functools
import itertools
import random
from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from unpause.recipes.regbench.automata import SEPARATOR, VOCABULARY, Automaton, distinct_automata

PAD = 0
IGNORED = -100
"""The target where a separator or padding comes next: neither can be predicted."""

Example = tuple[str, Automaton]


def encode(text: str) -> Tensor:
    return torch.tensor([VOCABULARY.index(character) for character in text])


def decode(tokens: Tensor) -> str:
    return "".join(VOCABULARY[token] for token in tokens.tolist())


@functools.cache
def even_chances(allowed: str) -> Tensor:
    return torch.tensor([(token in allowed) / len(allowed) for token in VOCABULARY])


def true_probabilities(text: str, automaton: Automaton) -> Tensor:
    """(length, vocabulary): after each character, the allowed letters are equally likely."""
    return torch.stack([even_chances(allowed) for allowed in automaton.allowed_after_each(text)])


def collate(examples: Sequence[Example]) -> tuple[Tensor, Tensor, dict[str, Any]]:
    tokens = [encode(text) for text, _ in examples]
    inputs = pad_sequence([row[:-1] for row in tokens], batch_first=True, padding_value=PAD)
    targets = pad_sequence([row[1:] for row in tokens], batch_first=True, padding_value=IGNORED)
    targets[targets == VOCABULARY.index(SEPARATOR)] = IGNORED
    truth = pad_sequence([true_probabilities(text[:-1], automaton) for text, automaton in examples], batch_first=True)
    return inputs, targets, {"truth": truth}


class Examples(Dataset[Example]):
    """One fixed example for each automaton."""

    def __init__(self, automata: Sequence[Automaton], seed: str) -> None:
        self.automata = automata
        self.seed = seed

    def __len__(self) -> int:
        return len(self.automata)

    def __getitem__(self, index: int) -> Example:
        automaton = self.automata[index]
        return automaton.write(random.Random(f"{self.seed} {index}")), automaton


class RegBench(pl.LightningDataModule):
    """`seed` picks the data, and is apart from the run's, so that runs are scored on the same test set."""

    def __init__(
        self,
        train_examples: int = 8000,
        val_examples: int = 100,
        test_examples: int = 500,
        batch_size: int = 2,
        num_workers: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.num_workers = num_workers
        automata = distinct_automata(seed)
        sizes = {"test": test_examples, "val": val_examples, "train": train_examples}
        self.splits = {
            name: Examples(list(itertools.islice(automata, size)), f"{seed} {name}") for name, size in sizes.items()
        }

    def loader(self, split: str) -> DataLoader:
        return DataLoader(
            self.splits[split],
            self.batch_size,
            shuffle=split == "train",
            num_workers=self.num_workers,
            collate_fn=collate,
        )

    def train_dataloader(self) -> DataLoader:
        return self.loader("train")

    def val_dataloader(self) -> DataLoader:
        return self.loader("val")

    def test_dataloader(self) -> DataLoader:
        return self.loader("test")

    def predict_dataloader(self) -> DataLoader:
        return self.loader("test")
