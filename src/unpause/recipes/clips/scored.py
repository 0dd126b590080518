"""What the picture and video recipes do in validation and test."""

import pytorch_lightning as pl
from torch import Tensor


class Scored(pl.LightningModule):
    """Logs the mean of each of its `scores`, as val/NAME and test/NAME."""

    def scores(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each holds one value for each clip or picture."""
        raise NotImplementedError

    def validation_step(self, batch: dict[str, Tensor], index: int) -> None:
        self._log_scores(batch, "val")

    def test_step(self, batch: dict[str, Tensor], index: int) -> None:
        self._log_scores(batch, "test")

    def _log_scores(self, batch: dict[str, Tensor], split: str) -> None:
        for name, values in self.scores(batch).items():
            self.log(f"{split}/{name}", values.mean(), batch_size=len(values), sync_dist=True)
