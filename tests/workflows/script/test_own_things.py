"""What a script brings of its own keeps working."""

import csv
import signal

import pytest
import torch
from support.lab import wait_until
from support.scripts import Script

import unpause


def scalars(folder):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    events = [event for path in sorted(folder.glob("events.*")) for event in LegacyEventFileLoader(str(path)).Load()]
    return [(event.step, value.tag, value.simple_value) for event in events for value in event.summary.value]


@pytest.mark.slow
def test_loggers_and_checkpoints_stay_in_the_folder_that_the_first_launch_named_after_the_time(lab):
    pytest.importorskip("tensorboard")
    script = Script(
        lab,
        """
        out = f"logs/{time.time_ns()}"
        class Placed(Model):
            def __init__(self, out):
                super().__init__()
                self.out = out
        table, board = CSVLogger(out, "table", flush_logs_every_n_steps=1), TensorBoardLogger(out, "board")
        table.log_metrics({"before": 1}, 0)
        best = ModelCheckpoint(f"{out}/kept", monitor="val/loss", mode="max", save_last=True)
        trainer = pl.Trainer(max_epochs=3, logger=[table, board], callbacks=[best], default_root_dir=out, **QUIET)
        model = Placed(out)
        trainer.fit(model, Data())
        last = torch.load(f"{out}/kept/last.ckpt")["global_step"]
        scores = trainer.test(datamodule=Data(), ckpt_path="best", verbose=False)
        report(weights=weights(model), best=Path(best.best_model_path).name, last=last, scores=scores)
        """,
    )
    script.assert_survives("KILL@2", "KILL@8", "TERM@1")
    (straight,), (stopped,) = (
        list(lab.folder.glob(f"{name}/logs/*/table/*/*.csv")) for name in ("straight", "stopped")
    )
    assert straight.read_text() == stopped.read_text() and len(list(csv.reader(stopped.open()))) > 12
    (straight,), (stopped,) = (list(lab.folder.glob(f"{name}/logs/*/board/*")) for name in ("straight", "stopped"))
    assert scalars(straight) == scalars(stopped) != []
    run = unpause.open_run(lab.folder / "stopped/run")
    assert run.best_value == max(row["val/loss"] for row in run.history if "val/loss" in row)
    assert run.best_checkpoint.is_file()


@pytest.mark.slow
@pytest.mark.parametrize("start", ["logger.experiment", "wandb.init()"])
def test_wandb_is_one_run(lab, start):
    pytest.importorskip("wandb")
    body = f"import wandb\nlogger = WandbLogger()\n{start}\n"
    script = Script(lab, body + "pl.Trainer(max_epochs=2, logger=logger, **QUIET).fit(Model(), Data())")
    script.run("a", stop="TERM@3", expect=75, WANDB_MODE="offline")
    script.run("a", WANDB_MODE="offline")
    runs = list(lab.folder.glob("a/wandb/offline-run-*"))
    assert len(runs) == 2 and len({run.name.rpartition("-")[2] for run in runs}) == 1


@pytest.mark.slow
def test_ckpt_path_starts_the_run_and_its_own_checkpoint_then_wins(lab):
    script = Script(
        lab,
        """
        trainer, model = pl.Trainer(max_epochs=int(os.environ["EPOCHS"]), **QUIET), Model()
        trainer.fit(model, Data(), ckpt_path=os.environ.get("START"))
        trainer.save_checkpoint("end.ckpt")
        report(weights=weights(model), step=trainer.global_step, start=trainer.ckpt_path)
        """,
    )
    script.run("earlier", EPOCHS="1")
    assert "step 8: exact" in script.assert_survives("TERM@4", EPOCHS="3", START=str(lab.folder / "earlier/end.ckpt"))
    assert script.result("stopped")["step"] == 12 and [step for _, step, _ in lab.batches("straight")] == [
        *range(4, 12)
    ]


@pytest.mark.slow
def test_script_that_resumes_by_itself_does_not_start_from_its_own_half_done_fit(lab):
    script = Script(
        lab,
        """
        model, last = Model(), Path("kept/last.ckpt")
        saving = ModelCheckpoint("kept", every_n_train_steps=1, save_last=True)
        trainer = pl.Trainer(max_epochs=2, callbacks=[saving], **QUIET)
        trainer.fit(model, Data(), ckpt_path=last if last.exists() else None)
        report(weights=weights(model))
        """,
    )
    script.assert_survives("KILL@3", options=["checkpoint.every=100"])


