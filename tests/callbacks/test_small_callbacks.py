import importlib
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from support.toolkit import Net, Ramp, Twins, fitted, loader, plain_trainer
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from unpause.callbacks import EMA, GradientNorms, Guard, Media, ParameterCounts, Stages, TellEpoch
from unpause.callbacks.learning_rate import LearningRate, named_rates
from unpause.errors import Refused


class Listening(TensorDataset):
    def __init__(self):
        super().__init__(torch.zeros(4, 3))
        self.epochs, self.epoch = [], None
        self.shared_epoch = SimpleNamespace(set_value=self.epochs.append)

    def set_epoch(self, epoch):
        self.epochs.append(epoch)


class Data(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.train_dataset, self.batch_size, self.options = Listening(), 4, {"sizes": [0]}

    def train_dataloader(self):
        return DataLoader(ConcatDataset([Subset(self.train_dataset, range(4))]), self.batch_size)

    def val_dataloader(self):
        return loader(1)


def test_rate_is_logged_in_the_row_of_the_step_that_used_it():
    class Halving(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}
            ]

    rows = fitted(Halving, LearningRate(), log_every_n_steps=2).logger.rows
    assert [(row["lr"], "loss_step" in row) for row in rows if "lr" in row] == [(0.05 / 2**n, True) for n in (1, 3, 5)]


def test_rate_that_the_user_logs_wins():
    class Own(Net):
        def training_step(self, batch, batch_idx):
            self.log("lr", 7.0)
            return super().training_step(batch, batch_idx)

    for every in 1, 2:
        assert set(fitted(Own, LearningRate(), log_every_n_steps=every).logger.values("lr")) == {7.0}
    assert not fitted(Net, LearningRate(), pl.callbacks.LearningRateMonitor()).logger.values("lr")


def test_each_group_of_each_optimizer_has_a_name():
    one, two = (
        SimpleNamespace(param_groups=groups) for groups in ([{"lr": 1}], [{"lr": 2, "name": "head"}, {"lr": 3}])
    )
    assert named_rates([two]) == {"lr/head": 2, "lr/group1": 3}
    assert named_rates([one, two]) == {"lr/optimizer0": 1, "lr/optimizer1/head": 2, "lr/optimizer1/group1": 3}


def test_parameters_are_counted(capsys):
    (row, *_) = fitted(Twins, ParameterCounts(depth=1)).logger.rows
    assert row == {"params/total": 72, "params/trainable": 36, "params/frozen": 36}
    assert "  ema_net: 36 total, 0 trainable, 36 frozen" in capsys.readouterr().out


@pytest.mark.parametrize("norm", [2, 1, "inf"])
def test_gradient_norms_are_those_before_clipping(norm):
    expected = []

    class Measuring(Net):
        def on_after_backward(self):
            expected.append(torch.cat([one.grad.flatten() for one in self.parameters()]).norm(float(norm)).item())

    logger = fitted(Measuring, GradientNorms(norm, depth=2), gradient_clip_val=1e-3, log_every_n_steps=2).logger
    assert logger.values("grad_norm/total") == pytest.approx(expected[1::2])
    assert len(logger.values("grad_norm/net.0")) == 3


def test_skipped_step_has_no_gradient_norm():
    norms = fitted(partial(Net, [3]), Guard(), GradientNorms()).logger.values("grad_norm/total")
    assert len(norms) == len(set(norms)) == 5


@pytest.mark.parametrize("settings", [{}, {"call": "data.train_dataset.shared_epoch.set_value"}])
def test_dataset_is_told_its_epoch(settings):
    data = Data()
    plain_trainer(TellEpoch(**settings), max_epochs=3).fit(Ramp(), data)
    assert data.train_dataset.epochs == [0, 1, 2]


def test_epoch_can_be_stored_in_an_attribute():
    data = Data()
    plain_trainer(TellEpoch(attribute="data.train_dataset.epoch"), max_epochs=3).fit(Ramp(), data)
    assert (data.train_dataset.epoch, data.train_dataset.epochs) == (2, [])


def test_stages_take_effect_before_the_loaders_are_built():
    seen = []

    class Watching(Ramp):
        def training_step(self, batch, batch_idx):
            seen.append((self.current_epoch, len(batch[0]), self.trainer.datamodule.options["sizes"][0]))
            return super().training_step(batch, batch_idx)

    stages = [{"epochs": 1, "data.batch_size": 2, "data.options.sizes.0": 8}, {"epochs": 1, "data.batch_size": 4}]
    plain_trainer(Stages(stages), max_epochs=3).fit(Watching(), Data())
    assert seen == [(0, 2, 8), (0, 2, 8), (1, 4, 8), (2, 4, 8)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            partial(Stages, [{"epochs": 5}, {"data.batch_sise": 2}]),
            r"stage 2: data has no batch_sise\. Did you mean data\.batch_size",
        ),
        (partial(Stages, [{"epochs": 1}, {"model.global_step": 2}]), r"model\.global_step cannot be set"),
        (partial(Stages, [{"resolution": 2}]), "starts with model. or data."),
        (partial(Stages, [{"data.batch_size": 2}, {}]), "stage 1: epochs must be a whole number"),
        (partial(Stages, []), "must be a list"),
        (partial(TellEpoch, call="data.batch_size"), "is not a method"),
        (partial(GradientNorms, norm=0), "positive number"),
        (partial(ParameterCounts, depth="2"), "whole number"),
    ],
)
def test_mistakes_are_refused_before_the_first_step(make, message):
    model = Ramp()
    with pytest.raises(Refused, match=message):
        plain_trainer(make()).fit(model, Data())
    assert model.weight.item() == 0


def test_epoch_that_nobody_listens_for_is_refused():
    with pytest.raises(Refused, match="no training dataset has a set_epoch"):
        fitted(Ramp, TellEpoch())


@pytest.mark.slow
def test_optional_packages_are_imported_only_when_used():
    code = "import sys, unpause.callbacks, unpause.loggers; print({'av', 'tensorboard', 'wandb'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("kind", ["scripted", "lazy", "other namespace"])
def test_toolkit_serves_unusual_models(kind, tmp_path):
    lightning = importlib.import_module("lightning.pytorch" if kind == "other namespace" else "pytorch_lightning")
    methods = {name: value for name, value in vars(Net).items() if callable(value) and name != "__init__"}
    model = type("Model", (lightning.LightningModule,), methods)()
    vars(model).update(bad=[3], how="input", make_optimizer=torch.optim.Adam, batches=6, bad_rank=0)
    if kind == "lazy":
        model.net = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(1))
    else:
        model.net = torch.jit.script(Net().net) if kind == "scripted" else Net().net
    trainer = plain_trainer(Guard(), EMA(evaluate="both"), Media(tmp_path, every=2), lightning=lightning)
    trainer.fit(model)
    assert trainer.logger.values("guard/skipped") == [1]
    assert all(trainer.callback_metrics[name].isfinite() for name in ("val/loss", "val/ema/loss"))
    assert len(list(tmp_path.rglob("*.png"))) == 4
