"""A copy of a checkpoint that training cannot change, in memory that is reused from save to save."""

import contextlib
import itertools
import mmap
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from unpause.checkpoints.copying import PIECE_BYTES, Pair, SideStreams, copied_meanwhile
from unpause.checkpoints.host_memory import HostMemory
from unpause.checkpoints.late_copy import LateCopy, may_be_late
from unpause.checkpoints.layout import FormReader, TensorLayout, layout_of
from unpause.checkpoints.structure_copy import StructureCopy
from unpause.checkpoints.yielding_pickle import Reductions
from unpause.state.contents import address_space

_ALIGNMENT = 64
_SMALL_BYTES = 2**17
"""To copy a smaller tensor takes no longer than to guard it, or to hand it to a thread."""


class Snapshots:
    """Holds one snapshot at a time: taking the next overwrites the last."""

    def __init__(self) -> None:
        self._memory, self._streams, self._forms = HostMemory(), SideStreams(), FormReader()
        self._late: LateCopy | None = None
        self._forget()

    def _forget(self) -> None:
        self._block: mmap.mmap | None = None
        self._layout = TensorLayout([], [], [], [])
        self._stand_ins: list[Tensor] = []
        """The last snapshot's tensors. To make them takes longer than to fill them, so the next uses them again."""
        self._places: dict[int, int] = {}
        """Where each storage lies in the block, by the position of its first tensor."""
        self.reductions: Reductions = {}

    def prepare(self, size: int) -> None:
        self._memory.prepare(size)

    @torch.inference_mode(False)  # or the next save could not write into the stand-ins
    def take(
        self, checkpoint: dict[str, Any], resting: Iterable[Tensor] = (), constant: Iterable[Any] = ()
    ) -> dict[str, Any]:
        """Some copies go on after this returns; call `wait` before reading the snapshot.

        The `resting` tensors are not expected to change before `finish_copying`, and may be copied until then.
        The `constant` objects never change, and are not copied.
        """
        self.finish_copying()
        self._late, shared = None, set(map(id, constant))
        walk = StructureCopy(itertools.chain(self._stand_ins.copy(), self._new_stand_ins()), shared)
        snapshot, sources = walk.of(checkpoint), walk.sources
        del walk  # it would keep a block alive that has become too small
        forms = self._forms.read(sources)
        if None in forms:
            special = {id(one) for one, form in zip(sources, forms, strict=True) if form is None}
            sources, forms = list(itertools.compress(sources, forms)), list(filter(None, forms))
            snapshot = StructureCopy(iter(self._stand_ins), shared, special).of(checkpoint)
        layout, addresses = layout_of(sources, forms)
        gpus = {form.device for form in set(forms) if form.device.type == "cuda"}
        self._lay_out(layout, pinned=bool(gpus))
        self._fill(sources, addresses, gpus, set(map(id, resting)))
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

    def _new_stand_ins(self) -> Iterator[Tensor]:
        while True:
            self._stand_ins.append(torch.empty(0, device="cpu"))
            yield self._stand_ins[-1]

    def _lay_out(self, layout: TensorLayout, pinned: bool) -> None:
        """Points each stand-in at its place in the block. Those before the first difference are there already."""
        stand_ins = self._stand_ins
        del stand_ins[len(layout.firsts) :]
        if layout == self._layout and self._block is not None:
            self._memory.reserve(0, pinned)
            return
        places, size = {}, 0
        for first in dict.fromkeys(layout.firsts):
            places[first] = size
            size += layout.storage_bytes[first] + -layout.storage_bytes[first] % _ALIGNMENT
        are_equal = map(operator.eq, zip(*layout, strict=True), zip(*self._layout, strict=True))
        last_block, reductions = self._block, self.reductions
        self._forget()  # an error below must not leave a layout that the stand-ins no longer have
        block = self._memory.reserve(size, pinned)
        same = sum(itertools.takewhile(bool, are_equal)) if block is last_block else 0
        for at in range(same, len(stand_ins)):
            first, form = layout.firsts[at], layout.forms[at]
            holder = stand_ins[first] if first < at else _bytes_in(block, places[first], layout.storage_bytes[at])
            empty = torch.empty(0, dtype=form.dtype, device="cpu")
            stand_ins[at].data = empty.set_(holder.untyped_storage(), layout.offsets[at], form.shape, form.strides)
        self._block, self._layout, self._stand_ins, self._places = block, layout, stand_ins, places
        self.reductions = dict(itertools.islice(reductions.items(), same)) | dict.fromkeys(map(id, stand_ins[same:]))

    def _fill(self, sources: list[Tensor], addresses: list[int], gpus: set[torch.device], resting: set[int]) -> None:
        assert self._block is not None
        block, memory, sizes, forms = self._block, address_space(), self._layout.storage_bytes, self._layout.forms
        small, large, idle = (list[int]() for _ in range(3))
        for first in self._places:
            if sizes[first] < _SMALL_BYTES:
                (small if forms[first].is_on_cpu else large).append(first)
            else:
                (idle if id(sources[first]) in resting else large).append(first)
        with copied_meanwhile(self._begin_copies(large, sources, gpus)):
            for first in small:
                at, start, size = self._places[first], addresses[first], sizes[first]
                block[at : at + size] = memory[start : start + size]
            shared = {first for first in idle if not may_be_late(sources[first])}
            with copied_meanwhile(self._begin_copies(sorted(shared), sources, gpus)):
                late = [(self._stand_ins[first], sources[first]) for first in idle if first not in shared]
                self._late = LateCopy(late, self._streams) if late else None

    def _begin_copies(self, firsts: list[int], sources: list[Tensor], gpus: set[torch.device]) -> list[Pair]:
        """Begins those from a device, and returns those that are left to the CPU."""
        assert self._block is not None
        pairs: list[Pair] = []
        with contextlib.ExitStack() as streams:
            for device in gpus if firsts else ():
                streams.enter_context(self._streams.copying(device, holds_up=True))
            for first in firsts:
                source, size, form = sources[first], self._layout.storage_bytes[first], self._layout.forms[first]
                if form.float_bytes == size <= PIECE_BYTES:
                    pairs.append((self._stand_ins[first], source))
                    continue
                target = _bytes_in(self._block, self._places[first], size)
                whole = torch.empty(0, dtype=torch.uint8, device=source.device).set_(source.untyped_storage())
                if form.is_on_cpu:
                    pairs += zip(target.split(PIECE_BYTES), whole.split(PIECE_BYTES), strict=True)
                else:
                    target.copy_(whole, non_blocking=whole.is_cuda)
        return pairs


def _bytes_in(block: mmap.mmap, at: int, size: int) -> Tensor:
    return torch.frombuffer(block, dtype=torch.uint8, count=size, offset=at)
