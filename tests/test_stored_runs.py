"""Runs that an earlier release stored. The fixtures are never made again."""

import json
import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def stored(lab):
    shutil.copytree(FIXTURES / "format-1", lab.folder, symlinks=True, dirs_exist_ok=True)
    return lab


def test_paused_run_of_format_1_ends_as_the_one_that_never_stopped(stored):
    assert "Resuming at step 5" in stored.run("train", "-r", "paused")
    stored.assert_same("finished", "paused")


def test_finished_run_of_format_1_is_shown_evaluated_and_extended(stored):
    assert json.loads(stored.run("show", "finished", "--json"))["status"] == "finished"
    assert "score" in stored.run("validate", "finished", "--checkpoint", "best", "--ema")
    assert "already finished" in stored.run("train", "-r", "finished")
    assert "Resuming at step 8" in stored.run("train", "-r", "finished", "trainer.max_epochs=3")
    assert stored.checkpoint("finished")["global_step"] == 12
