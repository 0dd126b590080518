from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.compare import assert_equal

from unpause.checkpoints import single_file, yielding_pickle
from unpause.checkpoints.snapshot import Snapshots


def test_snapshot_does_not_follow_later_changes_and_keeps_ties():
    layer = torch.nn.BatchNorm1d(3)
    tied = layer.weight.detach()[1:]
    checkpoint = {"state": layer.state_dict(), "tied": tied, "array": np.zeros(2), "list": [torch.ones(0)]}
    snapshot = Snapshots().take(checkpoint)
    layer.weight.data.add_(1)
    checkpoint["array"] += 1
    checkpoint["list"].append(1)
    assert snapshot["state"]["weight"].tolist() == [1, 1, 1] and snapshot["array"].tolist() == [0, 0]
    assert len(snapshot["list"]) == 1
    assert snapshot["state"]._metadata == layer.state_dict()._metadata
    assert snapshot["tied"].data_ptr() == snapshot["state"]["weight"][1:].data_ptr()


def test_every_kind_of_tensor_survives_the_file(tmp_path):
    tensors = [
        torch.arange(6.0).view(2, 3).T,
        torch.tensor(True),
        torch.ones(3, dtype=torch.bfloat16),
        torch.tensor([1 + 2j]).conj(),
        torch.eye(3).to_sparse(),
        torch.nn.Parameter(torch.ones(2)),
        torch.ones(1).expand(4),
    ]
    torch.save(Snapshots().take({"tensors": tensors}), tmp_path / "file")
    assert_equal(torch.load(tmp_path / "file")["tensors"], tensors)


def test_memory_is_reused_and_grows_when_it_must():
    snapshots = Snapshots()
    first = snapshots.take({"a": torch.zeros(10)})["a"].data_ptr()
    assert snapshots.take({"a": torch.ones(20)})["a"].data_ptr() == first
    assert snapshots.take({"a": torch.ones(10**6)})["a"].sum() == 10**6


@pytest.mark.parametrize("guess", [0, 10**6, 10**8])
def test_a_large_state_is_copied_whole_whatever_size_was_expected(guess):
    snapshots, state = Snapshots(), {"odd": torch.arange(5_000_001), "small": torch.arange(3)}
    snapshots.prepare(guess)
    assert_equal(snapshots.take(state), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e5m2])
@pytest.mark.parametrize("size", [2**10, 2**18, 2**24 + 2**20])
def test_every_bit_is_copied_also_of_nans(dtype, size):
    noise = torch.randint(256, (size,), dtype=torch.uint8)
    assert torch.equal(Snapshots().take({"a": noise.view(dtype)})["a"].view(torch.uint8), noise)


def test_large_tensor_that_wants_gradients_leaves_no_graph_in_the_snapshot():
    copied = Snapshots().take({"a": torch.ones(2**16, requires_grad=True) * 2})["a"]
    assert not copied.requires_grad and copied.sum() == 2**17


def test_each_file_is_its_own_state_while_forms_and_ties_change_among_many_tensors(tmp_path):
    def state(value, **changed):
        many = {at: {"step": torch.tensor(value), "mean": torch.full((3,), value + at)} for at in range(300)}
        return {"first": torch.full((2,), value), "many": many, "last": torch.full((2,), value)} | changed

    def write(snapshot):
        with yielding_pickle.reusing(snapshots.reductions):
            single_file.write(snapshot, tmp_path / "file")

    snapshots, base = Snapshots(), torch.arange(4.0)
    states = [
        *(state(0.0), state(1.0), state(2.0, last=torch.arange(2)), state(3.0, more=torch.ones(5)), state(4.0)),
        *(state(5.0, first=base[:2], last=base[2:]), state(6.0, first=base[2:], last=base[:2])),
        *(state(7.0, first=torch.ones(0)), state(8.0, first=torch.ones(0)), state(9.0, last=torch.ones(10**6))),
        *(state(10.0, many={}), state(11.0)),
    ]
    with ThreadPoolExecutor(1) as writer:
        for one in states:
            writer.submit(write, snapshots.take(one)).result()
            assert_equal(torch.load(tmp_path / "file"), one)


@pytest.mark.gpu
def test_gpu_work_that_follows_a_snapshot_does_not_reach_it():
    snapshots, weights = Snapshots(), torch.zeros(64, 2**20, device="cuda")
    for value in range(3):
        snapshot = snapshots.take({"weights": weights})
        weights += 1
        assert snapshots.wait() > 0
        assert snapshot["weights"].is_pinned() and snapshot["weights"].unique().tolist() == [value]
    snapshots.release()
