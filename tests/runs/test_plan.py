"""The table of situations."""

from pathlib import Path

import pytest

from unpause.config.load import check_config
from unpause.errors import Refused
from unpause.runs.identity import result_settings
from unpause.runs.plan import Done, Past, Resume, plan

CHECKPOINT = Path("run/checkpoints/step-00000010.ckpt")


def settings(root="data", **sections):
    return result_settings(check_config({"model": {"_target_": "my.Model", "root": root}, **sections}).plain())


def test_path_within_a_project_moves_with_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    past = Past(settings("/old/project/data"), CHECKPOINT, 10, directories=["/old/project"])
    for root in tmp_path / "data", "/old/project/data":
        assert plan(settings(str(root)), past, "run") == Resume(CHECKPOINT, 10, 0, [], [])
    with pytest.raises(Refused, match=r"model\.root"):
        plan(settings(str(tmp_path / "other")), past, "run")


def test_test_stage_added_to_a_monitored_run_is_the_only_change():
    monitor = {"monitor": "val/loss"}
    past = Past(settings(checkpoint=monitor), CHECKPOINT, 10, stages_done=1)
    resume = plan(settings(checkpoint=monitor, stages=["fit", "test"]), past, "run", allow_change=True)
    assert ([change.key for change in resume.changes], resume.caveats, resume.stages_done) == (["stages"], [], 1)


def test_other_monitor_for_a_test_stage_is_a_change():
    before, now = (settings(checkpoint={"monitor": name}, stages=["fit", "test"]) for name in "ab")
    with pytest.raises(Refused, match=r"checkpoint\.monitor"):
        plan(now, Past(before, CHECKPOINT, 10), "run")


def test_limit_that_may_change_still_extends_the_run():
    short, long = (settings(trainer={"max_steps": steps}, may_change=["trainer", "stages"]) for steps in (10, 20))
    past = Past(short, CHECKPOINT, 10, stages_done=1)
    assert isinstance(plan(short, past, "run"), Done)
    assert plan(long, past, "run").stages_done == 0
