"""`unpause run` as a command, and `unpause.Trainer`."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from support.lab import TESTS
from support.scripts import HEAD, Script

PLAIN = """
if "SEED" in os.environ:
    torch.manual_seed(int(os.environ["SEED"]))
model = Model()
torch.nn.init.ones_(model.net[0].weight)
pl.Trainer(max_epochs=2, **QUIET).fit(model, Data())
report(weights=weights(model), argv=sys.argv[1:], name=__name__, path=sys.path[0])
"""


@pytest.mark.slow
def test_folder_follows_from_the_command_and_r_continues_it_from_anywhere(lab):
    Script(lab, PLAIN)
    output = lab.run("run", "ema=true", "./train.py", "-n", "x=1", "--fresh", STOP="TERM@3", expect=75)
    assert "GPU available" not in output
    (run,) = (lab.folder / "runs").iterdir()
    assert run.name.startswith("train-")
    assert "Resuming at step 3: exact" in lab.run("train", "-r", run, cwd=run)
    result = json.loads((lab.folder / "result.json").read_text())
    assert (result["argv"], result["name"], result["path"]) == (["-n", "x=1", "--fresh"], "__main__", str(lab.folder))
    assert "already finished" in lab.run("run", "ema=true", lab.folder / "train.py", "-n", "x=1", "--fresh")
    assert "script.command" in lab.run("run", "-r", run, "ema=true", "train.py", "--other", expect=2)
    assert "Finished at step 12" in lab.run("run", "-r", run.name, "trainer.max_epochs=3")
    assert "came from a script" in lab.run("test", run, expect=2)


def test_scripts_own_seed_wins_and_decides_the_order(lab):
    script = Script(lab, PLAIN)
    script.run("ours", "seed=5")
    assert "seed=7 is unused" in script.run("own", "seed=7", SEED="5")
    script.run("other", SEED="6")
    assert lab.batches("ours") == lab.batches("own") != lab.batches("other")
    assert script.result("ours") == script.result("own")


def test_module_runs_as_under_python(lab):
    (lab.folder / "package").mkdir()
    (lab.folder / "package/rates.py").write_text("RATE = 0.5")
    (lab.folder / "package/__main__.py").write_text("import sys\nfrom .rates import RATE\nprint(RATE, sys.argv[1:])")
    output = lab.run("run", "-m", "package", "-m", "a")
    assert "0.5 ['-m', 'a']" in output and "never called Trainer.fit" in output
    assert not (lab.folder / "runs").exists()


def test_scripts_own_error_and_exit_code_are_its_own(lab):
    (lab.folder / "bad.py").write_text("import sys\nsys.exit(7) if sys.argv[1:] else 1 / 0")
    output = lab.run("run", "bad.py", expect=1)
    assert "ZeroDivisionError" in output and "runpy" not in output and "command.py" not in output
    lab.run("run", "bad.py", "exit", expect=7)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train train.py --lr 3", "unpause run train.py"),
        ("run train.yaml", "unpause train train.yaml"),
        ("run", "No script is named"),
        ("run missing.py", "does not exist"),
        ("run -m missing", "no module missing"),
        ("run model.lr=1 train.py", "after its name"),
        ("run checkpoint.evry=1 train.py", "Did you mean checkpoint.every?"),
        ("run trainer.max_epoch=1 train.py", "Did you mean trainer.max_epochs?"),
        ("run --dry-run train.py", "goes with --submit"),
    ],
)
def test_bad_command_is_refused_before_the_script_runs(lab, words, message):
    (lab.folder / "train.py").write_text("raise SystemExit(9)")
    assert message in lab.run(*words.split(), expect=2)


def test_job_finds_the_command_in_the_folder_and_runs_the_copy(lab):
    Script(lab, PLAIN)
    tools = lab.folder / "bin"
    tools.mkdir()
    for name, text in {"sbatch": "echo 7", "squeue": "", "sinfo": "", "scontrol": ""}.items():
        (tools / name).write_text(f"#!/bin/sh\n{text}\n")
        (tools / name).chmod(0o755)
    path = f"{tools}{os.pathsep}{os.environ['PATH']}"
    lab.run("run", "-n", "a", "--submit=--time=30 -c 8", "trainer.accelerator=cpu", "train.py", "it's", PATH=path)
    lines = (lab.folder / "runs/a/job/train.sbatch").read_text().splitlines()
    assert "#SBATCH -c 8" in lines and not (lab.folder / "result.json").exists()
    (lab.folder / "train.py").write_text("raise SystemExit(9)")
    lab.run(*shlex.split(lines[-1])[-3:], UNPAUSE_SOURCE=str(lab.folder / "runs/a/job/source"))
    assert json.loads((lab.folder / "result.json").read_text())["argv"] == ["it's"]


@pytest.mark.slow
def test_verify_writes_nothing_of_the_scripts(lab):
    script = Script(
        lab,
        """
        class Export(pl.Callback):
            def on_train_epoch_end(self, trainer, model):
                trainer.save_checkpoint("export.ckpt")
        table = CSVLogger("logs", version=0)
        table.log_hyperparams({"a": 1})
        callbacks = [Export(), ModelCheckpoint("kept")]
        pl.Trainer(max_epochs=3, logger=table, callbacks=callbacks, **QUIET).fit(Model(), Data())
        report()
        """,
    )
    assert "result        exact\n" in script.run("a", "--verify")
    assert not list((lab.folder / "a").iterdir())


@pytest.mark.slow
def test_one_changed_import_finds_the_commands_folder_for_a_model_of_either_name(lab):
    body = """
from unpause import Trainer
model = Model()
trainer = Trainer(max_epochs=2, checkpoint={"every": 2}, ema=True, **QUIET)
trainer.fit(model, *loaders())
report(weights=weights(model), mine=isinstance(trainer, pl.Trainer))
"""
    (lab.folder / "train.py").write_text(f"import lightning.pytorch\n{HEAD}{body}")
    lab.run("run", "-n", "straight", "train.py", RESULT="straight.json")
    variables = {**os.environ, "PYTHONPATH": str(TESTS), "STOP": "TERM@5"}
    assert subprocess.run([sys.executable, "train.py"], cwd=lab.folder, env=variables, check=False).returncode == 75
    assert "Resuming at step 5: exact" in lab.run("run", "train.py")
    assert (lab.folder / "result.json").read_text() == (lab.folder / "straight.json").read_text()
    assert json.loads((lab.folder / "result.json").read_text())["mine"]


@pytest.mark.slow
def test_trainer_serves_lightning_cli(lab):
    pytest.importorskip("jsonargparse")
    body = """
import unpause
from pytorch_lightning.cli import LightningCLI
cli = LightningCLI(Model, Data, trainer_class=unpause.Trainer, trainer_defaults=QUIET)
"""
    (lab.folder / "train.py").write_text(HEAD + body)
    words = "train.py", "fit", "--trainer.max_epochs=2", "--trainer.run_dir=a", '--trainer.checkpoint={"every": 2}'
    variables = {**os.environ, "PYTHONPATH": f"{TESTS}{os.pathsep}{os.environ.get('PYTHONPATH', '')}", "STOP": "TERM@4"}
    assert subprocess.run([sys.executable, *words], cwd=lab.folder, env=variables, check=False).returncode == 75
    assert "Resuming at step 4: exact" in lab.run("run", *words)
    assert [path.name for path in lab.folder.glob("lightning_logs/*")] == ["version_0"]
