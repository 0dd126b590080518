"""A language model for RegBench, built on `unpause.sequence`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import nn

from unpause import Refused
from unpause.optim import parameter_groups, warmup_cosine
from unpause.recipes.regbench.automata import SEPARATOR, VOCABULARY
from unpause.recipes.regbench.backbones import NgramHeads, Transformer
from unpause.recipes.regbench.data import IGNORED, PAD, decode
from unpause.recipes.regbench.picture import draw_predictions
from unpause.recipes.regbench.task import NextLetter, baseline_probabilities
from unpause.sequence import SequenceModel


class InContextLearner(SequenceModel):
    """regbench.yaml explains the settings."""

    def __init__(
        self,
        backbone: str = "ngram",
        width: int = 64,
        depth: int = 3,
        heads: int = 2,
        expansion: int = 2,
        dropout: float = 0.0,
        learning_rate: float = 5e-3,
        weight_decay: float = 0.01,
        warmup: float = 0.02,
        final_rate: float = 0.0,
    ) -> None:
        backbones = {
            "ngram": lambda: NgramHeads(width, range(1, depth + 1), expansion, dropout),
            "transformer": lambda: Transformer(width, depth, heads, expansion, dropout),
            "lstm": lambda: nn.LSTM(width, width, depth, batch_first=True, dropout=dropout),
        }
        if backbone not in backbones:
            raise Refused(f"model.backbone is {backbone!r}. Choose one of {', '.join(backbones)}.")
        super().__init__(
            encoder=nn.Embedding(len(VOCABULARY), width),
            backbone=backbones[backbone](),
            decoder=nn.Linear(width, len(VOCABULARY)),
            task=NextLetter(),
            learning_rate=learning_rate,
        )
        self.save_hyperparameters()

    def configure_optimizers(self) -> Any:
        groups = parameter_groups(self, lr=self.learning_rate, weight_decay=self.hparams["weight_decay"])
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = warmup_cosine(optimizer, round(self.hparams["warmup"] * steps), steps, self.hparams["final_rate"])
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_test_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Writes each example's inputs, targets and predictions as a line of a table, one file for each rank."""
        path = Path(self.trainer.default_root_dir, "generations", f"test-{self.global_rank}.tsv")
        if batch_idx == 0:
            path.parent.mkdir(exist_ok=True)
            path.write_text("input\ttarget\tprediction\n")
        separator = VOCABULARY.index(SEPARATOR)
        with path.open("a") as table:
            for inputs, targets, logits in zip(batch[0], batch[1], outputs["outputs"], strict=True):
                columns = [
                    inputs,
                    *(row.masked_fill(targets == IGNORED, separator) for row in (targets, logits.argmax(-1))),
                ]
                print(*(decode(column[inputs != PAD]) for column in columns), sep="\t", file=table)

    def log_images(self, batch: Sequence[Any], split: str) -> dict[str, Image]:
        all_inputs, _, extras = batch
        inputs = all_inputs[:1, : (all_inputs[0] != PAD).sum()]
        panels = {
            "The automaton": extras["truth"][0, : inputs.shape[1]],
            "The model": self(inputs)[0][0].float().softmax(-1),
            "The 3-gram baseline": baseline_probabilities(inputs)[0],
        }
        return {"next_letter": draw_predictions(decode(inputs[0]), panels)}
