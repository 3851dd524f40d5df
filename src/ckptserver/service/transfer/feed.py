"""Moving the bytes of a copy, from the checkpoint that is held open to a store."""

import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

from attrs import define

from ...model.blocks import BLOCK_SIZE, block_count, digest_of, zero_digest
from ...model.errors import failure
from ...model.fields import Fields
from ...model.tree import Entry
from .incoming import Incoming
from .outgoing import Outgoing, Range

_REPORT_SECONDS = 0.1
_BATCH_BYTES = 4 * BLOCK_SIZE
_ENTRY_WEIGHT = 4 << 10


class _Block(NamedTuple):
    size: int
    digest: bytes
    data: bytes | None
    """None for zeros."""


def _contents(source: Outgoing) -> Iterator[Entry | _Block]:
    """Blocking. Each entry, and after a file its checked blocks."""
    for entry in source.entries():
        yield entry
        blocks = ((index, *entry.block(index)) for index in range(block_count(entry.size)))
        for are_zeros, alike in groupby(blocks, lambda each: each[2] == zero_digest(each[1])):
            if are_zeros:
                yield from (_Block(size, digest, None) for _, size, digest in alike)
                continue
            run = [*alike]
            where = Range(entry.path, run[0][0] * BLOCK_SIZE, sum(size for _, size, _ in run))
            pieces = source.pieces([where], spans=False)
            for (index, size, digest), piece in zip(run, pieces, strict=True):
                if not isinstance(piece, bytes) or digest_of(piece) != digest:
                    misread = failure("bad-digest", "the server misread a block of the source")
                    source.examine(Range(entry.path, index * BLOCK_SIZE, size), misread)
                yield _Block(size, digest, piece)


def _size(item: Entry | _Block) -> int:
    return item.size if isinstance(item, _Block) else 0


def _weight(item: Entry | _Block) -> int:
    return _ENTRY_WEIGHT + (item.size if isinstance(item, _Block) and item.data else 0)


def _give(incoming: Incoming, items: deque[Entry | _Block]) -> None:
    """Blocking. As many as the store's turn allows."""
    while items and incoming.may_take(_size(items[0])):
        if isinstance(item := items.popleft(), Entry):
            incoming.add_entry(item._replace(digests=b""))
        elif item.data is None:
            incoming.add_zeros(item.size, item.digest)
        else:
            (buffer := incoming.pool.take_block(item.size))[:] = item.data
            incoming.add_block(buffer, item.size, item.digest)
        if incoming.must_write:
            incoming.write()
    incoming.write()


@define
class Feed:
    """Gives the source's parts to their stores."""

    _source: Outgoing
    _total: int
    _report: Callable[[Fields], Awaitable[None]]
    done: int = 0
    _report_at: float = 0.0

    async def report(self) -> None:
        if time.monotonic() >= self._report_at:
            self._report_at = time.monotonic() + _REPORT_SECONDS
            number = self._source.grant.number
            await self._report({"number": number, "done": self.done, "total": self._total})

    async def receive(self, incoming: Incoming) -> None:
        source = self._source
        for held in incoming.held_lists():  # a killed server's upload must be gone through
            async for _ in held:
                pass
        async for batch in source.lane.batches(_contents(source), _weight, _BATCH_BYTES):
            items = deque(batch)
            while items:
                await incoming.wait_for_turn(_size(items[0]))
                await incoming.run_stint(partial(_give, incoming, items))
            self.done += sum(map(_size, batch))
            await self.report()
        incoming.end(source.summary.files, source.summary.bytes)
