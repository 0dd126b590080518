"""An ordinary LightningModule. It needs no code for checkpoints or resuming."""

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]


class Classifier(pl.LightningModule):
    def __init__(self, classes: int = 3, width: int = 64, learning_rate: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.learning_rate = learning_rate
        self.layers = nn.Sequential(
            nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, classes)
        )

    def forward(self, points: Tensor) -> Tensor:
        return self.layers(points)

    def score(self, batch: Batch, split: str) -> Tensor:
        points, labels = batch
        logits = self(points)
        loss = nn.functional.cross_entropy(logits, labels)
        accuracy = (logits.argmax(dim=1) == labels).float().mean()
        self.log_dict({f"{split}/loss": loss, f"{split}/accuracy": accuracy}, prog_bar=True, sync_dist=split != "train")
        return loss

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        return self.score(batch, "train")

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        self.score(batch, "val")

    def test_step(self, batch: Batch, batch_index: int) -> None:
        self.score(batch, "test")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.learning_rate)

    def log_images(self, batch: Batch, split: str) -> dict[str, Tensor]:
        """Optional: the `media` section saves what this returns. Here, the class of each point in the plane."""
        axis = torch.linspace(-1, 1, 192, device=self.device)
        plane = torch.stack(torch.meshgrid(axis, -axis, indexing="xy"), dim=-1)
        return {"classes": self(plane).argmax(dim=-1).float()}
