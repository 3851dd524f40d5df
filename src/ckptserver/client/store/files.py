"""Storing files, in one pass over each."""

from collections.abc import Callable, Generator
from contextlib import closing

from ...model.blocks import digest_of, zero_digest
from ...model.limits import BLOCK_SIZE
from ...model.tree import FILE, Entry
from ...system.disk.blockfile import blocks_of, read_into
from ..net.call import RetryingCall
from ..net.connection import Connection
from ..results import Stored
from .sender import Sender
from .sources import Source

OnSent = Callable[[Entry], object]
"""Is given each file with its digests, and again if a retry sends it again."""

_SMALL_BYTES = 64 << 10
_SMALL_ENTRIES = 64


def store_sources(
    call: RetryingCall, sender: Sender, sources: list[Source], on_sent: OnSent | None
) -> Stored:
    size = sender.request.size or 0
    buffer = memoryview(bytearray(min(size, BLOCK_SIZE)))

    def attempt(connection: Connection) -> Stored:
        sender.begin(connection, small=size <= _SMALL_BYTES and len(sources) <= _SMALL_ENTRIES)
        for source in () if sender.committed else sources:
            sender.entry(source.entry)
            if source.entry.kind == FILE:
                digests = _send_file(sender, source, buffer)
                if on_sent is not None:
                    on_sent(source.entry._replace(digests=digests))
        return sender.commit()

    with call:
        return call.run(attempt)


def _send_file(sender: Sender, source: Source, buffer: memoryview) -> bytes:
    digests = bytearray()
    with closing(_blocks(source, buffer)) as blocks:
        for block, size in blocks:
            digest = zero_digest(size) if block is None else digest_of(block)
            sender.block(size, digest, block)
            digests += digest
    return bytes(digests)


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
