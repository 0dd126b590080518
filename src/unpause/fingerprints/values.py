"""Short values that are equal when what they stand for is equal, bit for bit."""

import itertools
import json
import random
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from unpause.data.digests import digest
from unpause.fingerprints.on_device import Deferred, checksum_on_device, is_on_device
from unpause.fingerprints.tensors import entries, leaves
from unpause.fingerprints.traces import GENERATOR, HASH
from unpause.state.checksums import tensor_crc
from unpause.state.contents import hash_values
from unpause.state.rng import GENERATOR_TYPES, GlobalRng, generator_state

_SHORT = 60
_MOST_PARTS = 1000


def fingerprint(value: Any) -> Any:
    """A number or a short text stands for itself, so that a report can show it. It never waits for a device."""
    try:
        return _fingerprint(value)
    except Exception:  # a subclass of Tensor may support almost no operation, and looking must not fail a run
        return f"{HASH}unreadable"


def fingerprint_each(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: fingerprint(value) for name, value in named.items()}


def fingerprint_batch(batch: Any, name: str) -> dict[str, Any]:
    return fingerprint_each(dict(itertools.islice(leaves(batch, name, opens_objects=True), _MOST_PARTS)))


def fingerprint_global_rng(device: torch.device) -> dict[str, Any]:
    return {name: f"{HASH}{_state_crc(state):08x}" for name, state in GlobalRng(device).capture().items()}


def encode_fingerprints(step: int, kind: str, values: Mapping[str, Any]) -> str:
    """One line of a trace. This is what waits for the device."""
    return json.dumps({"step": step, "kind": kind, "values": values}, default=Deferred.read) + "\n"


def _fingerprint(value: Any) -> Any:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{HASH}{zlib.crc32(value.tobytes()):08x} {value.shape}"
    if isinstance(value, torch.Tensor):
        return _of_tensor(entries(value))
    if isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom):
        return f"{GENERATOR}{_state_crc(generator_state(value)):08x}"
    if isinstance(value, int | float | None) or (isinstance(value, str) and len(value) <= _SHORT):
        return value
    return f"{HASH}{zlib.crc32(ascii(digest(value)).encode()):08x}"


def _of_tensor(numbers: torch.Tensor) -> Any:
    if numbers.numel() == 1 and not numbers.is_complex():
        return Deferred(numbers, lambda number: number) if is_on_device(numbers) else numbers.item()
    shape = tuple(numbers.shape)

    def spelt(checksum: int) -> str:
        return f"{HASH}{checksum % 2**64:08x} {shape}"

    return Deferred(checksum_on_device(numbers), spelt) if is_on_device(numbers) else spelt(hash_values(numbers))


def _state_crc(state: Any) -> int:
    return tensor_crc(state) if isinstance(state, torch.Tensor) else zlib.crc32(repr(state).encode())
