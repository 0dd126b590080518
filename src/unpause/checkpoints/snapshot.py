"""A copy of a checkpoint that training cannot change, in memory that is reused from save to save."""

import contextlib
import copy
import mmap
import sys
from collections import OrderedDict
from typing import Any

import torch

_ALIGNMENT = 64
_MADV_WIPEONFORK = 18  # Linux; the mmap module has no name for it
_IMMUTABLE = (str, int, float, bool, bytes, type(None), torch.dtype, torch.device, torch.Size)


class Snapshots:
    """Holds one snapshot at a time: taking the next overwrites the last."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._pinned_at: int | None = None
        self._copying: list[torch.cuda.Event] = []
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def take(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Copies from a GPU go on after this returns; call `wait` before reading them."""
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        snapshot = _copy_structure(checkpoint, pairs, {})
        # One copy for each storage, so that tied weights stay tied and are written once.
        storages = {_storage_key(source): source.untyped_storage() for source, _ in pairs}
        offsets, size = {}, 0
        for key, storage in storages.items():
            offsets[key] = size
            size += -(-storage.nbytes() // _ALIGNMENT) * _ALIGNMENT
        gpus = {device for device, _ in storages if device.type == "cuda"}
        memory = self._reserve(size, pinned=bool(gpus))

        copies = {}
        with contextlib.ExitStack() as side_streams:
            for device in gpus:
                self._enter_side_stream(device, side_streams)
            for key, storage in storages.items():
                target = torch.frombuffer(memory, dtype=torch.uint8, count=storage.nbytes(), offset=offsets[key])
                source = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                copies[key] = target.copy_(source, non_blocking=source.is_cuda).untyped_storage()
        for source, placeholder in pairs:
            placeholder.set_(copies[_storage_key(source)], int(source.storage_offset()), source.shape, source.stride())
        return snapshot

    def wait(self) -> None:
        while self._copying:
            self._copying.pop().synchronize()

    def release(self) -> None:
        self.wait()
        if self._pinned_at is not None:
            torch.cuda.cudart().cudaHostUnregister(self._pinned_at)
        self._memory = self._pinned_at = None

    def _enter_side_stream(self, device: torch.device, stack: contextlib.ExitStack) -> None:
        """The GPU's later work waits for the copies, since it changes what they read. The CPU does not wait."""
        main = torch.cuda.current_stream(device)
        side = self._streams.setdefault(device, torch.cuda.Stream(device))
        side.wait_stream(main)
        stack.callback(main.wait_stream, side)
        stack.callback(lambda: self._copying.append(side.record_event(torch.cuda.Event(blocking=True))))
        stack.enter_context(torch.cuda.stream(side))

    def _reserve(self, size: int, pinned: bool) -> mmap.mmap:
        if self._memory is None or len(self._memory) < size:
            self.release()
            self._memory = _allocate(size + size // 100 + 2**20)
        if pinned and self._pinned_at is None:
            # torch's own pinned allocator would round each tensor up to a power of two.
            address = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, len(self._memory), 0))
            self._pinned_at = address
        return self._memory


def _allocate(size: int) -> mmap.mmap:
    if sys.platform != "linux":
        return mmap.mmap(-1, size)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages make the first copy quick. Shared with forked loader workers, every page would fault again.
    for advice in mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK:
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    return memory


def _storage_key(tensor: torch.Tensor) -> tuple[torch.device, tuple[int, int]]:
    storage = tensor.untyped_storage()
    return tensor.device, (storage.data_ptr(), storage.nbytes())


def _copy_structure(value: Any, pairs: list[tuple[torch.Tensor, torch.Tensor]], memo: dict[int, Any]) -> Any:
    """Each ordinary tensor becomes an empty one, listed in `pairs` beside its source."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind in (dict, OrderedDict):
        copied = kind((key, _copy_structure(item, pairs, memo)) for key, item in value.items())
        if kind is OrderedDict:  # a state_dict keeps its modules' versions in an attribute
            vars(copied).update(copy.deepcopy(vars(value)))
        return copied
    if kind in (list, tuple):
        return kind(_copy_structure(item, pairs, memo) for item in value)
    if kind is torch.Tensor and _is_ordinary(value):
        pairs.append((value, torch.empty(0, dtype=value.dtype, device="cpu")))
        return pairs[-1][1]
    if isinstance(value, torch.Tensor) and not value.is_leaf:
        value = value.detach()
    return copy.deepcopy(value, memo)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_meta or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and tensor.numel() > 0 and not special
