"""Reading stored data back, and comparing it with its manifest. Everything here blocks."""

import os
from collections.abc import Generator, Iterable
from contextlib import closing

from ..disk.blockfile import BlockFile, blocks_of
from ..disk.buffers import aligned
from ..model import paths
from ..model.blocks import block_count
from ..model.errors import Damaged
from ..model.limits import BLOCK_SIZE
from ..model.manifest import read_entries
from ..model.names import Job
from ..model.storage import Reader, Storage, as_damage
from ..model.tree import FILE, Entry

Steps = Generator[int, None, None]


def verify_checkpoint(storage: Storage, job: Job, number: int) -> Steps:
    """Yields the size of each block as it is checked. Raises Damaged at the first fault."""
    with closing(storage.open_checkpoint(job, number)) as reader:
        yield from verify_all(reader)
        for part in range(reader.summary.parts or 0):
            with closing(storage.open_checkpoint(job, number, part)) as part_reader:
                yield from verify_all(part_reader)


def verify_all(reader: Reader) -> Steps:
    buffer = aligned()
    for entry in read_entries(reader.manifest()):
        if entry.kind == FILE:
            yield from _verify_file(reader, entry, range(block_count(entry.size)), buffer)


def verify_place(reader: Reader, path: bytes | None, offsets: Iterable[int]) -> None:
    """Check the manifest, and the blocks of one file that someone suspects."""
    blocks = {offset // BLOCK_SIZE for offset in offsets}
    for entry in read_entries(reader.manifest()):
        if entry.kind == FILE and entry.path == path:
            sum(_verify_file(reader, entry, blocks, aligned()))


def _verify_file(
    reader: Reader, entry: Entry, blocks: range | set[int], buffer: memoryview
) -> Steps:
    name = paths.shown(entry.path)
    fd = reader.open_file(entry.path)
    try:
        with as_damage(name):
            if (size := os.fstat(fd).st_size) != entry.size:
                raise Damaged(f"{name} has {size} bytes in place of {entry.size}")
            file = BlockFile(fd)
            for index, (offset, length, hole) in enumerate(blocks_of(fd, size)):
                if index not in blocks:
                    continue
                if (length, file.digest(offset, buffer[:length], hole)) != entry.block(index):
                    raise Damaged(f"{name} has a bad block at byte {offset}")
                yield length
        if not size:
            yield 0  # so that a run of empty files can be paced and stopped too
    finally:
        os.close(fd)
