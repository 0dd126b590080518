from pathlib import Path

import pytest

from unpause.config.load import check_config
from unpause.runs.identity import chosen_settings, short_hash

BASE = {"model": {"_target_": "my.Model", "root": "data/images"}, "data": {"_target_": "my.Data"}}


def name(**sections):
    return short_hash(chosen_settings(check_config(BASE | sections)))


def test_name_of_a_run_is_the_same_in_every_release():
    assert name() == "ed5d6024"


@pytest.mark.parametrize(
    "sections",
    [
        {"seed": 23, "stages": ["fit"]},
        {"checkpoint": {"every": 5, "monitor": "loss"}, "loggers": {"csv": {}}, "media": {}, "vars": {"a": 1}},
        {"data": {"_target_": "my.Data", "num_workers": 8}, "guard": {"timeout": "2h"}},
        {"trainer": {"enable_progress_bar": False}, "callbacks": {"bar": {"_target_": "a.TQDMProgressBar"}}},
        {"model": {"_target_": "my.Model", "root": str(Path.cwd() / "data/images")}},
        {"model": {"_target_": "my.Model", "root": "./data/images"}},
        {"data": {"_target_": "my.Data", "cache": "/scratch/1"}, "may_change": ["data.cache"]},
    ],
)
def test_settings_without_effect_keep_the_name(sections):
    assert name(**sections) == name()


@pytest.mark.parametrize("sections", [{"seed": 1}, {"ema": {}}, {"guard": None}, {"trainer": {"max_steps": 1}}])
def test_another_experiment_gets_another_name(sections):
    assert name(**sections) != name()


def test_monitor_counts_when_it_picks_the_weights_to_test():
    assert name(stages=["fit", "test"], checkpoint={"monitor": "a"}) != name(stages=["fit", "test"])
