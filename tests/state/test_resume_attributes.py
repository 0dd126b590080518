"""State in plain attributes, resumed from every save point."""

import collections
import random

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from support.loader_kinds import Data, Learner, shuffled
from support.sweep import assert_exact_from_every_save_point
from torch import nn
from torch.utils.data import DataLoader


class Meter:
    total = 0.0


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden, self.calls = nn.LSTM(3, 2), None, 0

    def forward(self, x):
        self.calls += 1
        output, hidden = self.cell(x, self.hidden)
        self.hidden = tuple(part.detach() for part in hidden)
        return output.sum() * self.calls


class Remembers(Learner):
    def __init__(self):
        super().__init__()
        self.recurrent, self.mean = Recurrent(), torchmetrics.MeanMetric()
        self.queue, self.array, self.recent = torch.zeros(3), np.zeros(2), collections.deque(maxlen=3)
        self.generators = {"python": random.Random(0), "numpy": np.random.default_rng(0), "torch": torch.Generator()}
        self.activation, self.warmth = torch.tanh, 1.0

    def on_train_epoch_start(self):
        self.meter = Meter()
        self.warmth *= 0.5
        if self.current_epoch == 1:
            self.activation = torch.sigmoid

    def loss(self, batch):
        return super().loss(batch) + self.activation(self.recurrent(batch)) + self.weight.sum() * self.carried(batch)

    def carried(self, batch):
        own = self.generators
        noise = own["python"].random() + own["numpy"].random() + torch.rand((), generator=own["torch"]).item()
        self.queue.mul_(0.5).add_(batch[0])
        self.array += noise
        self.recent.append(noise)
        self.mean.update(noise)
        if self.training:
            self.meter.total += noise
            noise += self.meter.total + self.trainer.datamodule.shift
        return noise + self.queue.sum() + self.array[0] + sum(self.recent) + self.mean.compute() + self.warmth


class Shifting(Data):
    shift = 0

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.shift += 1
        return batch


class Nudges(pl.Callback):
    def __init__(self):
        self.sizes = []

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.sizes.append(pl_module.weight.detach().norm())
        pl_module.weight.data += 0.01 * sum(self.sizes)


def test_attributes_of_the_model_the_datamodule_and_a_callback_come_back(tmp_path):
    run = assert_exact_from_every_save_point(tmp_path, Remembers, lambda: Shifting(shuffled), callbacks=[Nudges])
    assert torch.load(run.folder / "checkpoints" / "step-00000006.ckpt", weights_only=True)["global_step"] == 6


class Language(pl.LightningModule):
    def __init__(self, network, encode):
        super().__init__()
        self.network, self.encode = network.train(), encode

    def training_step(self, texts, batch_idx):
        tokens = torch.as_tensor(self.encode(list(texts))["input_ids"])
        self.last_output = self.network(tokens, labels=tokens, use_cache=False).loss
        self.log("loss", self.last_output, batch_size=len(texts))
        return self.last_output

    def train_dataloader(self):
        return DataLoader([f"the number is {digit}" for digit in range(4)], 2, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad])


def test_hugging_face_model_resumes_exactly(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    def model():
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        network = LlamaForCausalLM(LlamaConfig(vocab_size=128, attention_dropout=0.1, **sizes))
        return Language(network, lambda texts: {"input_ids": [list(text.encode()) for text in texts]})

    assert_exact_from_every_save_point(tmp_path, model)


@pytest.mark.slow
def test_pretrained_model_with_its_tokenizer_resumes_exactly(tmp_path):
    """It downloads distilgpt2, of 350 MB."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def model():
        network = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False)
        network.transformer.h[-1].requires_grad_(True)
        return Language(network, AutoTokenizer.from_pretrained("distilbert/distilgpt2"))

    assert_exact_from_every_save_point(tmp_path, model, steps=[1], trainer={"max_steps": 2})
