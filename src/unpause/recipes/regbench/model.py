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
from unpause.recipes.regbench.backbones import Block, Chain, NgramHead, NgramHeads, Transformer
from unpause.recipes.regbench.data import IGNORED, PAD, decode
from unpause.recipes.regbench.picture import draw_predictions
from unpause.recipes.regbench.published import make_like_gpt2, published_optimizer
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
        ngram_heads: Sequence[int] = (),
        ngram_after: int = 0,
        as_published: bool = False,
        starts_after_separator: bool = False,
    ) -> None:
        backbones = {
            "ngram": lambda layers: NgramHeads(width, range(1, layers + 1), expansion, dropout),
            "transformer": lambda layers: Transformer(width, layers, heads, expansion, dropout),
            "lstm": lambda layers: nn.LSTM(width, width, layers, batch_first=True, dropout=dropout),
        }
        if backbone not in backbones:
            raise Refused(f"model.backbone is {backbone!r}. Choose one of {', '.join(backbones)}.")
        check_ngram_heads(ngram_heads, ngram_after, depth)
        encoder = nn.Embedding(len(VOCABULARY), width)
        if ngram_heads and backbone == "lstm":  # its layers are one module, so it is built in two halves
            halves = [[backbones[backbone](layers)] if layers else [] for layers in (ngram_after, depth - ngram_after)]
            network: Any = Chain([*halves[0], NgramHeads(width, ngram_heads, expansion, dropout), *halves[1]])
        else:
            network = backbones[backbone](depth)
            for place, order in enumerate(ngram_heads, ngram_after):
                network.layers.insert(place, Block(NgramHead(width, order), width, expansion, dropout))
        super().__init__(
            encoder=encoder,
            backbone=network,
            decoder=nn.Linear(width, len(VOCABULARY)),
            task=NextLetter(),
            learning_rate=learning_rate,
        )
        self.save_hyperparameters()
        for head in self.modules():
            if starts_after_separator and isinstance(head, NgramHead):
                head.start = VOCABULARY.index(SEPARATOR)
        if as_published and backbone != "lstm":
            make_like_gpt2(self, dropout)

    def configure_optimizers(self) -> Any:
        rate, decay = self.learning_rate, self.hparams["weight_decay"]
        steps = int(self.trainer.estimated_stepping_batches)
        course = round(self.hparams["warmup"] * steps), steps, self.hparams["final_rate"]
        if self.hparams["as_published"]:
            optimizer, schedule = published_optimizer(self, rate, decay, *course)
        else:
            optimizer = torch.optim.AdamW(parameter_groups(self, lr=rate, weight_decay=decay), betas=(0.9, 0.95))
            schedule = warmup_cosine(optimizer, *course)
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


def check_ngram_heads(orders: Sequence[int], after: int, depth: int) -> None:
    if not isinstance(orders, Sequence) or not all(isinstance(order, int) and order >= 0 for order in orders):
        raise Refused(f"model.ngram_heads is {orders!r}. Give a list of orders from 0 up: 'model.ngram_heads=[1,2,3]'.")
    if not isinstance(after, int) or not 0 <= after <= depth:
        raise Refused(f"model.ngram_after is {after!r}. It counts layers, from 0 to model.depth ({depth}).")
    if after and not orders:
        raise Refused("model.ngram_after has no heads to place. Add 'model.ngram_heads=[1,2,3]'.")
