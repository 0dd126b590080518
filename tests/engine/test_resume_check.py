"""A resume compares its first steps with the first time."""

import os
import random
import time

import pytest
import pytorch_lightning as pl
import torch
from support.compare import assert_equal, assert_same_run
from support.models import Data, Items, Model, PauseAt
from support.sweep import TRAINER, copy_as_killed_after
from torch.utils.data import DataLoader

import unpause
from unpause.checkpoints import store
from unpause.engine.checking import extra_steps
from unpause.engine.resuming import conditions
from unpause.errors import Failed, Paused
from unpause.fingerprints import values
from unpause.fingerprints.on_device import checksum_on_device
from unpause.fingerprints.sampling import Sampler
from unpause.fingerprints.values import fingerprint_each
from unpause.runs.folder import RunFolder


class Leaky(Model):
    """It reads LEAK, which no checkpoint holds."""

    def __init__(self, place=""):
        super().__init__()
        self.place = place

    def leak(self, place):
        return float(os.environ.get("LEAK", "0")) if place == self.place else 0.0

    def training_step(self, batch, batch_idx):
        self.log("seconds", self.leak("row") + self.leak("late row") * (self.global_step >= 5))
        leak = self.leak("loss") + self.leak("second step") * (self.global_step >= 3)
        return super().training_step(batch[:3], batch_idx) * (
            1 + leak * (self.global_rank == self.trainer.world_size - 1)
        )

    def on_train_batch_end(self, *_):
        self.net[0].weight.data.mul_(1 - 1e-3 * self.leak("update"))
        if self.leak("generator"):
            random.random()


class Stamped(Items):
    def __getitem__(self, index):
        return *super().__getitem__(index), time.time()


class StampedData(Data):
    def train_dataloader(self):
        return DataLoader(Stamped(self.size), self.batch_size)


def fit(folder, model=Model, data=Data, pause_at=2, callbacks=(), **sections):
    sections = {"trainer": TRAINER, "checkpoint": {"every": 2, "keep": 9}} | sections
    return unpause.fit(model, data, run_dir=folder, callbacks=[PauseAt(pause_at), *callbacks], **sections)


def pause(folder, *arguments, **options):
    with pytest.raises(Paused):
        fit(folder, *arguments, **options)


def last_launch(folder):
    return RunFolder(folder).read_record().launches[-1]


@pytest.mark.parametrize(
    ("place", "last", "said"),
    [
        ("loss", 3, "Checked step 3: different. The batch is the same; the loss was "),
        ("second step", 4, "Checked steps 3 to 4: different. In step 4, the batch is the same; the loss was "),
        ("update", 3, "Checked step 3: different. The batch is the same; net.0.weight differs."),
        ("generator", 3, "Checked step 3: different. The batch is the same; the global generator of python differs."),
    ],
)
def test_first_difference_is_named_and_recorded(tmp_path, monkeypatch, capfd, place, last, said):
    pause(tmp_path, lambda: Leaky(place))
    monkeypatch.setenv("LEAK", "1")
    fit(tmp_path, lambda: Leaky(place))
    output, launch = capfd.readouterr().out, last_launch(tmp_path)
    assert "Resuming at step 2: exact" in output and said in output
    assert f"The resume at step 2 came out different in step {last}" in output
    assert launch.check == {"from": 3, "to": last, "identical": False} and launch.caveats


def test_variable_that_differs_is_given_as_the_likely_cause(tmp_path, capfd):
    class Counting(Model):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def loss(self, batch):
            self.calls += 1
            return super().loss(batch) * self.calls

    sections = {"state": {"exclude": ["model.calls"]}, "trainer": TRAINER | {"num_sanity_val_steps": 0}}
    pause(tmp_path, Counting, **sections)
    fit(tmp_path, Counting, **sections)
    assert "\n  model.calls was 2 and is 0.\n" in capfd.readouterr().out


