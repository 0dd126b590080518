"""Points on intertwined spirals, labelled by their arm."""

import math

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset


def spirals(count: int, arms: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(arms, (count,), generator=generator)
    radius = 0.1 + 0.9 * torch.rand(count, generator=generator)
    angle = 2 * math.pi * (radius + labels / arms) + 0.3 * torch.randn(count, generator=generator)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels)


class Spirals(pl.LightningDataModule):
    def __init__(self, arms: int = 3, batch_size: int = 64) -> None:
        super().__init__()
        self.arms = arms
        self.batch_size = batch_size

    def train_dataloader(self) -> DataLoader:
        return DataLoader(spirals(4096, self.arms, seed=0), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(spirals(512, self.arms, seed=1), self.batch_size)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(spirals(512, self.arms, seed=2), self.batch_size)
