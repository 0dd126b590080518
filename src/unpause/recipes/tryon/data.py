"""The data of the warp and try-on recipes."""

from collections.abc import Sequence
from pathlib import Path

import pytorch_lightning as pl
from torch.utils.data import DataLoader, Dataset

from unpause import Refused
from unpause.recipes.clips.files import as_size
from unpause.recipes.tryon.figures import Figures
from unpause.recipes.tryon.pairs import read_pairs

FIGURES = {"train": 100_000, "val": 64, "test": 128}


class TryOnData(pl.LightningDataModule):
    """
    Args:
        folder: Your own pairs, laid out as pairs.py says. Without it, drawn figures wear Fashion-MNIST's tops.
        limit_gb: The most memory that your pairs may take, at `size`.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        frames: int,
        batch_size: int,
        folder: str | None = None,
        limit_gb: float = 4,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        if min(frames, batch_size) < 1:
            raise Refused("data.frames and data.batch_size must each be at least 1.")
        self.size, self.frames, self.batch_size, self.num_workers = as_size(size), frames, batch_size, num_workers
        self.folder, self.limit_gb = folder, limit_gb
        self.splits: dict[str, Dataset] = {}

    def setup(self, stage: str) -> None:
        if self.splits:
            return
        if self.folder is None:
            self.splits = {split: Figures(split, count, self.frames, self.size) for split, count in FIGURES.items()}
        else:
            self.splits = read_pairs(Path(str(self.folder)).expanduser(), self.size, self.frames, self.limit_gb)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.splits["train"], self.batch_size, shuffle=True, num_workers=self.num_workers)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.splits["val"], self.batch_size, num_workers=self.num_workers)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.splits["test"], self.batch_size, num_workers=self.num_workers)
