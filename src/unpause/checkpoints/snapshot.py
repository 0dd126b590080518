"""A copy of a checkpoint that training cannot change, in memory that is reused from save to save."""

import contextlib
import itertools
import mmap
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from unpause.bridge.internals.tensor_guards import CachedByForm
from unpause.checkpoints.copying import PIECE_BYTES, Pair, SideStreams, copied_meanwhile
from unpause.checkpoints.host_memory import HostMemory
from unpause.checkpoints.late_copy import LateCopy, may_be_late
from unpause.checkpoints.structure_copy import StructureCopy, are_ordinary
from unpause.checkpoints.yielding_pickle import Reductions
from unpause.state.contents import address_space

_ALIGNMENT = 64
_SMALL_BYTES = 2**17
"""To copy a smaller tensor takes no longer than to guard it, or to hand it to a thread."""
_FLOATS = {torch.float64, torch.float32, torch.float16, torch.bfloat16}


class _Layout(NamedTuple):
    """Each list has an entry for every tensor. Lists are read and compared much faster than tensors one by one."""

    firsts: list[int]
    """The position of the first tensor with the same storage. Tied weights stay tied, and are written once."""
    storage_bytes: list[int]
    dtypes: list[torch.dtype]
    offsets: list[Any]
    shapes: list[torch.Size]
    strides: list[Any]


class _Forms:
    """What tensors rarely change from one save to the next. The lists leave out the special ones."""

    def __init__(self, tensors: list[Tensor]) -> None:
        doubtful = [] if are_ordinary(tensors) else tensors
        self.special = {at for at, one in enumerate(doubtful) if not are_ordinary([one])}
        """The positions of those that stand-ins cannot replace."""
        tensors = self.ordinary(tensors)
        self.dtypes, self.shapes = [one.dtype for one in tensors], [one.shape for one in tensors]
        self.strides = list(map(Tensor.stride, tensors))
        self.devices, self.on_cpu = [one.device for one in tensors], [one.is_cpu for one in tensors]
        self.float_bytes = [one.nbytes if _is_run_of_floats(one) else None for one in tensors]
        """Where this is all of its storage, a tensor can be copied as it is, with no view of its bytes."""
        self.gpus = {device for device in set(self.devices) if device.type == "cuda"}

    def ordinary(self, tensors: list[Tensor]) -> list[Tensor]:
        return [one for at, one in enumerate(tensors) if at not in self.special] if self.special else tensors


