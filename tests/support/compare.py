"""Comparisons at zero tolerance."""

from collections.abc import Mapping

import torch

from unpause.checkpoints import files

COMPARED = ("global_step", "epoch", "state_dict", "optimizer_states", "lr_schedulers", "ema_state_dict")


def assert_equal(one, other, where="value"):
    if isinstance(one, torch.Tensor):
        torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{where}: {text}")
    elif isinstance(one, Mapping):
        assert one.keys() == other.keys(), where
        for key in one:
            assert_equal(one[key], other[key], f"{where}.{key}")
    elif isinstance(one, list | tuple):
        assert len(one) == len(other), where
        for index, pair in enumerate(zip(one, other, strict=True)):
            assert_equal(*pair, f"{where}.{index}")
    else:
        assert one == other, where


def assert_same_run(one, other):
    """Weights, optimizer and scheduler state, and every byte of the metrics."""
    first, second = (files.load(folder / "checkpoints" / "final.ckpt") for folder in (one, other))
    assert first["global_step"] > 0
    for key in (*COMPARED, *(key for key in first if key.startswith("optimizer_"))):
        assert_equal(first.get(key), second.get(key), f"{other.name}: {key}")
    assert (one / "metrics.jsonl").read_text().splitlines() == (other / "metrics.jsonl").read_text().splitlines()
