"""Storing files, in one pass over each."""

from collections.abc import Generator
from contextlib import closing

from ...model.blocks import digest_of, zero_digest
from ...model.limits import BLOCK_SIZE
from ...model.tree import FILE
from ...system.disk.blockfile import blocks_of, read_into
from ..net.call import RetryingCall
from ..net.connection import Connection
from ..net.retry import RetryPolicy
from ..net.servers import Servers
from ..results import Stored
from .sender import Sender
from .sources import Source

_SMALL_BYTES = 64 << 10
_SMALL_ENTRIES = 64


def store_sources(
    servers: Servers, sender: Sender, sources: list[Source], policy: RetryPolicy
) -> Stored:
    size = sum(source.entry.size for source in sources)
    stored_size = sum(source.allocated for source in sources)
    sender.request |= {"size": size, "stored_size": stored_size, "entries": len(sources)}
    policy.total = size
    buffer = memoryview(bytearray(min(size, BLOCK_SIZE)))

    def attempt(connection: Connection) -> Stored:
        sender.begin(connection, small=size <= _SMALL_BYTES and len(sources) <= _SMALL_ENTRIES)
        for source in () if sender.committed else sources:
            sender.entry(source.entry)
            if source.entry.kind == FILE:
                _send_file(sender, source, buffer)
        return sender.commit()

    with RetryingCall(servers, policy, sender.request) as call:
        return call.run(attempt)


def _send_file(sender: Sender, source: Source, buffer: memoryview) -> None:
    with closing(_blocks(source, buffer)) as blocks:
        for block, size in blocks:
            sender.block(size, zero_digest(size) if block is None else digest_of(block), block)


def _blocks(
    source: Source, buffer: memoryview
) -> Generator[tuple[memoryview | None, int], None, None]:
    """A generator, so that an OSError of the caller's is not taken for one of this file."""
    with source.reading() as fd:
        for offset, size, hole in blocks_of(fd, source.entry.size):
            block = None if hole else read_into(fd, offset, buffer[:size])
            if block is not None and len(block) < size:
                raise source.changed()
            yield block, size
