"""Seekable files in memory that is used again, since fresh memory is several times slower."""

import mmap
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...model.blocks import BLOCK_SIZE, ZEROS, block_count, block_size, digest_of, zero_digest
from ...model.tree import Entry
from ...system.disk.buffers import aligned
from ..seeking import sought
from .sources import Blocks
from .upload import Upload, UploadFile

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_BLOCKS_PER_AREA = 16
# Or each fork, as of a data loader's workers, would make the next save copy every page.
_MADV_WIPEONFORK = 18


class BlockStock:
    """Grows to the most blocks that were lent at once, and keeps them until `clear`."""

    def __init__(self) -> None:
        self._free: list[memoryview] = []
        self._lock = threading.Lock()

    def take(self) -> memoryview:
        with self._lock:
            if not self._free:
                area = aligned(_BLOCKS_PER_AREA * BLOCK_SIZE)
                assert isinstance(area.obj, mmap.mmap)
                area.obj.madvise(_MADV_WIPEONFORK)
                starts = reversed(range(0, len(area), BLOCK_SIZE))
                self._free += [area[start : start + BLOCK_SIZE] for start in starts]
            return self._free.pop()

    def give(self, blocks: list[memoryview]) -> None:
        self._free += reversed(blocks)

    def clear(self) -> None:
        self._free = []


class MemoryFile(UploadFile):
    """A block that was never written is a hole. Past the file's end, a block holds old data."""

    def __init__(self, upload: Upload, entry: Entry, stock: BlockStock) -> None:
        super().__init__(upload, entry)
        self._entry = entry
        self._stock = stock
        self._blocks: dict[int, memoryview] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._check_open()
        self._position = sought(offset, whence, self._position, self._size)
        return self._position

    def _write(self, rest: memoryview) -> None:
        if rest and self._position > self._size:
            self._resize(self._position)
        for index, start, length in _pieces(self._position, len(rest)):
            if (block := self._blocks.get(index)) is None:
                block = self._blocks[index] = self._stock.take()
                if (in_file := block_size(self._size, index)) > 0:
                    block[:in_file] = ZEROS[:in_file]
            block[start : start + length] = rest[:length]
            rest = rest[length:]
            self._position += length
            self._size = max(self._size, self._position)

    def _resize(self, size: int) -> None:
        index, end = divmod(self._size, BLOCK_SIZE)
        if size > self._size and index in self._blocks:
            new_end = block_size(size, index)
            self._blocks[index][end:new_end] = ZEROS[end:new_end]
        elif size < self._size:
            cut = [each for each in self._blocks if each >= block_count(size)]
            self._stock.give([self._blocks.pop(each) for each in cut])
        self._size = size

    def truncate(self, size: int | None = None, /) -> int:
        self._check_open()
        end = self._position if size is None else sought(size, os.SEEK_SET, 0, 0)
        self._upload._guarded(lambda: self._resize(end))
        return end

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        self._check_open()
        self._upload._check()
        target, done = memoryview(buffer).cast("B"), 0
        wanted = min(len(target), self._size - self._position)
        for index, start, length in _pieces(self._position, wanted):
            target[done : done + length] = self._blocks.get(index, ZEROS)[start : start + length]
            done += length
        self._position += done
        return done

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(self._size - self._position, 0)
        self.readinto(content := bytearray(left if size is None or size < 0 else min(size, left)))
        return bytes(content)

    read1 = read

    def _end(self) -> None:
        super()._end()
        # Or thousands of small files would hold a block each.
        index, end = divmod(self._size, BLOCK_SIZE)
        if end < BLOCK_SIZE // 2 and (last := self._blocks.get(index)) is not None:
            self._blocks[index] = memoryview(bytes(last[:end]))
            self._stock.give([last])

    @property
    def entry(self) -> Entry:
        return self._entry._replace(size=self._size, open_ended=False)

    @property
    def allocated(self) -> int:
        return min(len(self._blocks) * BLOCK_SIZE, self._size)

    def blocks(self, buffer: memoryview) -> Blocks:
        for index, _, size in _pieces(0, self._size):
            block = self._blocks[index][:size] if index in self._blocks else None
            yield block, size, zero_digest(size) if block is None else digest_of(block)

    def release(self) -> None:
        blocks, self._blocks = self._blocks, {}
        self._stock.give([each for each in blocks.values() if not each.readonly])


def _pieces(position: int, length: int) -> Iterator[tuple[int, int, int]]:
    """For each block of a range: its index, where the range starts in it, and how much it has."""
    while length > 0:
        index, start = divmod(position, BLOCK_SIZE)
        yield index, start, (taken := min(length, BLOCK_SIZE - start))
        position, length = position + taken, length - taken
