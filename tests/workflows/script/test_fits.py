"""Several fits in one script."""

import json

import pytest
from support.scripts import Script

import unpause

STAGES = """
train, val = loaders(generator=torch.Generator().manual_seed(1))
model = Model(lr=float(os.environ.get("RATE", 0.01)))
stop, logger = EarlyStopping("val/loss", patience=0, min_delta=100), CSVLogger("logs")
epochs = []
class Count(pl.Callback):
    def on_train_epoch_end(self, trainer, model):
        epochs.append(trainer.current_epoch)
first = pl.Trainer(max_epochs=9, callbacks=[stop, Count()], logger=logger, **QUIET)
first.fit(model, train, val)
seen = [first.global_step, first.current_epoch, stop.stopped_epoch, dict(first.callback_metrics), model.training]
seen += [first.optimizers[0].param_groups[0]["lr"], first.ckpt_path, torch.rand(1).item(), len(first.callbacks)]
seen += [epochs]
seen += first.test(model, val, verbose=False)
model.net[0].requires_grad_(False)
second = pl.Trainer(max_epochs=1, logger=logger, **QUIET)
second.fit(model, train, val)
second.fit_loop.max_epochs = int(os.environ.get("EPOCHS", 2))
second.fit(model, train, val)
second.save_checkpoint("end.ckpt")
moments = torch.load("end.ckpt")["optimizer_states"][0]["state"][2]["exp_avg"].tolist()
report(weights=weights(model), seen=seen, moments=moments, test=second.test(model, val, verbose=False))
"""


@pytest.mark.slow
def test_finished_stages_leave_all_as_they_did(lab):
    script = Script(lab, STAGES)
    script.run("killed", stop="KILL@11", expect=-9)
    (listed,) = json.loads(lab.run("ls", "killed", "--json"))
    assert listed["status"] == "killed" and "fit 2" in listed["reason"]
    script.assert_survives("KILL@11", "TERM@4")
    tables = [(lab.folder / name / "logs/lightning_logs/version_0/metrics.csv") for name in ("straight", "stopped")]
    assert tables[0].read_text() == tables[1].read_text()
    straight, stopped = (unpause.open_run(lab.folder / name / "run").fits for name in ("straight", "stopped"))
    assert [fit.step for fit in stopped] == [8, 4, 8]
    assert [fit.history for fit in stopped] == [fit.history for fit in straight]
    assert stopped[2].metrics["test/loss"] == script.result("stopped")["test"][0]["test/loss"]

    assert "model.lr: 0.01 -> 0.02" in script.run("stopped", RATE="0.02", expect=2)
    refusal = script.run("stopped", EPOCHS="1", expect=2)
    assert "trainer.max_epochs: 2 -> 1" in refusal and "fit 3" in refusal


def test_rate_that_no_object_keeps_is_compared_too(lab):
    script = Script(
        lab,
        """
        class Hidden(Model):
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), float(os.environ["RATE"]))
        try:
            pl.Trainer(max_epochs=1, **QUIET).fit(Hidden(), Data())
        except BaseException:
            report()
        """,
    )
    script.run("a", RATE="0.1", stop="TERM@1", expect=75)
    assert "lr: 0.1 -> 0.2" in script.run("a", RATE="0.2", expect=2)
    script.run("a", RATE="0.1")
    assert "lr: 0.1 -> 0.2" in script.run("a", RATE="0.2", expect=2)
    assert not (lab.folder / "a/result.json").exists()


@pytest.mark.slow
def test_folds_that_share_a_file_name_keep_a_file_each(lab):
    script = Script(
        lab,
        """
        paths = []
        for fold in range(2):
            best = ModelCheckpoint("kept", "best", monitor="val/loss", save_last=True)
            pl.Trainer(max_epochs=2, callbacks=[best], logger=False, **QUIET).fit(Model(), *loaders())
            paths.append(best.best_model_path)
        report(names=sorted(os.listdir("kept")), best=[weights(Model.load_from_checkpoint(path)) for path in paths])
        """,
    )
    script.assert_survives("KILL@5", "KILL@13", options=["checkpoint.every=100"])
    result = script.result("stopped")
    assert result["names"] == ["best-v1.ckpt", "best.ckpt", "last-v1.ckpt", "last.ckpt"]
    assert result["best"][0] != result["best"][1]


@pytest.mark.slow
def test_study_prunes_the_same_trials_again(lab):
    pytest.importorskip("optuna")
    script = Script(
        lab,
        """
        import optuna

        def objective(trial):
            class Prune(pl.Callback):
                def on_validation_end(self, trainer, model):
                    if not trainer.sanity_checking:
                        trial.report(trainer.callback_metrics["val/loss"].item(), trainer.current_epoch)
                        if trial.should_prune():
                            raise optuna.TrialPruned
            trainer = pl.Trainer(max_epochs=2, callbacks=[Prune()], logger=False, **QUIET)
            trainer.fit(Model(trial.suggest_float("lr", 0.01, 0.02) * (trial.number != 2)), Data())
            return trainer.callback_metrics["val/loss"].item()

        sampler = optuna.samplers.RandomSampler(int(os.environ.get("SAMPLER", 0)))
        study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner(1))
        study.optimize(objective, 4)
        report(trials=[(one.state.name, one.value, one.intermediate_values) for one in study.trials])
        """,
    )
    script.assert_survives("KILL@7", "KILL@22")
    assert {"PRUNED", "COMPLETE"} == {state for state, *_ in script.result("stopped")["trials"]}
    assert {fit.status for fit in unpause.open_run(lab.folder / "stopped/run").fits} == {"finished"}
    assert "script.trial.lr" in script.run("stopped", SAMPLER="1", expect=2)


@pytest.mark.slow
def test_ranks_split_their_data_alike_for_each_fit(lab):
    script = Script(
        lab,
        """
        results = []
        for fold in range(2):
            model, (train, val) = Model(), loaders()
            trainer = pl.Trainer(max_epochs=2, devices=2, **QUIET)
            results += trainer.validate(model, val, verbose=False)
            trainer.fit(model, train, val)
            splits = trainer.strategy.all_gather(torch.tensor(val.dataset.indices))
            assert splits[0].equal(splits[1])
            results += [weights(model), *trainer.test(model, val, ckpt_path="best", verbose=False)]
        report(results=results)
        """,
    )
    script.run("straight")
    script.run("stopped", stop="TERM@7:1", expect=75)
    assert "step 3: exact" in script.run("stopped") and script.result("stopped") == script.result("straight")
