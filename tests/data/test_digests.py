import numpy as np
import pytest
import torch

from unpause.data.digests import NewestBatch, agree, digest


def batch(number=0):
    return {"image": torch.full((2, 3), number, dtype=torch.bfloat16), "mask": np.zeros(2), "names": ["a", "b"]}


@pytest.mark.parametrize(
    "other", [{"image": batch(1)["image"]}, {"mask": np.ones(2)}, {"mask": np.zeros((2, 1))}, {"names": ["b", "a"]}]
)
def test_any_part_of_a_batch_counts(other):
    assert agree(digest(batch()), digest(batch()))
    assert not agree(digest(batch()), digest(batch() | other))


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda batch: batch["image"].data.add_(1),
        lambda batch: batch["mask"].fill(1),
        lambda batch: batch["names"].pop(),
        lambda batch: batch.pop("image"),
    ],
)
def test_batches_that_training_always_overwrites_are_hashed_as_they_were_loaded(overwrite):
    newest = NewestBatch()
    for number in range(6):
        newest.note(loaded := batch(number))
        overwrite(loaded)
        assert newest.digest() == digest(batch(number))


def test_tensor_that_is_overwritten_once_is_left_out_of_the_check():
    newest = NewestBatch()
    for number in range(6):
        newest.note(loaded := batch(number))
    loaded["image"] += 1
    assert agree(newest.digest(), digest(batch(5)))
    assert not agree(newest.digest(), digest(batch(5) | {"names": ["c", "d"]}))
