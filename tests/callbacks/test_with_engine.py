"""The toolkit under the real engine: every save point, real processes and several ranks."""

import pytest
import torch
from support import models
from support.sweep import assert_exact_from_every_save_point
from support.toolkit import Eventful, Shifting

import unpause
from unpause.callbacks import Guard
from unpause.checkpoints import store

EVENTFUL = "model._target_=support.toolkit.Eventful"


def node(name, **arguments):
    return {"_target_": f"unpause.callbacks.{name}", **arguments}


def media_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in (folder / "media").rglob("*") if path.is_file()}


def test_ema_guard_and_media_resume_exactly_from_every_save_point(tmp_path):
    run = assert_exact_from_every_save_point(
        tmp_path,
        Eventful,
        models.Data,
        ema={"decay": 0.8, "start": 1, "evaluate": "both"},
        media={"every": 3},
        callbacks={"counts": node("ParameterCounts"), "norms": node("GradientNorms", depth=2)},
        checkpoint={"monitor": "val/ema/loss"},
        trainer={"val_check_interval": 2},
        stages=["fit", "test"],
    )
    assert run.metrics.keys() >= {"lr", "val/ema/loss", "test/ema/loss", "grad_norm/total", "params/total"}
    assert run.metrics["guard/skipped"] == 2
    assert media_of(tmp_path / "from-1") == media_of(run.folder) != {}


def test_averaging_into_a_submodule_and_zeroing_resume_exactly(tmp_path):
    assert_exact_from_every_save_point(
        tmp_path,
        Eventful,
        models.Data,
        ema={"decay": 0.8, "source": "net", "into": "twin", "cpu": True, "evaluate": "ema"},
        guard={"gradients": "zero"},
        trainer={"accumulate_grad_batches": 2, "max_epochs": 3, "precision": "bf16-true"},
    )


def test_ema_of_a_model_with_two_optimizers_resumes_exactly(tmp_path):
    assert_exact_from_every_save_point(tmp_path, models.Gan, models.Data, steps=[3, 4], ema={"decay": 0.8, "every": 2})


def test_stages_and_the_datasets_epoch_resume_exactly(tmp_path):
    stages = [
        {"epochs": 1, "data.batch_size": 8, "model.gain": 0.5},
        {"epochs": 1, "data.batch_size": 6},
        {"model.gain": 2.0},
    ]
    callbacks = {"stages": node("Stages", stages=stages), "epoch": node("TellEpoch")}
    run = assert_exact_from_every_save_point(
        tmp_path, Eventful, Shifting, callbacks=callbacks, trainer={"max_epochs": 3}
    )
    assert run.step == 2 + 3 + 3 and run.model.trainer.train_dataloader.dataset.epoch == 2


def test_closing_test_uses_the_average_of_the_best_checkpoint(tmp_path):
    class Reporting(models.Ramp):
        def validation_step(self, batch, batch_idx):
            self.log("weight", self.weight.sum(), batch_size=1)

        def test_step(self, batch, batch_idx):
            self.log("tested", self.weight.sum(), batch_size=1)

    settings = {"ema": {"evaluate": "ema"}, "checkpoint": {"monitor": "weight"}, "stages": ["fit", "test"]}
    run = unpause.fit(
        Reporting, models.Data, run_dir=tmp_path, trainer={"max_epochs": 2, "accelerator": "cpu"}, **settings
    )
    best = store.load(tmp_path / "checkpoints/best.ckpt")
    assert run.metrics["tested"] == best["ema_state_dict"]["weight"].item() < best["state_dict"]["weight"].item() == 4


def test_second_guard_is_refused_with_the_section_to_use(tmp_path):
    with pytest.raises(unpause.Refused, match="beside that of the `guard` section"):
        unpause.fit(models.Model, models.Data, run_dir=tmp_path, callbacks=[Guard(patience=3)])


@pytest.mark.slow
def test_count_of_bad_steps_survives_a_kill_and_a_diverged_run_exits_1(lab):
    settings = EVENTFUL, "guard.patience=2", "checkpoint={every: 1, background: false}"
    lab.train("run", *settings, stop="KILL@4", expect=None)
    output = lab.train("run", *settings, expect=1)
    assert "Resuming at step 3" in output and "diverged at step 4: the loss" in output and "Traceback" not in output
    assert lab.record("run")["status"] == "diverged"
    assert all(tensor.isfinite().all() for tensor in lab.checkpoint("run")["state_dict"].values())


def three_ranks(*settings):
    return *settings, "data.size=48", "trainer.devices=3", "trainer.max_epochs=2", "ema={decay: 0.8, evaluate: both}"


@pytest.mark.parametrize(
    "settings",
    [
        three_ranks(EVENTFUL),
        pytest.param(three_ranks(EVENTFUL, "trainer.strategy=ddp_find_unused_parameters_true"), marks=pytest.mark.slow),
        pytest.param(
            three_ranks(
                "model._target_=support.toolkit.Sharded",
                "trainer.strategy={_target_: pytorch_lightning.strategies.ModelParallelStrategy,"
                " data_parallel_size: 3, tensor_parallel_size: 1}",
            ),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["ddp", "unused parameters", "fsdp2"],
)
def test_three_ranks_skip_together_and_resume_exactly_with_or_without_media(lab, settings):
    settings += ("callbacks.norms._target_=unpause.callbacks.GradientNorms",)
    output = lab.train("straight", *settings, "callbacks.spy._target_=support.toolkit.Collectives", ranks=3)
    is_plain_ddp = not any("strategy" in setting for setting in settings)
    assert ("all-reduces in a step: 0." in output) == is_plain_ddp
    assert ("Step 4: the loss on rank 2 is not finite" in output) == (EVENTFUL in settings)
    assert "Step 3: the loss on rank 2 is not finite" in output
    lab.train("paused", *settings, "media.every=2", stop="TERM@5", ranks=3, expect=75)
    output = lab.train("paused", *settings, "media.every=2", ranks=3)
    assert "step 5: exact" in output and "log_images failed" not in output
    lab.assert_same("straight", "paused")
    final = store.load(lab.folder / "paused/checkpoints/final.ckpt")
    for name, average in final["ema_state_dict"].items():
        assert average.isfinite().all() and average.shape == final["state_dict"][name].shape
        assert name.startswith("twin.") or not torch.equal(average, final["state_dict"][name])
    assert len(list((lab.folder / "paused/media/train/noise").iterdir())) == 4
