import argparse
import collections
import json
import pickle
import uuid
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.utilities import AttributeDict
from safetensors.torch import save_file

from unpause import Refused
from unpause.weights.reading import read_weights

WEIGHTS = {"a.weight": torch.arange(6.0).view(2, 3).t(), "b.bias": torch.ones(2, dtype=torch.bfloat16)}


class Touches:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def assert_same(found, expected=WEIGHTS):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("entry", [None, "state_dict", "model_state_dict", "model", "module", "anything"])
def test_weights_are_found_in_the_usual_places(tmp_path, entry):
    optimizer = {"state": {0: {"exp_avg": torch.zeros(1)}}}
    torch.save({entry: WEIGHTS, "optimizer": optimizer, "epoch": 3} if entry else WEIGHTS, tmp_path / "file.pt")
    assert_same(read_weights(tmp_path / "file.pt"))


def test_several_sets_of_weights_need_a_choice(tmp_path):
    torch.save({"generator": WEIGHTS, "critic": {"w": torch.zeros(1)}}, tmp_path / "gan.pt")
    with pytest.raises(Refused, match=r"'generator', 'critic'.*init.entry"):
        read_weights(tmp_path / "gan.pt")
    with pytest.raises(Refused, match="Did you mean generator"):
        read_weights(tmp_path / "gan.pt", entry="generater")
    assert_same(read_weights(tmp_path / "gan.pt", entry="generator"))


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}])
def test_foreign_objects_beside_the_weights_are_passed_over(tmp_path, options):
    hyperparameters = AttributeDict(
        config=OmegaConf.create({"layers": [1, 2], "name": "${layers}"}),
        options=argparse.Namespace(folder=Path("data"), score=np.float64(1), table=np.eye(2)),
        containers=[collections.defaultdict(list, a=[1]), collections.deque([1]), {1}, {uuid.SafeUUID.safe: 1}],
        loss=torch.nn.Linear(1, 1),
    )
    weights = collections.OrderedDict(WEIGHTS, p=torch.nn.Parameter(torch.ones(1)))
    content = {"state_dict": weights, "hyper_parameters": hyperparameters, "callbacks": {ModelCheckpoint: {"k": 1}}}
    torch.save(content, tmp_path / "old.ckpt", **options)
    assert_same(read_weights(tmp_path / "old.ckpt"), weights)


def test_unusual_tensors_beside_foreign_objects_are_read_or_named(tmp_path, capsys):
    noted, small = torch.ones(2), torch.ones(2).to(torch.float8_e4m3fn)
    noted.note = "a tensor with an attribute is pickled as a subclass is"
    weights = {"noted": noted, "small": small, "sparse": torch.eye(2).to_sparse()}
    torch.save({"state_dict": weights, "options": argparse.Namespace()}, tmp_path / "file.ckpt")
    found = read_weights(tmp_path / "file.ckpt")
    assert {key: value.tolist() for key, value in found.items()} == {"noted": [1, 1], "small": [1, 1]}
    assert "sparse" in capsys.readouterr().err


def test_stored_loss_is_not_taken_for_weights(tmp_path):
    torch.save({"net": WEIGHTS, "loss": torch.ones(())}, tmp_path / "plain.pt")
    assert_same(read_weights(tmp_path / "plain.pt"))
    torch.save({"net": torch.nn.Linear(1, 1), "loss": torch.ones(())}, tmp_path / "pickled.pt")
    with pytest.raises(Refused, match="allow_pickle"):
        read_weights(tmp_path / "pickled.pt")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_needs_permission(tmp_path):
    model = torch.nn.Linear(2, 2)
    torch.jit.save(torch.jit.script(model), tmp_path / "model.pt")
    with pytest.raises(Refused, match=r"TorchScript.*allow_pickle"):
        read_weights(tmp_path / "model.pt")
    assert_same(read_weights(tmp_path / "model.pt", allow_pickle=True), model.state_dict())


