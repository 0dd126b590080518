"""Data for support.models.Model that the command line can name."""

import os
import random
import time
from pathlib import Path

import torch
from support import models
from torch.utils.data import DataLoader, IterableDataset


class Started(models.Data):
    def __init__(self, context: str):
        super().__init__()
        self.context = context

    def train_dataloader(self):
        settings = {"num_workers": 1, "multiprocessing_context": self.context, "persistent_workers": True}
        return DataLoader(models.Items(self.size), self.batch_size, shuffle=True, **settings)


class StuckItems(models.Items):
    def __getitem__(self, index):
        Path("stuck").write_text(str(os.getpid()))
        time.sleep(600)


class Stuck(models.Data):
    def train_dataloader(self):
        return DataLoader(StuckItems(4), num_workers=1)


class Part(IterableDataset):
    def __init__(self, rank):
        self.ids = list(range(100 * rank, 100 * rank + 6 + 3 * rank))

    def __iter__(self):
        return map(models.Items(0).__getitem__, random.sample(self.ids, len(self.ids)))


class Uneven(models.Data):
    """The first rank has 3 batches, and the others more."""

    def train_dataloader(self):
        return DataLoader(Part(self.trainer.global_rank), 2)


class Unseeded(models.Data):
    def train_dataloader(self):
        generator = torch.Generator()
        generator.seed()
        return DataLoader(models.Items(self.size), self.batch_size, shuffle=True, generator=generator)

    def val_dataloader(self):
        return DataLoader(models.Items(7), 2)
