"""The same run on any number of processes."""

import re

import pytest
import torch
from support.compare import assert_equal
from support.sweep import copy_as_killed_after

BUSY = (
    *("replicas=4", "model._target_=support.replicated.Busy", "data.size=60", "trainer.max_epochs=2"),
    *("ema.decay=0.5", "trainer.gradient_clip_val=1", "stages=[fit,test]", "checkpoint.every=1", "checkpoint.keep=99"),
)
THREE = "replicas=3", "data.size=48", "trainer.max_epochs=1", "model._target_=support.replicated.Quirky"


def train(lab, run, devices, *arguments, **options):
    return lab.train(run, *arguments, f"trainer.devices={devices}", ranks=devices, **options)


def assert_continues(lab, straight, step, devices, *arguments):
    run = f"from-{step}-on-{devices}"
    copy_as_killed_after(lab.folder / straight, step, lab.folder / run)
    output = train(lab, run, devices, *arguments)
    assert re.findall("Resuming.*", output) == [f"Resuming at step {step}: exact"]
    assert lab.record(run)["launches"][-1]["check"]["identical"]
    lab.assert_same(straight, run)


@pytest.mark.slow
def test_run_is_the_same_on_one_three_and_four_processes_and_moves_between_them(lab):
    for devices in 1, 3, 4:
        output = train(lab, f"on-{devices}", devices, *BUSY)
        assert f"4 replicas on {devices} process" in output
        lab.assert_same("on-1", f"on-{devices}")
    assert_continues(lab, "on-1", 3, 2, *BUSY)
    assert_continues(lab, "on-4", 5, 1, *BUSY)
    rows = lab.metrics("on-1")
    assert {row["count"] for row in rows if "count" in row} == {16, 12}
    assert {row["ids"] for row in rows if "ids" in row} == {sum(range(6)) + 0 + 1}  # two samples pad the replicas


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra",
    [
        ("trainer.accumulate_grad_batches=3", "data.num_workers=1"),
        ("trainer.precision=bf16-mixed", "guard.skip=[2]", "trainer.val_check_interval=2", "data.size=64"),
    ],
)
def test_accumulation_workers_mixed_precision_and_skipped_steps_do_not_depend_on_the_layout(lab, extra):
    for devices in 1, 3:
        train(lab, f"on-{devices}", devices, *BUSY, *extra)
    lab.assert_same("on-1", "on-3")
    assert_continues(lab, "on-3", 1, 1, *BUSY, *extra)


def test_replicas_train_and_log_what_ddp_does(lab):
    common = "data.size=48", "trainer.max_epochs=1", "lr.base=0.001", "lr.scale=linear"
    assert "processes 3" in train(lab, "ddp", 3, *common)
    assert "replicas 3" in train(lab, "one", 1, "replicas=3", *common)
    assert sorted(lab.batches("ddp")) == sorted(lab.batches("one"))
    ddp, one = (lab.checkpoint(run)["state_dict"] for run in ("ddp", "one"))
    torch.testing.assert_close(ddp["net.3.weight"], one["net.3.weight"], rtol=0, atol=1e-5)
    losses = [
        [row["train/loss_step"] for row in lab.metrics(run) if "train/loss_step" in row] for run in ("ddp", "one")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_same_command_finds_its_folder_with_other_devices_after_a_pause(lab):
    arguments = "train", "train.yaml", "replicas=2", "data.size=32"
    lab.train("straight", *arguments[2:])
    lab.run(*arguments, "trainer.devices=2", ranks=2, STOP="TERM@3", expect=75)
    output = lab.run(*arguments)
    assert "Resuming at step 3: exact" in output and "identical to the first time" in output
    (run,) = (lab.folder / "runs").glob("*/run.json")
    lab.assert_same("straight", run.parent)


def test_guard_skips_a_step_that_is_bad_in_one_replica(lab):
    for devices in 1, 2:
        assert "Step 2: the loss" in train(lab, f"on-{devices}", devices, *THREE, "model.quirk=nan")
    first, second = (lab.checkpoint(f"on-{devices}") for devices in (1, 2))
    assert_equal(first["state_dict"], second["state_dict"])
    assert all(tensor.isfinite().all() for tensor in first["state_dict"].values())
    lab.assert_same("on-1", "on-2")


@pytest.mark.slow
def test_rollback_equals_a_run_on_other_processes_that_skips(lab):
    train(lab, "rolled", 2, *THREE, "model.quirk=nan", "guard.patience=1", "guard.rollback.every=1")
    assert lab.record("rolled")["rollbacks"][0]["skipped"] == [1, 2]
    train(lab, "straight", 1, *THREE, "model.quirk=nan", "guard.skip=[1,2]")
    rolled, straight = (lab.checkpoint(run)["state_dict"] for run in ("rolled", "straight"))
    assert_equal(rolled, straight)
    assert lab.metrics("rolled") == lab.metrics("straight")


def test_resume_check_names_the_replica_that_differs(lab):
    train(lab, "run", 1, *THREE, "model.quirk=leak", stop="TERM@1", expect=75)
    output = train(lab, "run", 2, *THREE, "model.quirk=leak", FACTOR="2")
    assert "different. On rank 2, the batch is the same" in output


@pytest.mark.slow
def test_attribute_of_each_replica_pins_the_run_to_its_own_processes(lab):
    arguments = "replicas=2", "model._target_=support.replicated.Quirky", "model.quirk=attribute"
    output = train(lab, "run", 2, *arguments, stop="TERM@3", expect=75)
    assert "model.losses differs between the processes" in output
    assert "each replica has its own model.losses" in train(lab, "run", 1, *arguments, expect=2)
    assert "Resuming at step 3: exact" in train(lab, "run", 2, *arguments)


@pytest.mark.slow
def test_manual_optimization_runs_with_a_process_for_each_replica(lab):
    arguments = "model._target_=support.models.Gan", "trainer.strategy=ddp_find_unused_parameters_true"
    train(lab, "ddp", 2, *arguments)
    train(lab, "replicas", 2, "replicas=2", *arguments)
    lab.assert_same("ddp", "replicas")


@pytest.mark.slow
def test_replay_takes_one_device_and_shows_every_replica(lab):
    train(lab, "run", 2, *THREE, "model.quirk=nan")
    output = lab.run("replay", "run", "--step", 2, "--dump", "batches.pt")
    assert "replica 2's loss" in output
    dump = torch.load(lab.folder / "batches.pt")
    assert dump["ranks"] == [0, 1, 2]
    assert [batch[0].tolist() for batch in dump["batches"]] == dump["indices"]


@pytest.mark.slow
def test_verify_takes_one_device(lab):
    (lab.folder / "eight.yaml").write_text("trainer: {devices: 2, num_nodes: 2}")
    output = lab.run("verify", "train.yaml", "eight.yaml", *BUSY)
    assert "processes" not in output