def test_averages_under_other_names_never_leave_the_raw_weights_in_their_place(tmp_path):
    raw = {"module.w": torch.zeros(1)}
    torch.save({"state_dict": raw, "ema_state_dict": {"w": torch.ones(1)}}, tmp_path / "wrapped.pt")
    assert_same(read_weights(tmp_path / "wrapped.pt", ema=True), {"module.w": torch.ones(1)})
    torch.save({"state_dict": raw, "ema_state_dict": {"ema_model.w": torch.ones(1)}}, tmp_path / "other.pt")
    with pytest.raises(Refused, match=r"other names.*ema_model\.w"):
        read_weights(tmp_path / "other.pt", ema=True)


def test_pickled_code_runs_only_when_allowed(tmp_path):
    torch.save({"state_dict": WEIGHTS, "extra": Touches(tmp_path / "ran")}, tmp_path / "file.ckpt")
    assert_same(read_weights(tmp_path / "file.ckpt"))
    assert not (tmp_path / "ran").exists()
    read_weights(tmp_path / "file.ckpt", allow_pickle=True)
    assert (tmp_path / "ran").exists()


def test_pickled_model_needs_permission(tmp_path):
    model = torch.nn.Linear(2, 2)
    torch.save(model, tmp_path / "model.pt")
    with pytest.raises(Refused, match="allow_pickle"):
        read_weights(tmp_path / "model.pt")
    assert_same(read_weights(tmp_path / "model.pt", allow_pickle=True), model.state_dict())


def test_averaged_weights_replace_only_the_keys_they_hold(tmp_path):
    average = {"b.bias": torch.zeros(2)}
    torch.save({"state_dict": WEIGHTS, "ema_state_dict": average}, tmp_path / "with.ckpt")
    torch.save({"state_dict": WEIGHTS}, tmp_path / "without.ckpt")
    assert_same(read_weights(tmp_path / "with.ckpt", ema=True), WEIGHTS | average)
    assert_same(read_weights(tmp_path / "with.ckpt"))
    with pytest.raises(Refused, match="no averaged weights"):
        read_weights(tmp_path / "without.ckpt", ema=True)


@pytest.mark.parametrize(("name", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_shards_are_read_through_their_index_or_folder(tmp_path, name, save):
    files = {key: f"{number}-{name}" for number, key in enumerate(WEIGHTS)}
    for key, file in files.items():
        save({key: WEIGHTS[key].contiguous()}, tmp_path / file)
    index = tmp_path / f"{name}.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    assert_same(read_weights(index))
    assert_same(read_weights(tmp_path))
    (tmp_path / f"1-{name}").unlink()
    with pytest.raises(Refused, match=f"1-{name}"):
        read_weights(tmp_path)


def test_distributed_checkpoint_is_read_without_running_its_metadata(tmp_path):
    from torch.distributed import checkpoint

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        content = {"state_dict": WEIGHTS, "optimizer_0": {"state": {"a": {"step": torch.ones(1)}}, "lr": 0.1}}
        checkpoint.save(content, checkpoint_id=tmp_path, no_dist=True)
    assert_same(read_weights(tmp_path))
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    with pytest.raises(Refused, match="cannot be read"):
        read_weights(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["file.ckpt", "file.safetensors", "model.safetensors.index.json"])
@pytest.mark.parametrize("damage", ["empty", "text", "cut"])
def test_unreadable_file_is_refused_by_name(tmp_path, name, damage):
    path = tmp_path / name
    (torch.save if name == "file.ckpt" else save_file)({"w": torch.zeros(1000)}, path)
    path.write_bytes({"empty": b"", "text": b"<html>Not found</html>", "cut": path.read_bytes()[:2000]}[damage])
    with pytest.raises(Refused, match=name):
        read_weights(path)


def test_git_lfs_pointer_is_recognised(tmp_path):
    (tmp_path / "model.bin").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    with pytest.raises(Refused, match="git lfs pull"):
        read_weights(tmp_path / "model.bin")
