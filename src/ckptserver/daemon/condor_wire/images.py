"""An old file's bytes, into a checkpoint and out of one."""

import os
import time
from collections.abc import Iterator
from typing import Any

from ...model.blocks import BLOCK_SIZE, digest_of
from ...model.errors import failure
from ...model.manifest import read_entries
from ...model.summary import Summary
from ...model.tree import FILE, Entry
from ...protocol.requests import Store
from ...service.access import Caller
from ...service.threads import Batches
from ...service.transfer.incoming import Fill, Incoming
from ...service.transfer.outgoing import Outgoing, Range
from ...service.transfer.record import Ended, Transfer
from .names import File
from .packets import MAX_SIZE

_PATH = b"image"
_ORDER = "granted_ns"
IMPORT_MARK = "imported"


def order_of(summary: Summary) -> int:
    """When its store was granted. Within a job this always grows, whatever the clock does."""
    text = summary.meta.get(_ORDER, "")
    return int(text) if text.isdecimal() and len(text) < 30 else int(summary.time * 1e9)


def transfer_of(direction: str, file: File, caller: Caller, **more: Any) -> Transfer:
    """It is off the record until a grant puts it there, and no old client can resume."""
    return Transfer(direction, file.job, caller, on_record=False, resumable=False, **more)


def store_request(
    file: File, size: int | None, order: int, run: int | None = None, imported: bool = False
) -> Store:
    meta = {_ORDER: str(order)} | ({IMPORT_MARK: "yes"} if imported else {})
    return Store(job=str(file.job), upload=os.urandom(16).hex(), run=run, size=size, meta=meta)


def check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise failure("limit", f"the legacy protocol carries a file of at most {MAX_SIZE} bytes")


async def write_image(size: int | None, fill: Fill, incoming: Incoming) -> None:
    """Reads `size` bytes and no more, or else to the end."""
    incoming.add_entry(
        Entry(FILE, _PATH, 0o600, time.time_ns(), size or 0, open_ended=size is None)
    )
    done = 0
    while done != size:
        await incoming.room()
        wanted = BLOCK_SIZE if size is None else min(BLOCK_SIZE, size - done)
        filled = await incoming.add_data(wanted, fill)
        check_size(done := done + filled)
        if filled < wanted:
            if size is not None:
                raise Ended("peer-closed", f"{size} bytes were announced, but {done} arrived")
            if not done:
                raise Ended("peer-closed", "the stream ended before its first byte")
            break
    incoming.end(1, done)


async def read_image(outgoing: Outgoing) -> tuple[int, Batches[bytes]]:
    """The size, and the blocks one at a time. Each is checked here, since no old client can."""
    summary = outgoing.summary
    check_size(summary.bytes)
    files = []
    if summary.files == 1:
        lines = [chunk async for batch in outgoing.manifest() for chunk in batch]
        files = [entry for entry in read_entries(lines) if entry.kind == FILE]
    if not files:
        raise failure("unsupported", "the legacy protocol carries only a checkpoint of one file")
    await outgoing.lane.run(_probe, outgoing, files[0])
    return files[0].size, outgoing.lane.batches(_checked(outgoing, files[0]), lambda _: 1, 1)


def _probe(outgoing: Outgoing, entry: Entry) -> None:
    """Raises now, while a refusal is possible, if the file is unreadable, short or begins badly."""
    if entry.size:
        next(_checked(outgoing, entry))
        next(outgoing.pieces([Range(entry.path, entry.size - 1, 1)], spans=False))


def _checked(outgoing: Outgoing, entry: Entry) -> Iterator[bytes]:
    blocks = outgoing.pieces([Range(entry.path, 0, entry.size)], spans=False)
    for index, block in enumerate(blocks):
        assert isinstance(block, bytes)
        if (len(block), digest_of(block)) != entry.block(index):
            misread = failure("disk-error", "a block was read wrongly once; check the server")
            outgoing.examine(Range(entry.path, index * BLOCK_SIZE, 1), misread)
        yield block
