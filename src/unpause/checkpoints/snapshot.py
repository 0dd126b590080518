"""A copy of a checkpoint that training cannot change, in memory that is reused from save to save."""

import contextlib
import copy
import ctypes
import io
import mmap
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_ALIGNMENT = 64
_COPY_THREADS = 4
_PIECE_BYTES = 8 * 2**20
_SMALL_BYTES = 2**18
_MADV_WIPEONFORK = 18  # Linux; the mmap module has no name for it
_IMMUTABLE = {str, int, float, bool, bytes, type(None), torch.dtype, torch.device, torch.Size}


class Snapshots:
    """Holds one snapshot at a time: taking the next overwrites the last."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._is_unused = False
        self._pinned_at: int | None = None
        self._copying: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def prepare(self, size: int) -> None:
        """Gets about this much memory ready for the first snapshot. A fresh page costs many times its copy."""
        if self._memory is None and sys.platform == "linux":  # elsewhere it could not be resized
            self._memory, self._is_unused = _allocate(_with_room(size)), True
            torch.frombuffer(self._memory, dtype=torch.uint8)[: size : mmap.PAGESIZE].zero_()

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

        copies, moves = {}, []
        with contextlib.ExitStack() as side_streams:
            for device in gpus:
                self._enter_side_stream(device, side_streams)
            for key, storage in storages.items():
                target = torch.frombuffer(memory, dtype=torch.uint8, count=storage.nbytes(), offset=offsets[key])
                copies[key] = target.untyped_storage()
                if storage.device.type == "cpu":
                    moves.append((target.data_ptr(), storage.data_ptr(), storage.nbytes()))
                else:
                    source = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                    target.copy_(source, non_blocking=source.is_cuda)
        _move_bytes(moves)
        for source, placeholder in pairs:
            placeholder.set_(copies[_storage_key(source)], int(source.storage_offset()), source.shape, source.stride())
        return snapshot

    def wait(self) -> float:
        """Returns the seconds for which the copies held up a GPU."""
        seconds = 0.0
        while self._copying:
            start, end = self._copying.pop()
            end.synchronize()
            seconds = max(seconds, start.elapsed_time(end) / 1000)
        return seconds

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
        start, end = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))
        side.record_event(start)
        self._copying.append((start, end))
        stack.callback(main.wait_stream, side)
        stack.callback(side.record_event, end)
        stack.enter_context(torch.cuda.stream(side))

    def _reserve(self, size: int, pinned: bool) -> mmap.mmap:
        if self._memory is not None and self._is_unused:
            self._memory.resize(_with_room(size))  # which may move it, so only while no tensor points into it
        elif self._memory is None or len(self._memory) < size:
            self.release()
            self._memory = _allocate(_with_room(size))
        self._is_unused = False
        if pinned and self._pinned_at is None:
            # torch's own pinned allocator would round each tensor up to a power of two.
            address = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, len(self._memory), 0))
            self._pinned_at = address
        return self._memory


def _move_bytes(moves: list[tuple[int, int, int]]) -> None:
    """Each is a target address, a source address and a length. Training waits, so its cores are free.

    Torch's own copy would use one of them under torchrun, which sets OMP_NUM_THREADS=1.
    """
    pieces = [
        (target + start, source + start, min(_PIECE_BYTES, size - start))
        for target, source, size in moves
        for start in range(0, size, _PIECE_BYTES)
    ]

    def move(some: list[tuple[int, int, int]]) -> None:
        for piece in some:
            ctypes.memmove(*piece)

    # Each call lets go of the interpreter's lock, and over small pieces threads would only fight for it.
    move([piece for piece in pieces if piece[2] < _SMALL_BYTES])
    if large := [piece for piece in pieces if piece[2] >= _SMALL_BYTES]:
        with ThreadPoolExecutor(_COPY_THREADS, "unpause-copy") as threads:
            list(threads.map(move, (large[at::_COPY_THREADS] for at in range(_COPY_THREADS))))


def _with_room(size: int) -> int:
    return size + size // 100 + 2**20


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
        if _IMMUTABLE.issuperset(map(type, value)):  # such as a generator's state
            return kind(value)
        return kind(_copy_structure(item, pairs, memo) for item in value)
    if kind is torch.Tensor and _is_ordinary(value):
        pairs.append((value, torch.empty(0, dtype=value.dtype, device="cpu")))
        return pairs[-1][1]
    if isinstance(value, torch.Tensor) and not value.is_leaf:
        value = value.detach()
    try:
        return copy.deepcopy(value, memo)
    except RuntimeError:  # it holds a computed tensor, as a layer under spectral_norm does
        stored = io.BytesIO()
        torch.save(value, stored)
        return torch.load(io.BytesIO(stored.getvalue()), map_location="cpu", weights_only=False)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_meta or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and tensor.numel() > 0 and not special