def test_entry_of_a_batch_without_effect_is_named_and_is_no_difference(tmp_path, capfd):
    pause(tmp_path, Leaky, StampedData)
    fit(tmp_path, Leaky, StampedData)
    assert (
        "identical to the first time.\n  Not the same, with no effect on these steps: batch[3]"
        in capfd.readouterr().out
    )


@pytest.mark.parametrize(("place", "step"), [("row", 3), ("late row", 6)])
def test_redone_rows_are_named_and_never_decide(tmp_path, monkeypatch, capfd, place, step):
    fit(tmp_path / "run", lambda: Leaky(place), pause_at=0)
    monkeypatch.setenv("LEAK", "1")
    fit(copy_as_killed_after(tmp_path / "run", 2, tmp_path / "copy"), lambda: Leaky(place), pause_at=0)
    assert "".join(capfd.readouterr()).count(f"first time: seconds (from step {step}).") == 1
    assert last_launch(tmp_path / "copy").check["identical"]


def test_require_exact_stops_at_a_difference_and_the_next_launch_is_checked_again(tmp_path, monkeypatch):
    options = {"model": lambda: Leaky("second step"), "checkpoint": {"every": 1, "keep": 1}}
    fit(tmp_path / "run", pause_at=0, **options)
    pause(tmp_path / "paused", **options)
    monkeypatch.setenv("LEAK", "1")
    for _ in range(2):
        with pytest.raises(Failed, match="Step 4 differs"):
            fit(tmp_path / "paused", resume={"require_exact": True}, **options)
    assert list(RunFolder(tmp_path / "paused").step_checkpoints()) == [2]
    monkeypatch.delenv("LEAK")
    fit(tmp_path / "paused", resume={"require_exact": True}, **options)
    assert_same_run(tmp_path / "run", tmp_path / "paused")


