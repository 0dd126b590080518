"""Several processes. Three, where sums matter: two give the same sum in either order."""

import contextlib
import functools
import re
import socket
import subprocess
import sys

import psutil
import pytest
from support.lab import TESTS, wait_until
from support.sweep import copy_as_killed_after

THREE = "trainer.devices=3", "data.size=48", "trainer.max_epochs=2"
DDP = "trainer.strategy._target_=pytorch_lightning.strategies.DDPStrategy"
SHARDED = (
    "model._target_=support.spread.Sharded",
    "trainer.strategy._target_=pytorch_lightning.strategies.ModelParallelStrategy",
    "trainer.strategy.data_parallel_size=3",
    "trainer.strategy.tensor_parallel_size=1",
)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
KINDS = {
    "plain": ("model._target_=support.spread.Counting", "ema.decay=0.5", "stages=[fit,test]"),
    "manual": ("model._target_=support.models.Gan", "trainer.strategy=ddp_find_unused_parameters_true"),
    "static graph": ("model._target_=support.spread.Counting", DDP, "trainer.strategy.static_graph=true"),
    "sharded": (*SHARDED, "stages=[fit,test]"),
    "accumulation": (
        "model._target_=support.spread.Counting",
        "trainer.accumulate_grad_batches=3",
        DDP,
        "trainer.strategy.broadcast_buffers=false",
    ),
    "sharded into one file": (*SHARDED, "trainer.strategy.save_distributed_checkpoint=false"),
}


def resume_from(lab, arguments, steps):
    lab.train("straight", *THREE, *arguments, "checkpoint.every=1", "checkpoint.keep=99", ranks=3)
    for step in steps or range(1, lab.record("straight")["step"] + 1):
        copy_as_killed_after(lab.folder / "straight", step, lab.folder / f"from-{step}")
        output = lab.train(f"from-{step}", *THREE, *arguments, "checkpoint.every=99", ranks=3)
        assert re.findall("Resuming.*", output) == [f"Resuming at step {step}: exact"]
        lab.assert_same("straight", f"from-{step}")


@pytest.mark.parametrize("kind", list(KINDS)[:5])
def test_resume_on_three_ranks_is_exact(lab, kind):
    resume_from(lab, KINDS[kind], [3])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_resume_on_three_ranks_is_exact_from_every_save_point(lab, kind):
    resume_from(lab, KINDS[kind], None)


def test_signal_to_one_rank_pauses_all_and_ranks_draw_their_own_noise(lab):
    arguments = *THREE, "model._target_=support.spread.Counting"
    output = lab.train("run", *arguments, stop="TERM@3:2", ranks=3, expect=75)
    assert output.count("Paused at step 3, on signal TERM") == 1
    assert len(lab.batches("run")) == 3 * 4  # step 4 is recorded, and its validation comes next
    generators = [rank["generators"]["torch"].tolist() for rank in lab.checkpoint("run")["unpause"]["ranks"]]
    assert generators[0] != generators[1] != generators[2] != generators[0]


def test_error_on_one_rank_ends_the_job_with_that_traceback_alone(lab):
    output = lab.train("run", *THREE, stop="RAISE@3:1", ranks=3, expect=1)
    assert output.count("Traceback") == 1 and "On rank 1" in output and "failed on purpose" in output
    assert lab.record("run")["status"] == "failed" and not (lab.folder / "run/.lease").exists()
    assert "failed on purpose" in lab.record("run")["launches"][0]["reason"]


def test_old_failure_does_not_end_a_launch_that_gets_its_number(lab):
    (logs := lab.folder / "run/logs").mkdir(parents=True)
    (logs / "launch-001-failure.json").write_text('{"kind": "failed", "reason": "long ago"}')
    lab.train("run", "trainer.devices=2", ranks=2)
    assert not (logs / "launch-001-failure.json").exists()


def test_several_nodes_without_a_launcher_are_refused(lab):
    assert "set trainer.num_nodes=1" in lab.train("run", "trainer.num_nodes=2", expect=2)
    assert not (lab.folder / "run").exists()


@pytest.mark.slow
def test_watchdog_writes_the_stack_of_every_rank(lab):
    output = lab.train("run", "trainer.devices=2", "guard.timeout=5s", stop="HANG@3:1", ranks=2, expect=1)
    assert output.count("No progress") == 1
    stacks = [path.read_text() for path in sorted((lab.folder / "run/logs").glob("*stack*"))]
    assert ["in observe" in stack for stack in stacks] == [False, True]


