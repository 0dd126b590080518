"""What the compat section sets on the model and the Trainer."""

import importlib

import pytest
import torch

from unpause import compat
from unpause.compat.stand_ins import DataModuleFromConfig
from unpause.config.schema import Config
from unpause.errors import Refused

pytestmark = pytest.mark.filterwarnings("ignore")


def fit(tmp_path, name="pytorch_lightning", accumulation=1, **sections):
    lightning = importlib.import_module(name)

    class Model(lightning.LightningModule):
        monitor = "loss"

        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch, batch_idx):
            self.log("loss", 1.0, batch_size=1)
            return -self.weight.sum()

    settings = {"optimizer": {"_target_": "torch.optim.SGD", "lr": 1.0}, **sections.pop("compat")}
    config = Config(model={}, compat=settings, **sections)
    model, data = Model(), DataModuleFromConfig(batch_size=2, num_workers=0, train=torch.zeros(12))
    quiet = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(**quiet, max_epochs=3, accumulate_grad_batches=accumulation, default_root_dir=tmp_path)
    with compat.prepare(config):
        compat.adapt(model, data, trainer, config)
        trainer.fit(model, data)
    return model, config


@pytest.mark.parametrize("name", ["pytorch_lightning", "lightning.pytorch"])
def test_model_gets_the_attributes_that_its_script_set(tmp_path, name):
    attributes = {"model_attributes": {"per_epoch": "steps_per_epoch", "source": "data"}}
    settings = {**attributes, "trainer_attributes": {"logdir": "run_dir"}, "model_monitor": True}
    model, config = fit(tmp_path, name, compat=settings, lr={"base": 1.0, "accumulation": 2})
    assert (model.per_epoch, model.source, model.trainer.logdir) == (3, model.trainer.datamodule, str(tmp_path))
    assert compat.with_model_monitor(config, model).checkpoint.monitor == "loss"


def test_steps_per_epoch_count_both_factors_of_the_accumulation(tmp_path):
    settings = {"model_attributes": {"per_epoch": "steps_per_epoch"}}
    model, _ = fit(tmp_path, accumulation=2, compat=settings, lr={"base": 1.0, "accumulation": 3})
    assert model.per_epoch == 1


def test_optimizer_and_plateau_scheduler_come_from_the_config(tmp_path):
    plateau = {"_target_": "lightning.pytorch.cli.ReduceLROnPlateau", "monitor": "loss", "patience": 0, "factor": 0.5}
    model, _ = fit(tmp_path, compat={"lr_scheduler": plateau})
    assert model.weight.item() == 6 + 6 + 3


def test_mistyped_optimizer_key_is_refused(tmp_path):
    with pytest.raises(Refused, match="momentum"):
        fit(tmp_path, compat={"optimizer": {"_target_": "torch.optim.SGD", "momentun": 0.9}})


def test_hydra_answers_while_the_run_lasts(tmp_path, monkeypatch):
    from hydra.core.hydra_config import HydraConfig
    from hydra.utils import get_original_cwd

    monkeypatch.chdir(tmp_path)
    with compat.prepare(Config(model={}, compat={"hydra_runtime": True})):
        assert get_original_cwd() == str(tmp_path)
    assert not HydraConfig.initialized()
