"""The block of memory that holds a snapshot, and is reused from save to save."""

import contextlib
import mmap
import sys

import torch

from unpause.errors import Failed

_HUGE_PAGE_BYTES = 2 * 2**20
_MADV_WIPEONFORK = 18  # Linux; the mmap module has no name for it


class HostMemory:
    def __init__(self) -> None:
        self._block: mmap.mmap | None = None
        self._is_unused = False
        self._pinned_at: int | None = None

    def prepare(self, size: int) -> None:
        """Gets about this much ready for the first snapshot. A fresh page costs many times its copy."""
        if self._block is None and sys.platform == "linux":  # elsewhere it could not be resized
            self._block, self._is_unused = _allocate(_with_room(size)), True
            torch.frombuffer(self._block, dtype=torch.uint8)[: size : mmap.PAGESIZE].zero_()

    def reserve(self, size: int, pinned: bool) -> mmap.mmap:
        """The block of the last call, if that is large enough."""
        if self._block is not None and self._is_unused:
            # Growing may move it. That splits its huge pages, and is safe only while no tensor points into it.
            if not size <= len(self._block) <= _with_room(size):
                self._block.resize(_with_room(size))
        elif self._block is None or len(self._block) < size:
            self.release()
            self._block = _allocate(_with_room(size))
        self._is_unused = False
        if pinned and self._pinned_at is None:
            # torch's own pinned allocator would round each tensor up to a power of two.
            address = torch.frombuffer(self._block, dtype=torch.uint8).data_ptr()
            try:
                torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, len(self._block), 0))
            except torch.cuda.CudaError as error:  # the next kernel would report it again, so there is no going on
                raise Failed(
                    f"Cannot pin {size // 2**20:,} MB of memory for saves in the background ({error})."
                    " Add checkpoint.background=false."
                ) from None
            self._pinned_at = address
        return self._block

    def release(self) -> None:
        if self._pinned_at is not None:
            torch.cuda.cudart().cudaHostUnregister(self._pinned_at)
        self._block = self._pinned_at = None


def _with_room(size: int) -> int:
    """In whole huge pages, since Linux aligns only such blocks."""
    return -(-(size + size // 100 + 2**20) // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES


def _allocate(size: int) -> mmap.mmap:
    if sys.platform != "linux":
        return mmap.mmap(-1, size)
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        block.madvise(mmap.MADV_HUGEPAGE)  # makes every copy quicker
    # Shared with forked loader workers, every page would fault again, and a GPU would write to the page left behind.
    try:
        block.madvise(_MADV_WIPEONFORK)
    except OSError:  # Linux before 4.14
        block.madvise(mmap.MADV_DONTFORK)
    return block