def test_rank_that_cannot_see_the_folder_is_refused(lab):
    (lab.folder / "blind.py").write_text(
        "import os\nfrom support.models import Model\nfrom unpause.workflows.train import rendezvous\n"
        "rendezvous._SHARING_SECONDS = 0\n"
        "if os.environ['LOCAL_RANK'] == '1':\n    rendezvous._read = lambda path: None\n"
    )
    output = lab.train("run", "trainer.devices=2", "model._target_=blind.Model", ranks=2, expect=2)
    assert "Rank 1 cannot see" in output and not (lab.folder / "run").exists()


@pytest.mark.parametrize(
    ("variables", "fix"),
    [
        (
            {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"},
            "--ntasks-per-node=2",
        ),
        ({"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3", "RANK": "0"}, "trainer.devices=3"),
    ],
)
def test_launcher_that_disagrees_with_the_config_is_refused(lab, variables, fix):
    variables = variables | {"SLURM_PROCID": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0"}
    assert fix in lab.train("run", "trainer.devices=2", expect=2, **variables)


def test_other_number_of_processes_sees_the_same_samples_at_each_step(lab):
    def samples_by_step(run):
        steps = {}
        for _, step, ids in lab.batches(run):
            steps.setdefault(step, []).extend(ids)
        return {step: sorted(ids) for step, ids in steps.items()}

    base = "data.size=60", "trainer.max_epochs=2", "trainer.val_check_interval=2", "trainer.limit_train_batches=4"
    base = *base, "resume.check=0"  # or the trace would hold the steps after each pause twice
    two, three = ("trainer.devices=2", "data.batch_size=6"), ("trainer.devices=3", "data.batch_size=4")
    one = "trainer.devices=1", "data.batch_size=6", "trainer.accumulate_grad_batches=2"
    lab.train("straight", *base, "trainer.devices=1", "data.batch_size=12")
    lab.train("run", *base, *two, stop="TERM@1", ranks=2, expect=75)
    assert "the global batch: 12 -> 6" in lab.train("run", *base, "trainer.devices=1", "data.batch_size=6", expect=2)
    assert "not exact (processes 2 -> 3" in lab.train("run", *base, *three, stop="TERM@2", ranks=3, expect=75)
    assert "not exact (processes 3 -> 1" in lab.train("run", *base, *one)
    assert samples_by_step("run") == samples_by_step("straight")
    assert [row["step"] for row in lab.metrics("run") if "val/loss" in row] == [2, 4, 6, 8]


@pytest.mark.slow
def test_killed_rank_of_our_own_leaves_no_orphan_and_no_lease(lab):
    command = lab.start("train", "train.yaml", "trainer.devices=2", "--run-dir", "run", STOP="KILL@3:1")
    assert "Rank 1 was killed by SIGKILL" in command.finish(1)
    wait_until(lambda: not command.survivors())
    assert lab.record("run")["status"] == "failed" and not (lab.folder / "run/.lease").exists()


@pytest.mark.slow
def test_killed_first_rank_takes_the_others_with_it(lab):
    command = lab.start("train", "train.yaml", "trainer.devices=2", "--run-dir", "run", STOP="KILL@5")
    command.finish(-9)
    wait_until(lambda: not command.survivors())
    assert ": exact" in lab.train("run", "trainer.devices=2")


@pytest.mark.slow
def test_two_torchrun_nodes_survive_the_loss_of_one(lab, monkeypatch):
    arguments = "trainer.devices=2", "trainer.num_nodes=2", "data.size=64"
    for name, value in {"PYTHONPATH": str(TESTS), "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)

    @contextlib.contextmanager
    def nodes(run, stop=""):
        monkeypatch.setenv("STOP", stop)
        monkeypatch.setenv("TRACE", str(lab.folder / f"{run}.trace"))
        with socket.create_server(("127.0.0.1", 0)) as server:
            meeting = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}", "--nnodes=2"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting, "--nproc-per-node=2"]
        command = ["-m", "unpause", "train", "train.yaml", *arguments, "--run-dir", run]
        agents = [psutil.Popen([*torchrun, f"--node-rank={node}", *command], cwd=lab.folder) for node in (0, 1)]
        try:
            yield agents
        finally:
            for agent in agents:
                kill_node(agent)

    def kill_node(agent):
        with contextlib.suppress(psutil.NoSuchProcess, subprocess.SubprocessError):
            for process in [*agent.children(recursive=True), agent]:
                process.kill()

    with nodes("straight") as agents:
        assert [agent.wait(400) for agent in agents] == [0, 0]
    with nodes("run", "HANG@8:3") as agents:
        wait_until((lab.folder / "run/checkpoints/step-00000006.ckpt").exists, 400)
        kill_node(agents[1])
        assert agents[0].wait(200) != 0
    with nodes("run") as agents:
        assert [agent.wait(400) for agent in agents] == [0, 0]
    assert lab.record("run")["launches"][-1]["first_step"] == 6
    lab.assert_same("straight", "run")
