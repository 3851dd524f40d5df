"""How a checkpoint's blocks are packed into objects.

The blocks that are not zeros follow each other in the manifest's order, and a pack ends with the
block that brings it to PACK_BYTES. So the manifest alone tells where each block lies, small files
share a request, and no object needs a multipart upload.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ....model.blocks import BLOCK_SIZE, block_count, zero_digest
from ....model.tree import FILE, FOLDER, Entry

PACK_BYTES = 8 * BLOCK_SIZE
"""Part of the format."""


class Block(NamedTuple):
    path: bytes
    offset: int
    size: int
    digest: bytes

    @property
    def is_zeros(self) -> bool:
        return self.digest == zero_digest(self.size)


def blocks_in(entry: Entry, first: int = 0) -> Iterator[Block]:
    for index in range(first, block_count(entry.size)):
        yield Block(entry.path, index * BLOCK_SIZE, *entry.block(index))


class PackMap:
    """Which pack holds what, worked out from a manifest."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.folders: list[bytes] = []
        self._files: list[Entry] = []
        self._file_index: dict[bytes, int] = {}
        self._starts: list[tuple[int, int]] = []
        """Each pack's first block, as its file's index and its offset."""
        filled = PACK_BYTES
        for entry in entries:
            if entry.kind == FOLDER:
                self.folders.append(entry.path)
            elif entry.kind == FILE:
                self._file_index[entry.path] = len(self._files)
                for block in blocks_in(entry):
                    if not block.is_zeros:
                        if filled >= PACK_BYTES:
                            self._starts.append((len(self._files), block.offset))
                            filled = 0
                        filled += block.size
                self._files.append(entry)

    def __len__(self) -> int:
        return len(self._starts)

    def file(self, path: bytes) -> Entry | None:
        index = self._file_index.get(path)
        return None if index is None else self._files[index]

    def pack_at(self, path: bytes, offset: int) -> int:
        """The last pack that starts at or before this byte, or -1."""
        return bisect_right(self._starts, (self._file_index[path], offset)) - 1

    def end_in(self, pack: int, path: bytes) -> int | None:
        """The offset at which the next pack starts, if that is in this file."""
        if pack + 1 < len(self) and self._starts[pack + 1][0] == self._file_index[path]:
            return self._starts[pack + 1][1]
        return None

    def blocks(self, pack: int) -> Iterator[tuple[Block, int]]:
        """Each block of a pack, and where it lies in the pack."""
        (first_file, offset), filled = self._starts[pack], 0
        for index in range(first_file, len(self._files)):
            for block in blocks_in(self._files[index], offset // BLOCK_SIZE):
                if not block.is_zeros:
                    yield block, filled
                    filled += block.size
                    if filled >= PACK_BYTES:
                        return
            offset = 0
