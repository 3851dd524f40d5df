"""Reading and writing files a block at a time, past the page cache where that is allowed."""

import errno
import fcntl
import mmap
import os
from collections.abc import Iterator

from ...model.blocks import BLOCK_SIZE, Buffer, block_count, block_size, digest_of, zero_digest
from .durable import UNSUPPORTED, start_writeback
from .filesystem import knows_its_holes

# Up to this size, reading a file's holes costs too little to take anyone's word for them.
_ALWAYS_READ = 16 * BLOCK_SIZE


class BlockFile:
    """Whole blocks in aligned buffers go by O_DIRECT; all else goes through the page cache.

    The descriptor stays the caller's. Adjacent blocks are gathered into one write, so a buffer
    is in use until `flush`.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._direct = False
        self._direct_refused = False
        self._run: list[Buffer] = []
        self._run_offset = 0

    def write(self, offset: int, block: Buffer) -> None:
        if offset != self._run_offset + len(self._run) * BLOCK_SIZE:
            self.flush()
        if _suits_direct(block):
            if not self._run:
                self._run_offset = offset
            self._run.append(block)
        else:
            self.flush()
            self._set_direct(False)
            self._write_all([block], offset)

    def flush(self) -> None:
        run, self._run = self._run, []
        if not run:
            return
        self._set_direct(True)
        try:
            self._write_all(run, self._run_offset)
        except OSError as error:
            self._give_up_direct(error)
            self._write_all(run, self._run_offset)
        if not self._direct:
            start_writeback(self.fd, self._run_offset, len(run) * BLOCK_SIZE)

    def read(self, offset: int, buffer: memoryview) -> memoryview:
        """The filled part of `buffer`, which is short only at the end of the file."""
        return buffer[: self.read_many(offset, [buffer])]

    def read_many(self, offset: int, buffers: list[memoryview]) -> int:
        """Fill them in order, with one request to the disk. Returns how many bytes there were."""
        self._set_direct(offset % BLOCK_SIZE == 0 and all(map(_suits_direct, buffers)))
        try:
            filled = os.preadv(self.fd, buffers, offset)
        except OSError as error:
            self._give_up_direct(error)
            filled = 0
        end = 0
        for buffer in buffers:
            start, end = end, end + len(buffer)
            if start <= filled < end:  # a short read need not mean the end of the file
                self.use_cache()
                filled += len(read_into(self.fd, offset + filled, buffer[filled - start :]))
        return filled

    def use_cache(self) -> None:
        """Call before using the descriptor in any other way."""
        self._set_direct(False)

    def digest(self, offset: int, buffer: memoryview, hole: bool) -> bytes:
        """Of the block that fits `buffer`, which holds it afterwards unless it is a hole."""
        return zero_digest(len(buffer)) if hole else digest_of(self.read(offset, buffer))

    def _write_all(self, blocks: list[Buffer], offset: int) -> None:
        written = os.pwritev(self.fd, blocks, offset)
        for block in blocks:
            # A short write comes before a full disk; the next call then gives the cause.
            while written < len(block):
                written += os.pwrite(self.fd, memoryview(block)[written:], offset + written)
            written -= len(block)
            offset += len(block)

    def _set_direct(self, direct: bool) -> None:
        if direct != self._direct and not (direct and self._direct_refused):
            try:
                fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_DIRECT if direct else 0)
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    raise
                self._direct_refused = True
            else:
                self._direct = direct

    def _give_up_direct(self, error: OSError) -> None:
        if error.errno not in UNSUPPORTED or not self._direct:
            raise error
        self._set_direct(False)
        self._direct_refused = True


def _suits_direct(buffer: Buffer) -> bool:
    mapped = isinstance(buffer, memoryview) and isinstance(buffer.obj, mmap.mmap)
    return mapped and len(buffer) == BLOCK_SIZE


def read_into(fd: int, offset: int, buffer: memoryview) -> memoryview:
    filled = 0
    while filled < len(buffer) and (got := os.preadv(fd, [buffer[filled:]], offset + filled)):
        filled += got
    return buffer[:filled]


def blocks_of(fd: int, size: int) -> Iterator[tuple[int, int, bool]]:
    """The offset and size of each block, and whether it lies in a hole and need not be read."""
    status = os.fstat(fd) if size > _ALWAYS_READ else None
    sparse = status and status.st_blocks * 512 < status.st_size and knows_its_holes(fd)
    data_at = -1
    for index in range(block_count(size)):
        offset, length = index * BLOCK_SIZE, block_size(size, index)
        if sparse and data_at < offset:
            data_at = _next_data(fd, offset)
        yield offset, length, data_at >= offset + length


def _next_data(fd: int, offset: int) -> int:
    try:
        return os.lseek(fd, offset, os.SEEK_DATA)
    except OSError as error:
        return os.fstat(fd).st_size if error.errno == errno.ENXIO else offset
