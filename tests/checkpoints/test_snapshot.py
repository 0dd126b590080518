import numpy as np
import pytest
import torch
from support.compare import assert_equal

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


@pytest.mark.gpu
def test_gpu_work_that_follows_a_snapshot_does_not_reach_it():
    snapshots, weights = Snapshots(), torch.zeros(64, 2**20, device="cuda")
    for value in range(3):
        snapshot = snapshots.take({"weights": weights})
        weights += 1
        assert snapshots.wait() > 0
        assert snapshot["weights"].is_pinned() and snapshot["weights"].unique().tolist() == [value]
    snapshots.release()
