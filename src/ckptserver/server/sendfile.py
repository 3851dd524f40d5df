"""Sending part of a file as DATA frames, with no copy. In a thread, since a cold file blocks."""

import errno
import os
import select
import socket
import time

from ..model.blocks import ZEROS, Buffer
from ..model.limits import BLOCK_SIZE
from ..protocol import frames
from ..service.admission import Turn
from ..service.outgoing import Span
from ..service.transfer import Transfer
from .channel import peer_lost
from .link import Link

# After either of these the thread is given back, so a stalled peer never holds one.
_PATIENCE_MS = 10
_STINT_SECONDS = 0.05
_READ_AHEAD = 16 * BLOCK_SIZE


class SpanSender:
    def __init__(self, link: Link, transfer: Transfer, span: Span) -> None:
        self._link = link
        self._channel = link.channel
        self._transfer = transfer
        self._fd = span.fd
        self._offset = self._frame_end = self._advised = span.where.offset
        self._end = span.where.offset + span.where.length
        self._header: Buffer = b""

    async def send(self, turn: Turn) -> None:
        channel = self._channel
        while self._offset < self._end:
            if self._between_frames:
                channel.sending = False
                await turn.wait()
                await channel.send(b"")  # what is left of a notice
                channel.sending = True
            if await self._link.service.context.bulk.run(self._push):
                await channel.wait(writable=True)
        channel.sending = False

    @property
    def _between_frames(self) -> bool:
        return self._offset == self._frame_end

    def _push(self) -> bool:
        """Returns whether it stopped because the peer takes no more."""
        writable = select.poll()
        writable.register(self._channel.socket, select.POLLOUT)
        until = time.monotonic() + _STINT_SECONDS
        while self._offset < self._end:
            try:
                self._step()
            except BlockingIOError:
                self._channel.blocked = True
                stalled = not writable.poll(_PATIENCE_MS)
                self._channel.blocked = False
                if stalled:
                    return True
            except OSError as error:
                raise peer_lost(error) from None
            if self._between_frames and time.monotonic() >= until:
                break
        return False

    def _step(self) -> None:
        sock = self._channel.socket
        if self._between_frames:
            size = min(BLOCK_SIZE, self._end - self._offset)
            self._frame_end += size
            self._header = frames.pack_header(frames.DATA, size, size, frames.NO_DIGEST)
        while self._header:
            self._header = self._header[sock.send(self._header, socket.MSG_MORE) :]
        wanted = self._frame_end - self._offset
        try:
            sent = os.sendfile(sock.fileno(), self._fd, self._offset, wanted)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EBADMSG, errno.EUCLEAN):
                raise
            sent = 0
        # The frame is promised. Zeros fail the client's check, and it then has us examine the file.
        sent = sent or sock.send(ZEROS[:wanted])
        self._offset += sent
        self._transfer.moved += sent
        self._transfer.settled += sent
