"""Page-aligned block buffers, as O_DIRECT needs them."""

import mmap
import threading
from contextlib import suppress

from ...model.blocks import BLOCK_SIZE

_HUGE_PAGE = 2 << 20


def _map(size: int, for_disk: bool = True) -> mmap.mmap:
    area = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if for_disk and size >= _HUGE_PAGE:
        # The kernel pins a huge page for a direct write far faster than 512 small ones.
        with suppress(OSError):
            area.madvise(mmap.MADV_HUGEPAGE)
    return area


def aligned(size: int = BLOCK_SIZE) -> memoryview:
    return memoryview(_map(size))


class BufferPool:
    """Lends blocks from one area, latest first, so that only those in use become resident.

    It never makes a borrower wait: past its size it maps blocks that are not kept.
    """

    def __init__(self, blocks: int, for_disk: bool = True) -> None:
        self._blocks = blocks
        self._area = _map(blocks * BLOCK_SIZE, for_disk)
        view = memoryview(self._area)
        self._free = [view[i * BLOCK_SIZE : (i + 1) * BLOCK_SIZE] for i in reversed(range(blocks))]
        self._lock = threading.Lock()

    def take(self) -> memoryview:
        with self._lock:
            return self._free.pop() if self._free else aligned()

    def take_block(self, size: int) -> memoryview:
        """A short block gets plain memory of its own size, which `give` ignores."""
        return self.take() if size == BLOCK_SIZE else memoryview(bytearray(size))

    def give(self, buffer: memoryview) -> None:
        if buffer.obj is self._area:
            with self._lock:
                self._free.append(buffer)

    def trim(self) -> None:
        """Return the memory to the system, if none of it is lent."""
        with self._lock:
            if len(self._free) == self._blocks:
                self._area.madvise(mmap.MADV_DONTNEED)