class Snapshots:
    """Holds one snapshot at a time: taking the next overwrites the last."""

    def __init__(self) -> None:
        self._memory, self._streams = HostMemory(), SideStreams()
        self._late: LateCopy | None = None
        self._forms_of = CachedByForm(_Forms)
        self._forget()

    def _forget(self) -> None:
        self._block: mmap.mmap | None = None
        self._layout = _Layout([], [], [], [], [], [])
        self._stand_ins: list[Tensor] = []
        """The last snapshot's tensors. To make them takes longer than to fill them, so the next uses them again."""
        self._places: dict[int, int] = {}
        """Where each storage lies in the block, by the position of its first tensor."""
        self.reductions: Reductions = {}

    def prepare(self, size: int) -> None:
        self._memory.prepare(size)

    def take(
        self, checkpoint: dict[str, Any], resting: Iterable[Tensor] = (), constant: Iterable[Any] = ()
    ) -> dict[str, Any]:
        """Some copies go on after this returns; call `wait` before reading the snapshot.

        The `resting` tensors are not expected to change before `finish_copying`, and may be copied until then.
        The `constant` objects never change, and are not copied.
        """
        self.finish_copying()
        self._late, shared = None, set(map(id, constant))
        # Most often the last snapshot's stand-ins fit, and one walk is enough.
        walk = StructureCopy(itertools.chain(self._stand_ins, itertools.repeat(torch.empty(0))), shared)
        snapshot, sources = walk.of(checkpoint), walk.sources
        del walk  # it would keep a block alive that has become too small
        forms = self._forms_of(sources)
        special, sources = {id(sources[at]) for at in forms.special}, forms.ordinary(sources)
        layout, addresses = _describe(sources, forms)
        if self._lay_out(layout, pinned=bool(forms.gpus)) or special:
            snapshot = StructureCopy(iter(self._stand_ins), shared, special).of(checkpoint)
        self._fill(sources, addresses, forms, set(map(id, resting)))
        return snapshot

    def wait(self) -> float:
        """Returns the seconds for which the copies held up a GPU."""
        if self._late is not None:
            self._late.run()
        return self._streams.wait()

    def finish_copying(self) -> None:
        """On the thread that trains."""
        if self._late is not None:
            self._late.finish()

    def is_torn(self) -> bool:
        """After `wait`: whether a resting tensor may have changed before its copy was complete."""
        return self._late is not None and self._late.is_torn()

    def release(self) -> None:
        self.finish_copying()
        self._streams.wait()
        self._memory.release()
        self._forget()

    def _lay_out(self, layout: _Layout, pinned: bool) -> bool:
        """Returns whether it has made new stand-ins. Those before the first difference stay."""
        if layout == self._layout and self._block is not None:
            self._memory.reserve(0, pinned)
            return False
        places, size = {}, 0
        for first in dict.fromkeys(layout.firsts):
            places[first] = size
            size += layout.storage_bytes[first] + -layout.storage_bytes[first] % _ALIGNMENT
        block = self._memory.reserve(size, pinned)
        rows, earlier = list(zip(*layout, strict=True)), zip(*self._layout, strict=True)
        same = itertools.takewhile(bool, map(operator.eq, rows, earlier)) if block is self._block else ()
        stand_ins = self._stand_ins[: sum(same)]
        kept = {id(one): self.reductions[id(one)] for one in stand_ins}
        self._forget()
        for first, length, dtype, offset, shape, strides in rows[len(stand_ins) :]:
            holder = stand_ins[first] if first < len(stand_ins) else _bytes_in(block, places[first], length)
            stand_in = torch.empty(0, dtype=dtype, device="cpu")
            stand_ins.append(stand_in.set_(holder.untyped_storage(), offset, shape, strides))
        self._block, self._layout, self._stand_ins, self._places = block, layout, stand_ins, places
        self.reductions = dict.fromkeys(map(id, stand_ins)) | kept
        return True

    def _fill(self, sources: list[Tensor], addresses: list[int], forms: _Forms, resting: set[int]) -> None:
        assert self._block is not None
        sizes, on_cpu = self._layout.storage_bytes, forms.on_cpu
        small = {first: at for first, at in self._places.items() if on_cpu[first] and sizes[first] < _SMALL_BYTES}
        large = [first for first in self._places if first not in small]
        late = {first for first in large if id(sources[first]) in resting and sizes[first] >= _SMALL_BYTES}
        with copied_meanwhile(self._begin_copies([first for first in large if first not in late], sources, forms)):
            block, memory = self._block, address_space()
            for first, at in small.items():
                block[at : at + sizes[first]] = memory[addresses[first] : addresses[first] + sizes[first]]
            shared = {first for first in late if not may_be_late(sources[first])}
            with copied_meanwhile(self._begin_copies(sorted(shared), sources, forms)):
                pairs = [(self._stand_ins[first], sources[first]) for first in sorted(late - shared)]
                self._late = LateCopy(pairs, self._streams) if pairs else None

    def _begin_copies(self, firsts: list[int], sources: list[Tensor], forms: _Forms) -> list[Pair]:
        """Those from a device. It returns the others, which are left to the CPU."""
        assert self._block is not None
        pairs: list[Pair] = []
        with contextlib.ExitStack() as streams:
            for device in forms.gpus if firsts else ():
                streams.enter_context(self._streams.copying(device, holds_up=True))
            for first in firsts:
                source, size = sources[first], self._layout.storage_bytes[first]
                if forms.float_bytes[first] == size <= PIECE_BYTES:
                    pairs.append((self._stand_ins[first], source))
                    continue
                target = _bytes_in(self._block, self._places[first], size)
                whole = torch.empty(0, dtype=torch.uint8, device=source.device).set_(source.untyped_storage())
                if forms.on_cpu[first]:
                    pairs += zip(target.split(PIECE_BYTES), whole.split(PIECE_BYTES), strict=True)
                else:
                    target.copy_(whole, non_blocking=whole.is_cuda)
        return pairs


def _is_run_of_floats(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in _FLOATS and tensor.is_contiguous()


def _describe(tensors: list[Tensor], forms: _Forms) -> tuple[_Layout, list[int]]:
    """With the address of each one's storage."""
    storages = list(map(Tensor.untyped_storage, tensors))
    addresses, sizes = list(map(UntypedStorage.data_ptr, storages)), list(map(UntypedStorage.nbytes, storages))
    firsts = list(range(len(tensors)))
    if len(set(addresses)) < len(addresses):
        found: dict[Any, int] = {}
        firsts = list(map(found.setdefault, zip(forms.devices, addresses, sizes, strict=True), firsts))
    offsets = list(map(Tensor.storage_offset, tensors))
    return _Layout(firsts, sizes, forms.dtypes, offsets, forms.shapes, forms.strides), addresses


def _bytes_in(block: mmap.mmap, at: int, size: int) -> Tensor:
    return torch.frombuffer(block, dtype=torch.uint8, count=size, offset=at)
