"""What the picture and video recipes do in validation and test."""

from typing import ClassVar

import pytorch_lightning as pl
from torch import Tensor
from torch.utils.data import default_collate


class Scored(pl.LightningModule):
    """Logs the mean of each of its `scores`, as val/NAME and test/NAME."""

    untrained: ClassVar[tuple[str, ...]] = ()
    """The baselines that need no network. The best of the scores NAME_BASELINE is logged as test/NAME_untrained."""
    errors: ClassVar[tuple[str, ...]] = ()
    """The scores for which lower is better."""

    def scores(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each holds one value for each clip or picture."""
        raise NotImplementedError

    def baseline_scores(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """More of them, for the test alone."""
        return {}

    def sample_of(self, split: str, count: int) -> dict[str, Tensor] | None:
        """A batch from all over that split, to fit a baseline on. The data module must have `splits`."""
        clips = getattr(getattr(self.trainer, "datamodule", None), "splits", {}).get(split)
        if clips is None:
            return None
        # A stride that is prime, so that it does not fall in step with data that repeats.
        batch = default_collate([clips[7919 * turn % len(clips)] for turn in range(min(count, len(clips)))])
        return {name: value.to(self.device) for name, value in batch.items()}

    def validation_step(self, batch: dict[str, Tensor], index: int) -> None:
        self._log_scores(self.scores(batch), "val")

    def test_step(self, batch: dict[str, Tensor], index: int) -> None:
        self._log_scores(self.scores(batch) | self.baseline_scores(batch), "test")

    def on_test_epoch_end(self) -> None:
        means = dict(self.trainer.callback_metrics)
        for name in means:
            rivals = [means[key].item() for kind in self.untrained if (key := f"{name}_{kind}") in means]
            if rivals and name.startswith("test/"):
                best = min if name.removeprefix("test/") in self.errors else max
                self.log(f"{name}_untrained", best(rivals), sync_dist=True)

    def _log_scores(self, scores: dict[str, Tensor], split: str) -> None:
        for name, values in scores.items():
            self.log(f"{split}/{name}", values.mean(), batch_size=len(values), sync_dist=True)
