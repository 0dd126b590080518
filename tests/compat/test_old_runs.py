"""Old configs, models and run folders through the real engine."""

import os

import pytest
import pytorch_lightning as pl
import torch
from omegaconf import OmegaConf
from support.sweep import assert_exact_from_every_save_point
from torch.utils.data import DataLoader

import unpause
from unpause import compat
from unpause.config.old_runs import old_checkpoint, old_config_files
from unpause.config.request import Destination, LoadedConfig, Request
from unpause.config.schema import Config
from unpause.errors import Refused
from unpause.runs.folder import RunFolder

MODEL = """
import importlib, os
import torch
from torch import nn
from main import instantiate_from_config

lightning = importlib.import_module(os.environ.get("LIGHTNING", "pytorch_lightning"))


class Noise:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.randn(4) + index


class Gan(lightning.LightningModule):
    def __init__(self, critic_config):
        super().__init__()
        self.maker = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 4))
        self.critic = instantiate_from_config(critic_config)
        self.shift = 0.0

    def training_step(self, batch, batch_idx, optimizer_idx):
        verdict = self.critic(self.maker(batch) + self.shift)
        return (verdict - optimizer_idx).square().mean()

    def training_epoch_end(self, outputs):
        self.shift = sum(output["loss"] for each in outputs for output in each).tanh().item()
        self.log("shift", self.shift, sync_dist=True)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), self.learning_rate) for part in (self.maker, self.critic)], []
"""
SCORING = """
    def test_step(self, batch, batch_idx):
        self.log("bias", self.critic.bias.sum())
"""
PROJECT = """
model:
  base_learning_rate: 0.01
  target: old_gan.Gan
  params: {critic_config: {target: torch.nn.Linear, params: {in_features: 4, out_features: 1}}}
data:
  target: main.DataModuleFromConfig
  params: {batch_size: 2, num_workers: 0, train: {target: old_gan.Noise}}
"""
LIGHTNING = "lightning: {trainer: {max_epochs: 2, gpus: 0, weights_summary: null}}\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "old_gan.py").write_text(MODEL)
    (tmp_path / "old.yaml").write_text(PROJECT + LIGHTNING)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.fixture
def old_run(project):
    """The folder that a script leaves after one of its two epochs."""
    folder = project / "logs" / "2021-01-01T00-00-00_old"
    (folder / "configs").mkdir(parents=True)
    (folder / "configs" / "2021-01-01T00-00-00-project.yaml").write_text(PROJECT)
    (folder / "configs" / "2021-01-01T00-00-00-lightning.yaml").write_text(LIGHTNING)
    config = Config(model={})
    with compat.prepare(config):
        from old_gan import Gan, Noise

        model = Gan(OmegaConf.create(PROJECT).model.params.critic_config)
        model.learning_rate = 0.01
        model.hparams = OmegaConf.create({"needs": "unpickling"})
        saver = pl.callbacks.ModelCheckpoint(folder / "checkpoints", save_last=True)
        trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=[saver])
        compat.adapt(model, None, trainer, config)
        trainer.fit(model, DataLoader(Noise(), batch_size=2))
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("accumulation", [1, 2])
def test_old_model_resumes_exactly_with_its_gathered_outputs(project, accumulation):
    written = OmegaConf.to_container(OmegaConf.create(PROJECT))
    model, data = ({"_target_": node["target"], **node["params"]} for node in written.values())
    trainer = {"accumulate_grad_batches": accumulation, "limit_train_batches": 4}
    assert_exact_from_every_save_point(project, model, data, lr={"base": 0.01}, trainer=trainer)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pytorch_lightning", "lightning.pytorch"])
def test_old_model_resumes_exactly_on_three_ranks(lab, project, name):
    from support.sweep import copy_as_killed_after

    command = ("train", "-b", "old.yaml", "trainer.devices=3", "checkpoint.every=1", "checkpoint.keep=9", "--run-dir")
    assert lab.run(*command, "straight", ranks=3, LIGHTNING=name).count("take turns") == 1
    copy_as_killed_after(project / "straight", 3, project / "resumed")
    assert "step 3: exact" in lab.run(*command, "resumed", ranks=3, LIGHTNING=name)
    lab.assert_same("straight", "resumed")