def test_require_exact_trains_nothing_when_the_first_line_says_not_exact(tmp_path, capfd):
    pause(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        with pytest.raises(Failed, match="Nothing was trained"):
            fit(tmp_path, resume={"require_exact": True})
        assert last_launch(tmp_path).last_step == 2 and last_launch(tmp_path).caveats
        fit(tmp_path)
    finally:
        torch.set_num_threads(threads)
    assert last_launch(tmp_path).check is not None


class Writes(Model):
    def __init__(self):
        super().__init__()
        self.batches = 0

    def on_train_batch_end(self, *_):
        self.batches += 1
        self.trainer.save_checkpoint(f"{self.trainer.default_root_dir}/by-hand-{self.global_step}.ckpt")
        self.logger.experiment.add_scalar("by hand", 1.0, self.global_step)

    def log_images(self, batch):
        return {"noise": torch.rand(1, 3, 4, 4)}


def test_extra_steps_leave_no_trace_in_the_folder_or_the_model(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model, saver = Writes(), pl.callbacks.ModelCheckpoint(every_n_train_steps=1)
    pause(tmp_path, model, callbacks=[saver], loggers=["tensorboard"], media={"every": 1, "splits": ["train"]})
    folder = RunFolder(tmp_path)
    assert '"step": 4' in folder.fingerprints_after(2, 0).read_text()
    assert sorted(path.name for path in tmp_path.glob("by-hand-*")) == ["by-hand-1.ckpt", "by-hand-2.ckpt"]
    assert [str(path) for path in (folder.checkpoints / "user").iterdir()] == [saver.best_model_path]
    assert saver.best_model_path.endswith("step=2.ckpt") and len(list(folder.media.rglob("*.png"))) == 2
    assert '"step": 3' not in folder.metrics.read_text() and folder.read_record().launches[0].last_step == 2
    events = EventAccumulator(str(next(tmp_path.rglob("events.*")).parent)).Reload()
    assert {event.step for tag in events.Tags()["scalars"] for event in events.Scalars(tag)} == {1, 2}
    assert_equal(dict(model.state_dict()), dict(store.load(folder.last)["state_dict"]))
    assert (model.batches, model.global_step) == (2, 2)


class Raises(Model):
    def training_step(self, batch, batch_idx):
        if self.global_step == 2 and self.global_rank == self.trainer.world_size - 1 and "BREAK" in os.environ:
            raise ValueError("on purpose")
        return super().training_step(batch, batch_idx)


def test_error_in_the_extra_steps_leaves_a_pause(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("BREAK", "")
    pause(tmp_path, Raises)
    assert RunFolder(tmp_path).read_record().status == "paused" and not RunFolder(tmp_path).crash.exists()
    monkeypatch.delenv("BREAK")
    fit(tmp_path, Raises)
    assert "Not checked: no step was recorded, because the next step raised ValueError." in capfd.readouterr().out


@pytest.mark.parametrize(
    ("options", "seconds", "last"),
    [
        ({"pause_at": 3}, 10, 4),
        ({"pause_at": 3, "trainer": TRAINER | {"limit_val_batches": 0}}, 10, 5),
        ({"pause_at": 1, "resume": {"check": 3}}, 10, 4),
        ({"pause_at": 1}, 0, 2),
    ],
)
def test_extra_steps_end_before_a_validation_or_when_the_time_is_up(tmp_path, monkeypatch, options, seconds, last):
    monkeypatch.setattr(extra_steps, "LONGEST_SECONDS", seconds)
    pause(tmp_path, **options)
    fit(tmp_path, **options)
    assert last_launch(tmp_path).check == {"from": options["pause_at"] + 1, "to": last, "identical": True}


def test_fingerprints_go_with_their_checkpoint(tmp_path):
    fit(tmp_path, pause_at=0, checkpoint={"every": 1, "keep": 2})
    names = sorted(path.name for path in RunFolder(tmp_path).fingerprints.iterdir())
    assert names == ["step-00000007.rank0.jsonl", "step-00000008.rank0.jsonl"]


def test_check_works_with_the_fingerprints_of_a_device(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "is_on_device", lambda _: True)
    pause(tmp_path, lambda: Leaky("second step"))
    monkeypatch.setenv("LEAK", "1e-6")
    fit(tmp_path, lambda: Leaky("second step"))
    assert last_launch(tmp_path).check == {"from": 3, "to": 4, "identical": False}


@pytest.mark.parametrize("size", [0, 5, 2048, 9001])
def test_device_checksum_tells_errors_that_cancel_and_ignores_alignment(size):
    numbers = torch.randn(size + 3)[1:]
    assert checksum_on_device(numbers) == checksum_on_device(numbers.clone())
    rounded, swapped, negated = numbers.clone(), numbers.flip(0), numbers.clone()
    rounded.view(torch.int32)[[0, -2]] += torch.tensor([1, -1], dtype=torch.int32)
    negated[[1, -1]] *= -1
    assert len({int(checksum_on_device(one)) for one in (numbers, rounded, swapped, negated)}) == 4


@pytest.mark.slow
def test_rank_that_differs_is_named_and_a_failing_one_still_pauses(lab):
    ranks = "trainer.devices=2", "data.size=64", "trainer.num_sanity_val_steps=0"
    leaky = "model._target_=engine.test_resume_check.Leaky", "model.place=loss"
    lab.train("run", *ranks, *leaky, stop="TERM@2", expect=75, ranks=2)
    output = lab.train("run", *ranks, *leaky, "resume.require_exact=true", LEAK="1", expect=1, ranks=2)
    assert "Checked step 3: different. On rank 1, the batch is the same; the loss was" in output
    assert "failed (different)" in lab.run("ls", ".")
    raises = "model._target_=engine.test_resume_check.Raises"
    output = lab.train("broken", *ranks, raises, stop="TERM@2", BREAK="", expect=75, ranks=2)
    assert "ValueError: on purpose" in output and "Paused at step 2" in output
    assert lab.record("broken")["status"] == "paused" and "crash.ckpt" not in lab.checkpoints("broken")


class Shifted(Items):
    def __getitem__(self, index):
        index, x, y = super().__getitem__(index)
        return index, x + float(os.environ.get("LEAK", "0")), y


class ShiftedValidation(Data):
    def val_dataloader(self):
        return DataLoader(Shifted(6), 3)


def test_changed_validation_data_is_named_also_a_launch_later(tmp_path, monkeypatch):
    options = {"data": ShiftedValidation, "pause_at": 0, "checkpoint": {"every": 1, "keep": 9}}
    fit(tmp_path / "run", **options)
    fit(copy_as_killed_after(tmp_path / "run", 5, tmp_path / "first"), **options)
    monkeypatch.setenv("LEAK", "1")
    fit(copy_as_killed_after(tmp_path / "first", 6, tmp_path / "second"), **options)
    assert last_launch(tmp_path / "first").caveats == []
    assert "the validation data differs from before" in last_launch(tmp_path / "second").caveats[0]


def test_upgrade_of_any_imported_distribution_is_named(tmp_path, monkeypatch):
    pause(tmp_path)
    version = conditions.installed_version
    monkeypatch.setattr(conditions, "installed_version", lambda name: "99" if name == "fsspec" else version(name))
    fit(tmp_path)
    assert last_launch(tmp_path).caveats == [f"fsspec {version('fsspec')} -> 99"]
    assert last_launch(tmp_path).check["identical"]


def test_large_tensors_on_the_cpu_are_read_in_part():
    named = {"large": torch.arange(2.0**16), "small": torch.ones(3)}
    named["strided"] = torch.arange(12.0).view(3, 4).T
    assert Sampler(2**20).fingerprint_each(named) == fingerprint_each(named)
    sampler = Sampler(2**15)
    thin = sampler.fingerprint_each(named)
    assert thin["small"] == fingerprint_each(named)["small"]
    seen = []
    for start in range(0, 2**16, 1024):
        changed = named["large"].clone()
        changed[start] += 1
        seen += [start] * (sampler.fingerprint_each(named | {"large": changed}) != thin)
    assert len(seen) * 4096 <= 2**15 and seen[0] == 0 and seen[-1] > 0.9 * 2**16


def test_sampler_follows_weights_that_are_written_moved_or_reshaped():
    sampler, weight = Sampler(2**20), torch.nn.Parameter(torch.arange(6.0), requires_grad=False)
    for new in (lambda: weight.add_(1), lambda: weight + 1, lambda: weight.view(2, 3), lambda: weight.T, weight.double):
        weight.data = new()
        assert sampler.fingerprint_each({"weight": weight}) == fingerprint_each({"weight": weight})


class Contrastive(Model):
    def __init__(self):
        super().__init__(width=32)
        self.contrast = torch.compile(self.contrast)

    def contrast(self, x):
        one, other = (torch.nn.functional.normalize(self.net[:2](x + shift), dim=1) for shift in (0, 0.1))
        return torch.nn.functional.cross_entropy(one @ other.T / 0.07, torch.arange(len(x)))

    def loss(self, batch):
        return self.contrast(batch[1])


@pytest.mark.slow
def test_compiled_run_after_a_short_batch_is_exact_or_reported(lab):
    settings = "model._target_=engine.test_resume_check.Contrastive data.size=63 data.batch_size=6"
    settings = *settings.split(), "trainer.limit_val_batches=0"
    lab.train("straight", *settings)
    lab.train("paused", *settings, stop="TERM@14", expect=75)
    output = lab.train("paused", *settings)
    weights = [lab.checkpoint(run)["state_dict"]["net.0.weight"] for run in ("straight", "paused")]
    assert torch.equal(*weights) is lab.record("paused")["launches"][-1]["check"]["identical"]
    assert torch.equal(*weights) or "torch.compile may have built other kernels" in output
