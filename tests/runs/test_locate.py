import pytest
from report.folders import launch, write_run

from unpause.config.load import check_config
from unpause.config.request import Destination
from unpause.errors import Refused
from unpause.runs.folder import RunFolder, find_run
from unpause.runs.identity import chosen_settings, result_settings
from unpause.runs.locate import locate, near_unfinished


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("UNPAUSE_ROOT", raising=False)


def config(lr=0.1, devices=1, batch_size=8):
    model, data = {"_target_": "my.Model", "lr": lr}, {"_target_": "my.Data", "batch_size": batch_size}
    return check_config({"model": model, "data": data, "trainer": {"devices": devices}})


def neighbour(tmp_path, **changes):
    near = near_unfinished(RunFolder(tmp_path / "runs/train-0123abcd"), result_settings(config(**changes).plain()))
    return near and (near[0].path.name, near[1])


def test_new_run_names_the_furthest_unfinished_one_of_its_experiment(tmp_path):
    for name, step in ("early", 3), ("named", 5):
        write_run(f"runs/{name}", status="paused", step=step, config=config().plain())
    assert neighbour(tmp_path) == ("named", ["its name"])
    assert neighbour(tmp_path, devices=2, batch_size=4) == ("named", ["data.batch_size", "trainer.devices"])
    assert neighbour(tmp_path, batch_size=4) is neighbour(tmp_path, lr=0.2) is None


def test_run_that_was_put_aside_or_cannot_go_on_is_no_neighbour(tmp_path):
    for name, status in ("train-0123abcd.old-20260101-120000", "paused"), ("a", "diverged"), ("b", "finished"):
        write_run(f"runs/{name}", status=status, config=config().plain())
    (tmp_path / "runs/notes.txt").touch()
    assert neighbour(tmp_path) is None


@pytest.mark.parametrize("option", ["-r {}", "--resume={}"])
def test_checkpoint_that_was_the_newest_keeps_meaning_its_run_but_forks_with_other_settings(option):
    text = "runs/a/checkpoints/step-00000005.ckpt"
    launches = [launch(command=["unpause", "train", *option.format(text).split()])]
    folder = write_run("runs/a", checkpoints=[5, 10], launches=launches, config=config().plain())
    same, other = (locate(Destination(resume=text), "train", chosen_settings(config(lr))) for lr in (0.1, 0.2))
    assert (same.folder, same.fork_of) == (folder, None)
    assert other.folder.path.name.startswith("a-from-5-") and other.fork_of == folder.step_checkpoint(5)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("basline", "Did you mean runs/baseline?"),
        ("zzz", "`unpause ls` lists the runs"),
        ("sweep", "`unpause ls runs/sweep` lists those in it"),
        ("~nobody-at-all/run", "Write the whole path"),
        ("x" * 300, "x" * 300),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_no_run_is_refused_with_advice(text, advice):
    for name in "baseline", *(f"sweep/{seed}" for seed in range(2)), *map(str, range(10)):
        write_run(f"runs/{name}")
    with pytest.raises(Refused) as refusal:
        find_run(text)
    assert advice in str(refusal.value)