@pytest.mark.filterwarnings("ignore")
def test_old_run_continues_with_its_optimizer_and_step_and_stays_untouched(lab, old_run):
    before = contents(old_run)
    assert "step 6: not exact" in lab.run("train", "-r", old_run)
    (successor,) = (lab.folder / "runs").iterdir()
    saved = lab.checkpoint(successor)
    assert saved["global_step"] == 12
    assert [state["state"][0]["step"] for state in saved["optimizer_states"]] == [12, 12]
    assert "finished" in lab.run("train", "-r", old_run).lower()
    assert contents(old_run) == before


@pytest.mark.filterwarnings("ignore")
def test_old_run_is_tested_on_its_weights_without_being_continued(lab, old_run):
    (lab.folder / "old_gan.py").write_text(MODEL + SCORING)
    lab.run("train", "-r", old_run, "-t", "false", "data.params.test.target=old_gan.Noise", "-n", "scored")
    weights = torch.load(old_run / "checkpoints" / "last.ckpt", weights_only=False)["state_dict"]
    assert lab.metrics("runs/scored")[-1]["bias"] == pytest.approx(weights["critic.bias"].item())


class Counter(pl.LightningModule):
    """Its weight counts the steps."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch, batch_idx):
        return -self.weight.sum()

    def validation_step(self, batch, batch_idx):
        pass

    def train_dataloader(self):
        return DataLoader(range(8))

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def without_loops(checkpoint):
    """As Lightning wrote it before 1.6, with the epoch to run next."""
    del checkpoint["loops"]
    return checkpoint | {"epoch": checkpoint["epoch"] + 1, "pytorch-lightning_version": "1.0.8"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("saving", "step", "edit"),
    [
        ({"every_n_train_steps": 3}, 3, None),
        ({"every_n_train_steps": 3}, 6, None),
        ({"every_n_train_steps": 4}, 4, None),
        ({"save_on_train_epoch_end": False}, 4, None),
        ({"save_on_train_epoch_end": True}, 8, None),
        ({"save_on_train_epoch_end": True}, 4, without_loops),
    ],
)
def test_stock_checkpoint_continues_with_no_step_lost_or_repeated(tmp_path, saving, step, edit):
    settings = {"accelerator": "cpu", "max_epochs": 3, "accumulate_grad_batches": 2}
    saver = pl.callbacks.ModelCheckpoint(tmp_path / "old", "{step}", save_top_k=-1, **saving)
    pl.Trainer(**settings, logger=False, callbacks=[saver]).fit(Counter())
    path = tmp_path / "old" / f"step={step}.ckpt"
    if edit:
        torch.save(edit(torch.load(path)), path, _use_new_zipfile_serialization=False)
    destination = Destination(run_dir=str(tmp_path / "new"), resume=str(path))
    compat.continue_foreign(Request(LoadedConfig(Config(model={}), {}), destination))
    run = unpause.fit(Counter, run_dir=tmp_path / "new", trainer=settings)
    assert RunFolder(run.folder).read_record().launches[-1].first_step == step
    assert (run.step, run.model.weight.item()) == (12, 12)


def test_file_with_weights_alone_is_refused_with_a_pointer(lab, project):
    torch.save({"state_dict": {}}, project / "weights.ckpt")
    assert "init.from" in lab.run("train", "-b", "old.yaml", "-r", "weights.ckpt", expect=2)
    assert not (project / "runs").exists()


def test_newest_last_checkpoint_and_configs_in_order_of_launch_are_taken(tmp_path):
    names = ["2-lightning.yaml", "1-project.yaml", "last.ckpt", "last-v1.ckpt", "epoch=9.ckpt"]
    for age, name in enumerate(names):
        path = tmp_path / ("configs" if name.endswith("yaml") else "checkpoints") / name
        path.parent.mkdir(exist_ok=True)
        path.touch()
        os.utime(path, (age, age))
    assert old_checkpoint(str(tmp_path)).name == "last-v1.ckpt"
    assert [path.name for path in old_config_files(str(path))] == ["1-project.yaml", "2-lightning.yaml"]
    with pytest.raises(Refused, match="nothing to continue"):
        old_checkpoint(str(tmp_path / "configs"))
