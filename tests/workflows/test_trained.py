import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from support import evaluated, models
from support.lab import Lab
from support.sweep import TRAINER, assert_exact_from_every_save_point

import unpause


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("first"))
    lab.train("run", "model._target_=support.evaluated.Stateful", "ema.decay=0.5")
    return lab


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def test_loaded_model_is_the_trained_one_and_draws_no_random_numbers(first):
    before = torch.get_rng_state()
    model = unpause.load_model(first.folder / "run")
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(model.state_dict(), first.checkpoint("run")["state_dict"])
    assert (model.warmth, model.drift.item(), model.note, model.training) == (12, 6, 7, False)


def test_model_and_weights_come_from_the_chosen_checkpoint(first):
    stored = first.checkpoint("run", "step-00000010.ckpt")
    averaged = stored["state_dict"] | stored["ema_state_dict"]
    assert_same(unpause.load_model(first.folder / "run", checkpoint=10, ema=True).state_dict(), averaged)
    assert_same(unpause.load_weights(first.folder / "run", checkpoint=10, ema=True), averaged)


def test_model_that_is_built_without_memory_takes_the_files_tensors(tmp_path):
    (tmp_path / "resolved.yaml").write_text("model: {_target_: support.evaluated.Hollow}")
    save_file({"weight": torch.ones(1)}, tmp_path / "weights.safetensors")
    assert unpause.load_model(tmp_path, checkpoint=tmp_path / "weights.safetensors").weight.item() == 1


def test_model_that_makes_its_layers_in_setup_loads(lab):
    lab.train("run", "model._target_=support.evaluated.Late")
    assert_same(unpause.load_model(lab.folder / "run").state_dict(), lab.checkpoint("run")["state_dict"])


@pytest.mark.slow
def test_second_stage_holds_the_first_and_resumes_exactly(lab, first):
    settings = ("model._target_=support.evaluated.SecondStage", f"model.first={first.folder / 'run'}")
    lab.train("straight", *settings)
    lab.train("stopped", *settings, stop="KILL@7", expect=None)
    lab.train("stopped", *settings)
    lab.assert_same("straight", "stopped")
    weights = lab.checkpoint("stopped")["state_dict"]
    assert torch.equal(weights["first.net.0.weight"], first.checkpoint("run")["state_dict"]["net.0.weight"])


def test_resume_needs_no_starting_file_and_frozen_weights_never_move(lab, first):
    shutil.copytree(first.folder / "run", lab.folder / "first", symlinks=True)
    settings = ("init.from=first", "init.freeze=net.0")
    assert "first/checkpoints/final.ckpt" in lab.train("straight", *settings)
    lab.train("stopped", *settings, stop="KILL@7", expect=None)
    shutil.rmtree(lab.folder / "first")
    assert ": exact" in lab.train("stopped", *settings)
    lab.assert_same("straight", "stopped")
    start, end = first.checkpoint("run")["state_dict"], lab.checkpoint("stopped")["state_dict"]
    assert torch.equal(end["net.0.weight"], start["net.0.weight"])
    assert not torch.equal(end["net.3.weight"], start["net.3.weight"])


def test_frozen_weights_that_checkpoints_leave_out_come_from_init_at_every_launch(lab):
    base = {"net.0.weight": torch.randn(8, 4), "net.0.bias": torch.randn(8)}
    save_file(base, lab.folder / "base.safetensors")
    settings = ("model._target_=support.evaluated.Adapter", "init={from: base.safetensors, freeze: net.0}")
    lab.train("straight", *settings, "stages=[fit,test]")
    lab.train("stopped", *settings, "stages=[fit,test]", stop="TERM@7", expect=75)
    (lab.folder / "base.safetensors").rename(lab.folder / "moved")
    assert "Put back the file" in lab.train("stopped", *settings, "stages=[fit,test]", expect=2)
    save_file({key: value + 1 for key, value in base.items()}, lab.folder / "base.safetensors")
    assert "holds other weights now" in lab.train("stopped", *settings, "stages=[fit,test]", expect=2)
    (lab.folder / "moved").replace(lab.folder / "base.safetensors")
    lab.train("stopped", *settings, "stages=[fit,test]")
    lab.assert_same("straight", "stopped")

    save_file(lab.checkpoint("straight")["state_dict"], lab.folder / "adapter.safetensors")
    for which in "last", "adapter.safetensors":
        assert "lacks" not in lab.run("test", "straight", "--checkpoint", which)
    scores = [json.loads(file.read_text())["metrics"] for file in lab.folder.glob("straight/evaluations/*/*.json")]
    assert scores == [{"test/loss": lab.metrics("straight")[-1]["test/loss"]}] * 2


def test_finished_run_comes_back_as_it_ended(tmp_path):
    class Hooked(evaluated.Stateful):
        def on_fit_start(self):
            self.net[0].reset_parameters()
            self.register_buffer("made", torch.rand(1), persistent=False)

        def load_state_dict(self, weights, strict=True):
            super().load_state_dict(weights, strict)

        def loss(self, batch):
            return self.net(batch[1].double()).square().mean()

    trainer = TRAINER | {"precision": "64-true"}
    ended, again = (unpause.fit(Hooked, models.Data, run_dir=tmp_path, trainer=trainer).model for _ in range(2))
    assert_same(again.state_dict(), ended.state_dict())
    assert_same(again.named_buffers(), ended.named_buffers())
    assert (again.warmth, again.note, again.global_step) == (8, 7, 8)


@pytest.mark.slow
def test_sharded_model_without_memory_starts_from_the_file(lab):
    weights = torch.nn.ModuleDict({"net": torch.nn.Linear(4, 2), "late": torch.nn.Linear(2, 2)}).state_dict()
    save_file(weights, lab.folder / "base.safetensors")
    target = "pytorch_lightning.strategies.ModelParallelStrategy"
    strategy = f"trainer.strategy={{_target_: {target}, data_parallel_size: 2, tensor_parallel_size: 1}}"
    init = "init={from: base.safetensors, freeze: late}"
    output = lab.train("run", "model._target_=support.evaluated.OnMeta", strategy, "trainer.devices=2", init, ranks=2)
    assert "Frozen: 6 of 16" in output
    assert_same(unpause.load_weights(lab.folder / "run"), weights)


@pytest.mark.slow
def test_starting_weights_groups_and_schedule_are_exact_from_every_save_point(tmp_path, first):
    from unpause.optim import parameter_groups, warmup_cosine

    class Scheduled(models.Model):
        def configure_optimizers(self):
            groups = parameter_groups(self, lr=0.01, weight_decay=0.1, layer_decay=0.5, layers=self.net)
            optimizer = torch.optim.AdamW(groups)
            return [optimizer], [{"scheduler": warmup_cosine(optimizer, 3, 8), "interval": "step"}]

    init = {"from": str(first.folder / "run"), "ema": True, "freeze": "*.0.bias"}
    assert_exact_from_every_save_point(tmp_path, model=Scheduled, data=models.Data, init=init)
