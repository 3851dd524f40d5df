"""Sending a long part of a file as DATA frames, from a thread, since the disk may block.

What is in the page cache goes by sendfile. The rest is read with O_DIRECT, which is quicker than
filling the cache with data that is read once.
"""

import socket
import time
from contextlib import suppress

from ...model.blocks import BLOCK_SIZE, ZEROS
from ...model.errors import Damaged
from ...protocol import frames
from ...service.transfer.outgoing import Outgoing, Span
from ...storage.interface import as_damage
from ...system.disk.pagecache import is_cached
from ..channel import Channel
from ..threadsender import ThreadSender

# After this the thread is given back, so that other transfers get their share.
_STINT_SECONDS = 0.05
_BLOCKS_PER_READ = 4


class SpanSender:
    def __init__(self, channel: Channel, outgoing: Outgoing, span: Span) -> None:
        self._channel = channel
        self._outgoing = outgoing
        self._encrypted = channel.encrypted
        self._file = span.file
        self._offset = span.where.offset
        self._end = span.where.offset + span.where.length

    async def send(self) -> None:
        blocks = _BLOCKS_PER_READ
        while self._offset < self._end:
            await self._outgoing.wait_for_turn()
            await self._channel.send(b"")  # what is left of a notice
            with self._channel.lent() as out:
                await self._outgoing.lane.run(self._stint, out, blocks)
            if out.unsent:
                blocks = 1  # more would be read in vain for a slow peer
                await self._channel.send(b"")

    def _stint(self, out: ThreadSender, blocks: int) -> None:
        until = time.monotonic() + _STINT_SECONDS
        while self._offset < self._end and not out.unsent and time.monotonic() < until:
            length = min(blocks * BLOCK_SIZE, self._end - self._offset)
            if not self._encrypted and is_cached(self._file.fd, self._offset, length):
                self._send_cached(out, self._offset + length)
            else:
                self._send_read(out, length)

    def _send_cached(self, out: ThreadSender, end: int) -> None:
        self._file.use_cache()
        while self._offset < end and not out.unsent:
            at = self._offset
            frame_end = at + self._begin_frame(out)
            while at < frame_end and (sent := out.sendfile(self._file.fd, at, frame_end - at)):
                at += sent
            if at < frame_end:
                rest = memoryview(bytearray(frame_end - at))
                self._read(at, [rest])
                out.send(rest)

    def _send_read(self, out: ThreadSender, length: int) -> None:
        pool = self._outgoing.pool
        starts = range(0, length, BLOCK_SIZE)
        blocks = [pool.take_block(min(BLOCK_SIZE, length - start)) for start in starts]
        try:
            self._read(self._offset, blocks)
            for block in blocks:
                if not out.unsent:
                    self._begin_frame(out)
                    out.send(block)
        finally:
            for block in blocks:
                pool.give(block)

    def _read(self, offset: int, blocks: list[memoryview]) -> None:
        """What cannot be read becomes zeros. The client's check then has us examine the file."""
        filled = 0
        with suppress(Damaged), as_damage("the file"):
            filled = self._file.read_many(offset, blocks)
        for block in blocks:
            if filled < len(block):
                block[:] = ZEROS[: len(block)]
            filled -= len(block)

    def _begin_frame(self, out: ThreadSender) -> int:
        size = min(BLOCK_SIZE, self._end - self._offset)
        self._offset += size
        self._outgoing.transfer.moved += size
        self._outgoing.transfer.settled += size
        more = 0 if self._encrypted else socket.MSG_MORE
        out.send(frames.pack_header(frames.DATA, size, size, frames.NO_DIGEST), more)
        return size
