import signal
import tempfile
from pathlib import Path

import psutil
import pytest
from support.lab import wait_until
from support.leaks import HIDDEN

slow = pytest.mark.slow
LEAKY = "model._target_=support.leaks.Model"


@pytest.fixture
def scratch():
    """Loader workers open a socket in it, and under tmp_path its path can be too long."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@pytest.fixture
def verify(lab, scratch):
    """Also checks that nothing is left behind."""

    def run(*arguments, config="train.yaml", expect=0, **variables):
        before = set(lab.folder.glob("[!.]*"))
        output = lab.run("verify", config, *arguments, HIDDEN, expect=expect, TMPDIR=str(scratch), **variables)
        assert set(lab.folder.glob("[!.]*")) == before
        assert not list(scratch.glob("unpause-*"))
        return output

    return run


@pytest.mark.slow
def test_a_global_counter_is_found_and_named(verify):
    output = verify(LEAKY, "model.fault=global", expect=1)
    assert "paused by TERM after step 2, in mid-epoch" in output
    assert "paused by TERM after step 4, at an epoch's end, just after a validation" in output
    assert "killed by KILL in step 8; the last checkpoint is of step 6" in output
    assert "step 3, after the resume at step 2" in output
    assert "state outside the model" in output and "support.leaks.calls is count(2) straight" in output


@slow
def test_long_epochs_are_cut_and_the_schedule_keeps_its_length(verify):
    settings = "data.size=4002 trainer.accumulate_grad_batches=3 trainer.val_check_interval=0.5 ema.decay=0.9"
    output = verify("model._target_=support.leaks.Scheduled", *settings.split(), "trainer.check_val_every_n_epoch=2")
    assert "15 steps, across 2 epoch ends" in output and "in mid-epoch, just after a validation" in output
    assert "result        exact\n" in output and "again" not in output
    assert "not restored  in step 15, support.leaks.calls is count(" in output


@slow
def test_an_endless_stream_with_manual_optimization_is_exact(verify):
    output = verify(
        "model._target_=support.models.Gan", "data._target_=support.leaks.EndlessData", "data.num_workers=1"
    )
    assert "an epoch of unknown length" in output and "across 2 epoch ends" in output
    assert "result        exact\n" in output


@slow
def test_two_ranks_on_a_stream_cross_a_validation_in_their_only_epoch(verify):
    settings = "trainer.devices=2 data._target_=support.leaks.EndlessData trainer.max_epochs=1 --steps 5"
    output = verify(*settings.split(), SLURM_NTASKS="1")
    assert "2 processes" in output and "across 1 epoch end and 1 validation" in output
    assert "result        exact\n" in output


@slow
def test_a_timer_is_listed_and_no_logger_or_checkpoint_leaves_the_scratch_folder(lab, verify):
    (lab.folder / "more.yaml").write_text(
        "loggers:\n"
        "  wandb: {mode: offline}\n"
        "  table: {_target_: pytorch_lightning.loggers.CSVLogger, save_dir: tables}\n"
        "  other: {_target_: pytorch_lightning.loggers.logger.DummyLogger}\n"
        "callbacks: {keep: {_target_: pytorch_lightning.callbacks.ModelCheckpoint, dirpath: mine}}\n"
        "stages: [validate, fit, test]\n"
    )
    output = verify("more.yaml", LEAKY, "model.fault=timer", "-n", "name")
    assert "result        exact\n" in output and "clock-dependent metrics: seconds\n" in output


@slow
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (f"{LEAKY} model.fault=generator", ["the generators", "support.leaks.noise differs"]),
        (f"{LEAKY} model.fault=set", ["differs from itself", "the order of a set"]),
        (f"{LEAKY} model.fault=rounding", ["the resume at step 2", "net.3.weight differs", "does not bring back"]),
        (
            f"{LEAKY} model.fault=average",
            ["the last checkpoint['average']['weight'] differs", "leaks.average['weight'] differs"],
        ),
        (f"{LEAKY} model.fault=load", ["Traceback", "no such entry", "fails after the resume at step 2"]),
        ("data._target_=support.leaks.DriftingData", ["the data\n", "batch[1]", "leaks.calls", "caveats"]),
    ],
)
def test_each_fault_gets_its_cause(verify, settings, said):
    output = verify(*settings.split(), expect=1, PYTHONHASHSEED="random")
    assert all(text in output for text in said), output


@slow
def test_a_best_checkpoint_may_replace_the_awaited_one_and_a_later_stage_runs(verify):
    settings = "checkpoint.monitor=val/loss trainer.val_check_interval=1 stages=[fit,test] --steps 7"
    output = verify(*settings.split(), "model._target_=support.leaks.FailsInTest", "trainer.min_epochs=3", expect=1)
    assert "the test failed on purpose" in output and "fails without any interruption" in output
    assert "result        exact\n" in verify(*settings.split())


@slow
def test_a_refused_config_gets_the_message_of_train(lab, verify):
    refusal = lab.train("run", "model.widht=3", expect=2)
    assert verify("model.widht=3", expect=2) == refusal


@slow
def test_the_users_error_keeps_its_traceback(verify):
    output = verify(expect=1, STOP="RAISE@2")
    assert "in training_step" in output and "the model failed on purpose" in output


@pytest.mark.parametrize("words", [["--steps", "1"], ["stages=[validate]"], ["checkpoint.evry=1"]])
def test_what_cannot_be_verified_is_refused_at_once(verify, words):
    assert verify(*words, expect=2).startswith("Error: ")


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_child_outlives_it(lab, scratch, number):
    command = lab.start("verify", "train.yaml", "model._target_=support.leaks.Sleepy", TMPDIR=str(scratch))
    wait_until((lab.folder / "asleep").exists)
    children = psutil.Process(command.pid).children(recursive=True)
    command.signal(number)
    command.finish(130 if number == signal.SIGINT else -number)
    wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    assert children and (number == signal.SIGKILL or not list(scratch.glob("unpause-*")))
