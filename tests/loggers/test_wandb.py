"""With the real package, which never goes online here."""

import json
import struct
from types import SimpleNamespace

import pytest
import wandb
from support import models
from wandb.proto.wandb_internal_pb2 import Record

import unpause
from unpause.loggers import wandb as ours

_BLOCK, _HEADER = 32768, 7


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}
    folders = {f"{name}_DIR": str(tmp_path / ".wandb") for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in (settings | folders).items():
        monkeypatch.setenv(f"WANDB_{name}", value)


def records(path):
    """The file is a LevelDB log: blocks of chunks, of which kinds 1 and 4 end a record."""
    data, at, record = path.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(data):
        if _BLOCK - at % _BLOCK < _HEADER:
            at += _BLOCK - at % _BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + _HEADER : at + _HEADER + length]
        at += _HEADER + length
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_launches_share_one_run_with_the_config_the_steps_and_the_media(lab):
    settings = "model._target_=support.toolkit.Writing", "media.every=6"
    logger = "loggers.wandb={project: tests, mode: offline, name: run-b, suffix: -b}"
    lab.train("run", *settings, logger, stop="TERM@5", expect=75)
    assert "W&B failed" not in lab.train("run", *settings, logger)
    lab.train("plain", "model._target_=support.toolkit.Eventful")
    lab.assert_same("plain", "run")

    stored = json.loads((lab.folder / "run/logs/wandb.json").read_text())["-b"]
    written = [
        record for path in sorted(lab.folder.glob("run/logs/wandb/offline-run-*/*.wandb")) for record in records(path)
    ]
    starts = [record.run for record in written if record.HasField("run")]
    assert [(one.run_id, one.project, one.display_name) for one in starts] == [(stored, "tests", "run-b")] * 2
    config = {key: value for record in written for key, value in values(record.config.update).items()}
    assert config["trainer"]["max_epochs"] == 3 and config["width"] == 8
    history = [values(record.history.item) for record in written if record.HasField("history")]
    assert [row[ours.STEP] for row in history if "train/loss_step" in row] == list(range(1, 13))
    for key in "train/noise", "train/clip", "train/words":
        assert [row[ours.STEP] for row in history if any(name.startswith(key) for name in row)] == [6, 12]
    assert sum("own" in row for row in history) == 12


@pytest.mark.parametrize(
    ("failing", "expected"),
    [(1, 2 * ["online"]), (3, [*3 * ["online"], "offline"]), (4, [*3 * ["online"], "offline", "disabled"])],
)
def test_failed_start_is_retried_a_bounded_number_of_times(failing, expected, tmp_path, monkeypatch):
    modes, pauses, start = [], [], wandb.init

    def flaky(mode, **arguments):
        modes.append(mode)
        if len(modes) <= failing:
            raise wandb.errors.CommError("no answer")
        return start(mode="disabled", **arguments)

    monkeypatch.setattr(wandb, "init", flaky)
    monkeypatch.setattr(ours, "time", SimpleNamespace(sleep=pauses.append))
    logger = {"wandb": {"mode": "online", "retries": 2}}
    run = unpause.fit(
        models.Model,
        models.Data,
        run_dir=tmp_path / "run",
        trainer={"max_steps": 1, "accelerator": "cpu"},
        loggers=logger,
    )
    assert (run.status, modes, pauses) == ("finished", expected, [1, 2][:failing])


def test_each_suffix_is_a_run_of_its_own(tmp_path):
    def id_of(limit, **settings):
        logger = {"wandb": {"mode": "disabled", **settings}}
        trainer = {"max_steps": limit, "accelerator": "cpu"}
        return unpause.fit(
            models.Model, models.Data, run_dir=tmp_path / "run", trainer=trainer, loggers=logger
        ).model.logger.version

    first, other, again = id_of(1, id="mine"), id_of(2, suffix="-b"), id_of(3)
    assert first == again == "mine" != other


def test_objects_from_python_are_described_without_a_warning(tmp_path, recwarn):
    trainer, logger = {"max_steps": 1, "accelerator": "cpu"}, {"wandb": {"mode": "disabled"}}
    unpause.fit(models.Model, models.Data, run_dir=tmp_path / "run", trainer=trainer, loggers=logger)
    assert not [one for one in recwarn if "serializer" in str(one.message)]
