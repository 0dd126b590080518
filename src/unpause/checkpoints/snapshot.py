"""A copy of a checkpoint that training cannot change, in memory that is reused from save to save."""

import contextlib
import copy
import ctypes
import io
import mmap
import os
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from unpause.errors import Failed

_ALIGNMENT = 64
_COPY_THREADS = 4
_HUGE_PAGE_BYTES = 2 * 2**20
_PIECE_BYTES = 8 * 2**20
_SMALL_BYTES = 2**18
_MADV_WIPEONFORK = 18  # Linux; the mmap module has no name for it
_IMMUTABLE = {str, int, float, bool, bytes, type(None), torch.dtype, torch.device, torch.Size}


class _StorageKey(NamedTuple):
    device: torch.device
    address: int
    size: int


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
        keys = [_storage_key(source) for source, _ in pairs]
        offsets, size = {}, 0
        for key in dict.fromkeys(keys):
            offsets[key] = size
            size += _rounded_up(key.size, _ALIGNMENT)
        gpus = {key.device for key in offsets if key.device.type == "cuda"}
        memory = self._reserve(size, pinned=bool(gpus))
        start = _address(memory)
        moves = [(start + at, key.address, key.size) for key, at in offsets.items() if key.device.type == "cpu"]

        copies = {}
        with _moving_bytes(moves), contextlib.ExitStack() as side_streams:
            for device in gpus:
                self._enter_side_stream(device, side_streams)
            for key, (source, placeholder) in zip(keys, pairs, strict=True):
                if key not in copies:
                    target = torch.frombuffer(memory, dtype=torch.uint8, count=key.size, offset=offsets[key])
                    copies[key] = target.untyped_storage()
                    if key.device.type != "cpu":
                        whole = torch.empty(0, dtype=torch.uint8, device=key.device).set_(source.untyped_storage())
                        target.copy_(whole, non_blocking=whole.is_cuda)
                placeholder.set_(copies[key], int(source.storage_offset()), source.shape, source.stride())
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
            # Growing may move it. That splits its huge pages, and is safe only while no tensor points into it.
            if not size <= len(self._memory) <= _with_room(size):
                self._memory.resize(_with_room(size))
        elif self._memory is None or len(self._memory) < size:
            self.release()
            self._memory = _allocate(_with_room(size))
        self._is_unused = False
        if pinned and self._pinned_at is None:
            # torch's own pinned allocator would round each tensor up to a power of two.
            address = _address(self._memory)
            try:
                torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, len(self._memory), 0))
            except torch.cuda.CudaError as error:  # the next kernel would report it again, so there is no going on
                raise Failed(
                    f"Cannot pin {size // 2**20:,} MB of memory for saves in the background ({error})."
                    " Add checkpoint.background=false."
                ) from None
            self._pinned_at = address
        return self._memory


@contextlib.contextmanager
def _moving_bytes(moves: list[tuple[int, int, int]]) -> Iterator[None]:
    """Each is a target address, a source address and a length. Threads copy them while the block runs.

    Training waits, so its cores are free. Torch's own copy would use one under torchrun, which sets OMP_NUM_THREADS=1.
    """
    pieces = [
        (target + start, source + start, min(_PIECE_BYTES, size - start))
        for target, source, size in moves
        for start in range(0, size, _PIECE_BYTES)
    ]
    # Each call lets go of the interpreter's lock, and over small pieces threads would only fight for it.
    small = deque(piece for piece in pieces if piece[2] < _SMALL_BYTES)
    large = deque(piece for piece in pieces if piece[2] >= _SMALL_BYTES)
    # With more threads than cores, the one that holds the lock waits for a core, and the others for the lock.
    helpers = min(_COPY_THREADS, _cores(), len(large)) - 1
    with ThreadPoolExecutor(_COPY_THREADS, "unpause-copy") as threads:
        shares = [threads.submit(_move, large) for _ in range(helpers)]
        yield
        _move(small)
        _move(large)
        for share in shares:
            share.result()


def _move(pieces: deque[tuple[int, int, int]]) -> None:
    """Several threads may share the queue."""
    with contextlib.suppress(IndexError):
        while True:
            ctypes.memmove(*pieces.popleft())


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _address(memory: mmap.mmap) -> int:
    return torch.frombuffer(memory, dtype=torch.uint8).data_ptr()


def _with_room(size: int) -> int:
    """In whole huge pages, since Linux aligns only such blocks."""
    return _rounded_up(size + size // 100 + 2**20, _HUGE_PAGE_BYTES)


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _allocate(size: int) -> mmap.mmap:
    if sys.platform != "linux":
        return mmap.mmap(-1, size)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # makes every copy quicker
    # Shared with forked loader workers, every page would fault again, and a GPU would write to the page left behind.
    try:
        memory.madvise(_MADV_WIPEONFORK)
    except OSError:  # Linux before 4.14
        memory.madvise(mmap.MADV_DONTFORK)
    return memory


def _storage_key(tensor: torch.Tensor) -> _StorageKey:
    storage = tensor.untyped_storage()
    return _StorageKey(tensor.device, storage.data_ptr(), storage.nbytes())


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
