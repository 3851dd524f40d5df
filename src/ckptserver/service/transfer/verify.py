"""Reading stored data back, and comparing it with its manifest. Everything here blocks."""

from collections.abc import Iterable
from contextlib import closing

from ...model.blocks import BLOCK_SIZE, block_count
from ...model.errors import Damaged
from ...model.manifest import read_entries
from ...model.names import Job
from ...model.tree import FILE
from ...storage.interface import Reader, Steps, Storage


def verify_checkpoint(storage: Storage, job: Job, number: int) -> Steps:
    """Yields the size of each block as it is checked. Raises Damaged at the first fault."""
    with closing(storage.open_checkpoint(job, number)) as reader:
        yield from verify_all(reader)
        for part in range(reader.summary.parts or 0):
            try:
                with closing(storage.open_checkpoint(job, number, part)) as part_reader:
                    yield from verify_all(part_reader)
            except Damaged as damage:
                raise type(damage)(f"in part {part}, {damage}") from None


def verify_all(reader: Reader) -> Steps:
    for entry in read_entries(reader.manifest(afresh=True)):
        if entry.kind == FILE:
            yield from reader.verify(entry, range(block_count(entry.size)))


def verify_place(reader: Reader, path: bytes, offsets: Iterable[int]) -> None:
    """Check the manifest, and the blocks of one file that someone suspects."""
    blocks = {offset // BLOCK_SIZE for offset in offsets}
    for entry in read_entries(reader.manifest(afresh=True)):
        if entry.kind == FILE and entry.path == path:
            sum(reader.verify(entry, blocks))
