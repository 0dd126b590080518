"""Moves bytes into a snapshot: by threads on the CPU, and on a side stream from a GPU."""

import contextlib
import os
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from unpause.bridge.internals.foreach import copy_all

PIECE_BYTES = 16 * 2**20
_COPY_THREADS = 4

Pair = tuple[Tensor, Tensor]
"""A target and its source."""


class Pieces:
    """Copies on the CPU, for several threads to share. One call copies a piece, without the interpreter's lock."""

    def __init__(self, pairs: list[Pair]) -> None:
        self._waiting: deque[tuple[list[Tensor], list[Tensor]]] = deque()
        room = 0
        for target, source in pairs:
            if room <= 0:
                self._waiting.append(([], []))
                room = PIECE_BYTES
            self._waiting[-1][0].append(target)
            self._waiting[-1][1].append(source)
            room -= target.nbytes
        self.uncopied = set(map(id, self._waiting))

    @torch.no_grad()
    def copy(self) -> None:
        """Until no piece is left that another thread has not begun."""
        while True:
            try:
                piece = self._waiting.popleft()
            except IndexError:
                return
            copy_all(*piece)
            self.uncopied.remove(id(piece))


@contextlib.contextmanager
def copied_meanwhile(pairs: list[Pair]) -> Iterator[None]:
    """Training waits, so its cores are free. Torch's own copy uses only one under torchrun, with OMP_NUM_THREADS=1."""
    pieces = Pieces(pairs)
    # With more threads than cores, the one that holds the interpreter's lock would wait for a core.
    helpers = min(_COPY_THREADS, _cores() // torch.get_num_threads(), len(pieces.uncopied)) - 1
    with ThreadPoolExecutor(_COPY_THREADS, "unpause-copy") as threads:
        shares = [threads.submit(pieces.copy) for _ in range(helpers)]
        yield
        pieces.copy()
        for share in shares:
            share.result()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class SideStreams:
    """One for each GPU. The CPU does not wait for the copies on them."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._running: list[tuple[torch.device, torch.cuda.Event, torch.cuda.Event, bool]] = []

    @contextlib.contextmanager
    def copying(self, device: torch.device, holds_up: bool) -> Iterator[torch.cuda.Event]:
        """Gives the event that ends the block's copies. With `holds_up`, the GPU's later work waits for it."""
        main = torch.cuda.current_stream(device)
        side = self._streams.setdefault(device, torch.cuda.Stream(device))
        side.wait_stream(main)
        start, end = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))
        side.record_event(start)
        with torch.cuda.stream(side):
            yield end
        side.record_event(end)
        self._running.append((device, start, end, holds_up))
        if holds_up:
            main.wait_event(end)

    def wait(self) -> float:
        """Returns the seconds for which the copies held up a GPU."""
        seconds = dict.fromkeys(self._streams, 0.0)
        while self._running:
            device, start, end, holds_up = self._running.pop()
            end.synchronize()
            seconds[device] += holds_up * start.elapsed_time(end) / 1000
        return max(seconds.values(), default=0.0)
