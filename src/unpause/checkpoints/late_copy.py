"""The part of a snapshot that is copied while the next step runs. A write before its end would tear the snapshot.

Three things prevent that. A tensor whose memory has another owner is not copied late. The first use of any late tensor
waits for the whole copy. And `is_torn` looks for the traces of a write that has got past both.
"""

import os
import threading

import torch
from torch import Tensor

from unpause.bridge.internals.first_use import FirstUse, owns_memory_alone, writes_and_owners
from unpause.checkpoints.copying import Pair, Pieces, SideStreams
from unpause.state.contents import address_space

_END_BYTES = 64


def may_be_late(tensor: Tensor) -> bool:
    is_plain = (tensor.is_cpu or tensor.is_cuda) and not (tensor.requires_grad or tensor.is_inference())
    return is_plain and tensor.nbytes == tensor.untyped_storage().nbytes() and owns_memory_alone(tensor)


class LateCopy:
    def __init__(self, pairs: list[Pair], streams: SideStreams) -> None:
        # Through these aliases the copy reads without counting as a use. They also keep the memory alive.
        aliased = [(target, source.detach()) for target, source in pairs]
        self._sources = [source for _, source in aliased]
        self._traces = _traces(self._sources)
        self._pieces = Pieces([pair for pair in aliased if pair[1].is_cpu])
        self._ends: dict[torch.device, torch.cuda.Event] = {}
        for device in {source.device for source in self._sources if source.is_cuda}:
            with streams.copying(device, holds_up=False) as self._ends[device]:
                for target, source in aliased:
                    if source.device == device:
                        target.copy_(source, non_blocking=True)
        self._writer_copies, self._training_copies = threading.Lock(), threading.Lock()
        self._was_written = False
        self._process = os.getpid()
        self._first_use = FirstUse([source for _, source in pairs], self.finish)

    def run(self) -> None:
        """On the writer's thread. What a GPU copies may still be on its way afterwards."""
        with self._writer_copies:
            self._pieces.copy()
        with self._training_copies:
            pass

    def finish(self) -> None:
        """Training helps with what is left, and may change the sources afterwards."""
        if os.getpid() == self._process:  # a forked loader worker has no writer, and its writes stay its own
            with self._training_copies:
                self._pieces.copy()
                with self._writer_copies:
                    self._note_writes()
                for device, end in self._ends.items():
                    torch.cuda.current_stream(device).wait_event(end)
                self._sources, self._traces = [], []
        self._first_use.stop()

    def is_torn(self) -> bool:
        """Ask as late as possible: a write is counted only when it has ended."""
        with self._training_copies:
            self._note_writes()
            return self._was_written or bool(self._pieces.uncopied)

    def _note_writes(self) -> None:
        self._was_written |= self._traces != _traces(self._sources)


def _traces(tensors: list[Tensor]) -> list[tuple[tuple[int, int], bytes]]:
    """After `weight.data = tensor`, a write to the weight is no use of the tensor, and is not counted for it either."""
    memory, traces = address_space(), []
    for tensor in tensors:
        ends = b""
        if tensor.is_cpu:
            end = (start := tensor.data_ptr()) + tensor.nbytes
            ends = b"".join((memory[start : start + _END_BYTES], memory[end - _END_BYTES : end]))
        traces.append((writes_and_owners(tensor), ends))
    return traces