@pytest.mark.slow
def test_tuner_runs_again_and_finds_the_same_rate(lab):
    script = Script(
        lab,
        """
        from pytorch_lightning.tuner import Tuner
        trainer, model, data = pl.Trainer(max_epochs=4, **QUIET), Model(), Data()
        Tuner(trainer).lr_find(model, data, num_training=15, early_stop_threshold=None)
        trainer.fit(model, data)
        report(weights=weights(model), rate=model.hparams.lr, step=trainer.global_step)
        """,
    )
    script.run("straight")
    script.run("stopped", stop="TERM@20", expect=75)
    assert "step 5: exact" in script.run("stopped") and script.result("stopped") == script.result("straight")
    assert script.result("stopped")["rate"] != 0.01 and script.result("stopped")["step"] == 16
    assert [path.name for path in lab.folder.glob("stopped/lightning_logs/*")] == ["version_0"]


def test_pause_beats_the_scripts_handlers_and_nothing_after_fit_runs(lab):
    script = Script(
        lab,
        """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: os._exit(3))
        class Late(pl.Callback):
            def on_train_start(self, *_):
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
        notes = open("notes.txt", "w")
        notes.write("begun")
        try:
            pl.Trainer(max_epochs=3, callbacks=[Late()], **QUIET).fit(Model(), Data())
        finally:
            report()
        """,
    )
    output = script.run("a", stop="TERM@3", expect=75)
    assert "handler of SIGTERM is not used" in output and "To continue: unpause run" in output
    assert not (lab.folder / "a/result.json").exists() and (lab.folder / "a/notes.txt").read_text() == "begun"


def test_signal_outside_a_fit_ends_the_script_at_once(lab):
    command = Script(lab, "print('waiting', flush=True)\ntime.sleep(600)").start("a")
    wait_until(lambda: "waiting" in command.output)
    command.signal(signal.SIGTERM)
    assert "outside a fit" in command.finish(75)


@pytest.mark.slow
def test_trainer_subclass_inner_fit_and_averaged_test(lab):
    script = Script(
        lab,
        """
        calls = []
        class Mine(pl.Trainer):
            def fit(self, model):
                calls.append(1)
                super().fit(model, datamodule=Data())
        class Probe(pl.Callback):
            def on_train_epoch_end(self, trainer, model):
                inner = pl.Trainer(max_steps=1, logger=False, enable_checkpointing=False, **QUIET)
                inner.fit(Model(), Data())
        trainer, model = Mine(max_epochs=2, callbacks=[Probe()], **QUIET), Model()
        trainer.fit(model)
        averaged = trainer.test(model, Data(), verbose=False)
        report(calls=calls, weights=weights(model), scores=averaged)
        """,
    )
    script.assert_survives("TERM@7", options=["ema.evaluate=ema"])
    assert script.result("stopped")["calls"] == [1] and not (lab.folder / "stopped/run/fits").exists()
    script.run("raw", "ema=true")
    assert script.result("raw")["scores"] != script.result("stopped")["scores"]
    assert "ema_state_dict" in torch.load(lab.folder / "stopped/run/checkpoints/final.ckpt")


def test_rollback_takes_the_scripts_table_back_too(lab):
    script = Script(
        lab,
        """
        class Breaking(Model):
            def training_step(self, batch, batch_idx):
                loss = super().training_step(batch, batch_idx)
                return loss * float("nan") if 24 <= self.current_epoch * 4 + batch_idx < 26 else loss
        pl.Trainer(max_epochs=8, logger=CSVLogger("logs"), **QUIET).fit(Breaking(), Data())
        """,
    )
    assert "rolls back" in script.run("a", "guard.rollback.every=10", "guard.patience=2", "checkpoint.every=100")
    table = csv.DictReader((lab.folder / "a/logs/lightning_logs/version_0/metrics.csv").open())
    history = unpause.open_run(lab.folder / "a/run").history
    assert [int(row["step"]) for row in table] == [row["step"] for row in history]
    assert history[0]["step"] == 1
