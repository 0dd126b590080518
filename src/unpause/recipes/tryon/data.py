"""The data of the warp and try-on recipes."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from torch.utils.data import DataLoader, Dataset

from unpause import Refused
from unpause.recipes.clips.files import FrameReader, as_size
from unpause.recipes.tryon.figures import Figures
from unpause.recipes.tryon.outfits import Named, Outfits, read_garments, read_people
from unpause.recipes.tryon.pairs import read_pairs

FIGURES = {"train": 100_000, "val": 64, "test": 128}
STAND_INS = 4


class TryOnData(pl.LightningDataModule):
    """
    Args:
        folder: Your own pairs, laid out as pairs.py says. Without it, drawn figures wear Fashion-MNIST's tops.
        limit_gb: The most memory that your pairs may take, at `size`.
        people, garments: `predict` dresses each in each: a folder with person/ and mask/, and a picture or a folder
            of them. For one that is not given, a few from the test set stand in.
        loose: The figures' garments hang from the shoulders. Otherwise they cling, so the pose map shows the warp.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        frames: int,
        batch_size: int,
        folder: str | None = None,
        limit_gb: float = 4,
        num_workers: int = 0,
        people: str | None = None,
        garments: str | None = None,
        loose: bool = False,
    ) -> None:
        super().__init__()
        if min(frames, batch_size) < 1:
            raise Refused("data.frames and data.batch_size must each be at least 1.")
        self.size, self.frames, self.batch_size, self.num_workers = as_size(size), frames, batch_size, num_workers
        self.folder, self.limit_gb, self.loose = folder, limit_gb, loose
        self.people, self.garments = people, garments
        self.splits: dict[str, Dataset] = {}

    def setup(self, stage: str) -> None:
        if self.splits or (stage == "predict" and self.people is not None and self.garments is not None):
            return
        if self.folder is None:
            self.splits = {name: Figures(name, n, self.frames, self.size, self.loose) for name, n in FIGURES.items()}
        else:
            self.splits = read_pairs(as_path(self.folder), self.size, self.frames, self.limit_gb)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.splits["train"], self.batch_size, shuffle=True, num_workers=self.num_workers)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.splits["val"], self.batch_size, num_workers=self.num_workers)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.splits["test"], self.batch_size, num_workers=self.num_workers)

    def predict_dataloader(self) -> DataLoader:
        reader = FrameReader(self.size, self.limit_gb)
        if self.people is None:
            people = self._from_the_test_set("person", first=0)
        else:
            people = read_people(as_path(self.people), reader)
            self._check_poses(as_path(self.people))
        if self.garments is None:
            garments = self._from_the_test_set("garment", first=1)
        else:
            garments = read_garments(as_path(self.garments), reader, like_the_figures=self.folder is None)
        return DataLoader(Outfits(people, garments, self.frames))

    def _from_the_test_set(self, noun: str, first: int) -> Named:
        """People and garments take turns, so that nobody gets their own garment while there are enough."""
        samples: Any = self.splits["test"]
        indices = dict.fromkeys(turn * len(samples) // (2 * STAND_INS) for turn in range(first, 2 * STAND_INS, 2))
        return {f"{noun}{index}": samples[index] for index in indices}

    def _check_poses(self, people: Path) -> None:
        if self.folder is not None and not as_path(self.folder).is_dir():
            return  # nothing tells what the model was trained on
        trained_with_poses = self.folder is None or (as_path(self.folder) / "pose").is_dir()
        if trained_with_poses != (people / "pose").is_dir():
            change = "with poses. Add" if trained_with_poses else "without poses. Move away"
            raise Refused(f"This model was trained {change} {people / 'pose'}, or train on pairs like these people.")
        if self.folder is None:
            warnings.warn("This model knows only drawn figures. For photos, train with data.folder.", stacklevel=1)


def as_path(name: str) -> Path:
    return Path(str(name)).expanduser()
