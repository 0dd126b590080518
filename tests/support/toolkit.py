"""Small models for the tests of callbacks and loggers, and a plain Trainer to run them."""

import copy
from unittest import mock

import pytorch_lightning as pl
import torch
from support import models
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

NAN = float("nan")


class Rows(pl.loggers.Logger):
    name, version = "rows", ""

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append(dict(metrics))

    def values(self, name):
        return [row[name] for row in self.rows if name in row]


def loader(batches=6):
    x = torch.randn(batches * 4, 3, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(x), 4)


class Net(pl.LightningModule):
    """`bad` lists the batches, counted from 1, whose input, loss or gradient is spoilt (`how`)."""

    def __init__(self, bad=(), how="input", optimizer=torch.optim.AdamW, batches=6, bad_rank=0):
        super().__init__()
        self.bad, self.how, self.make_optimizer, self.batches, self.bad_rank = bad, how, optimizer, batches, bad_rank
        self.net = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))

    def spoils(self, how):
        is_bad = self.trainer.fit_loop.total_batch_idx + 1 in self.bad and self.global_rank == self.bad_rank
        return is_bad and how == self.how

    def loss(self, x):
        output = self.net(x * NAN if self.spoils("input") else x * 1e30 if self.spoils("huge") else x)
        loss = (output - 1).pow(2).mean()
        if self.spoils("gradient"):
            loss = loss + (self.net[2].weight[0, 0] * 0).sqrt()
        if self.spoils("loss"):
            loss = loss + output[:0].mean()  # NaN, with finite gradients
        return loss

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch[0])
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=4)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", (self.net(batch[0]) - 1).pow(2).mean(), batch_size=4, sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test/loss", (self.net(batch[0]) - 1).pow(2).mean(), batch_size=4, sync_dist=True)

    def train_dataloader(self):
        return loader(self.batches)

    def val_dataloader(self):
        return loader(2)

    test_dataloader = val_dataloader

    def configure_optimizers(self):
        return self.make_optimizer(self.net.parameters(), lr=0.05)

    def log_images(self, batch, split):
        return {"noise": torch.rand(2, 3, 4, 4) + self.net(batch[0]).mean()}


class Twins(Net):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.ema_net = copy.deepcopy(self.net).requires_grad_(False)


class Ramp(pl.LightningModule):
    """Its one weight rises by 1 at each step."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def training_step(self, batch, batch_idx):
        return -self.weight.sum()

    def validation_step(self, batch, batch_idx):
        self.log("val/weight", self.weight.sum(), batch_size=1)

    def test_step(self, batch, batch_idx):
        self.log("test/weight", self.weight.sum(), batch_size=1)

    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader(1)

    test_dataloader = val_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], 1.0)


class Weights(pl.Callback):
    """The model's state before training and after each batch."""

    def on_train_start(self, trainer, module):
        self.states = [copy.deepcopy(module.state_dict())]

    def on_train_batch_end(self, trainer, module, *_):
        self.states.append(copy.deepcopy(module.state_dict()))

    def unchanged(self, key="net.2.bias"):
        """The batches that left this entry as it was."""
        return [at for at in range(1, len(self.states)) if torch.equal(self.states[at][key], self.states[at - 1][key])]


def plain_trainer(*callbacks, lightning=pl, **settings):
    defaults = {
        "max_epochs": 1,
        "accelerator": "cpu",
        "logger": Rows(),
        "log_every_n_steps": 1,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(callbacks=list(callbacks), **defaults | settings)


def fitted(make_model, *callbacks, **settings):
    """The Trainer, after it has fitted a model built from a fixed seed."""
    torch.manual_seed(0)
    trainer = plain_trainer(*callbacks, **settings)
    trainer.fit(make_model())
    return trainer


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


class Eventful(models.Model):
    """Steps 3 and 4 are bad, each in its own way and on the last rank only. It draws pictures, and has a twin."""

    def __init__(self):
        super().__init__()
        self.twin = copy.deepcopy(self.net).requires_grad_(False)
        self.gain = 1.0

    def loss(self, batch):
        ids, x, y = batch
        is_last_rank = self.training and self.global_rank == self.trainer.world_size - 1
        step = self.global_step + 1 if is_last_rank else None
        loss = super().loss((ids, x * NAN if step == 3 else x * self.gain, y))
        return loss + self.net[0].weight.new_empty(0).mean() if step == 4 else loss

    def log_images(self, batch, split):
        seen = self.all_gather(self.net(batch[1]).mean()).mean()
        return {"noise": torch.rand(2, 3, 4, 4) * seen, "clip": torch.rand(1, 3, 2, 4, 4), "words": ["*one*", "two"]}


class Sharded(Eventful):
    def configure_model(self):
        from torch.distributed.fsdp import FSDPModule, fully_shard

        if not isinstance(self.net, FSDPModule):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        ids, x, y = batch
        is_bad = self.training and (self.global_rank, self.global_step) == (self.trainer.world_size - 1, 2)
        return models.Model.loss(self, (ids, x * NAN if is_bad else x, y))


class Writing(Eventful):
    """Uses its logger directly, on an axis of its own."""

    def on_train_batch_end(self, *_):
        assert isinstance(self.logger, pl.loggers.TensorBoardLogger | pl.loggers.WandbLogger)
        assert self.logger.save_dir == self.trainer.default_root_dir
        if isinstance(self.logger, pl.loggers.TensorBoardLogger):
            self.logger.experiment.add_scalar("own", 1.0, 100 * self.global_step)
        else:
            self.logger.experiment.log({"own": 1.0})


class Shifting(models.Data):
    """Its samples depend on the epoch that the dataset was told."""

    class Items(models.Items):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            index, x, y = super().__getitem__(index)
            return index, x + self.epoch, y

    def train_dataloader(self):
        return DataLoader(self.Items(self.size), self.batch_size, shuffle=True)


class Collectives(pl.Callback):
    """Prints how many small all-reduces the first training batch takes, besides DDP's own."""

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 0:
            self._spy = mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce)
            self._calls = self._spy.start()

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 1:
            self._spy.stop()
            print(f"all-reduces in a step: {self._calls.call_count}.")
            del self._spy, self._calls
