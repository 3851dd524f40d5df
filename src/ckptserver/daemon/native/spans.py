"""Sending a long part of a file as DATA frames, from a thread, since the disk may block.

What is in the page cache goes by sendfile. The rest is read with O_DIRECT, which is quicker than
filling the cache with data that is read once.
"""

import os
import select
import socket
import ssl
import time
from contextlib import suppress

from ...model.blocks import ZEROS, Buffer
from ...model.errors import Damaged
from ...model.limits import BLOCK_SIZE
from ...protocol import frames
from ...service.admission import Turn
from ...service.transfer.outgoing import Span
from ...service.transfer.record import Ended, Transfer
from ...storage.interface import as_damage
from ...system.disk.pagecache import is_cached
from ..channel import peer_lost
from .link import Link

# After either of these the thread is given back, so a stalled peer never holds one.
_PATIENCE_MS = 20
_STINT_SECONDS = 0.05
_BLOCKS_PER_READ = 4


class SpanSender:
    """When the peer stalls, the rest of the frame is left in the channel's `unsent`."""

    def __init__(self, link: Link, transfer: Transfer, span: Span) -> None:
        self._context = link.service.context
        self._channel = link.channel
        self._transfer = transfer
        self._file = span.file
        self._offset = span.where.offset
        self._end = span.where.offset + span.where.length
        self._blocks_per_read = _BLOCKS_PER_READ
        self._lost: Ended | None = None
        self._writable = select.poll()
        self._writable.register(link.channel.socket, select.POLLOUT)

    async def send(self, turn: Turn) -> None:
        channel = self._channel
        while self._offset < self._end:
            await turn.wait()
            await channel.send(b"")  # what is left of a notice
            channel.sending = True
            try:
                await self._context.bulk.run(self._stint)
            finally:
                channel.sending = False
            if self._lost is not None:
                raise self._lost
            if channel.unsent:
                self._blocks_per_read = 1  # more would be read in vain for a slow peer
                await channel.send(b"")

    def _stint(self) -> None:
        until = time.monotonic() + _STINT_SECONDS
        while self._offset < self._end and not self._channel.unsent and time.monotonic() < until:
            length = min(self._blocks_per_read * BLOCK_SIZE, self._end - self._offset)
            if not self._channel.encrypted and is_cached(self._file.fd, self._offset, length):
                self._send_cached(self._offset + length)
            else:
                self._send_read(length)

    def _send_cached(self, end: int) -> None:
        self._file.use_cache()
        while self._offset < end and not self._channel.unsent:
            at = self._offset
            frame_end = at + self._begin_frame()
            while at < frame_end and not self._channel.unsent:
                if not (sent := self._sendfile(at, frame_end - at)):
                    break
                at += sent
            if at < frame_end:
                rest = memoryview(bytearray(frame_end - at))
                self._read(at, [rest])
                self._send(rest)

    def _sendfile(self, offset: int, length: int) -> int:
        """0 if the peer has stalled, or the file is short or faulty."""
        while True:
            try:
                return os.sendfile(self._channel.socket.fileno(), self._file.fd, offset, length)
            except BlockingIOError:
                if not self._await_room():
                    return 0
            except ConnectionError as error:
                self._lost = peer_lost(error)
                return 0
            except OSError:
                return 0

    def _send_read(self, length: int) -> None:
        pool = self._context.pool
        starts = range(0, length, BLOCK_SIZE)
        blocks = [pool.take_block(min(BLOCK_SIZE, length - start)) for start in starts]
        try:
            self._read(self._offset, blocks)
            for block in blocks:
                if not self._channel.unsent:
                    self._begin_frame()
                    self._send(block)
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

    def _begin_frame(self) -> int:
        size = min(BLOCK_SIZE, self._end - self._offset)
        self._offset += size
        self._transfer.moved += size
        self._transfer.settled += size
        more = 0 if self._channel.encrypted else socket.MSG_MORE
        self._send(frames.pack_header(frames.DATA, size, size, frames.NO_DIGEST), more)
        return size

    def _send(self, data: Buffer, flags: int = 0) -> None:
        channel, rest = self._channel, memoryview(data)
        try:
            while rest and not channel.unsent:
                try:
                    rest = rest[channel.socket.send(rest, flags) :]
                except (BlockingIOError, ssl.SSLWantWriteError, ssl.SSLWantReadError):
                    if not self._await_room():
                        break
        except OSError as error:
            self._lost = self._lost or peer_lost(error)
        if rest:
            channel.unsent = bytes(channel.unsent) + rest

    def _await_room(self) -> bool:
        self._channel.blocked = True
        try:
            return bool(self._writable.poll(_PATIENCE_MS))
        finally:
            self._channel.blocked = False
