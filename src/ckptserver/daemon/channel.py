"""Frames over one non-blocking socket, plain or TLS, under trio.

It works on the socket itself: trio's streams would copy every block, and SSLStream twice.
"""

import fcntl
import select
import socket
import ssl
import struct
import termios
import threading
import time
from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TypeVar, TypeVarTuple

import trio

from ..model.blocks import BLOCK_SIZE, Buffer
from ..model.fields import Fields
from ..model.limits import MAX_GREETING_BYTES
from ..protocol import frames
from ..protocol.frames import Decoder, Header
from ..service.transfer.record import Ended, Transfer
from .threadsender import WOULD_BLOCK, ThreadSender

T = TypeVar("T")
Args = TypeVarTuple("Args")

_READ_AHEAD = 64 << 10
_LINGER_SECONDS = 2.0
_CALLS_PER_YIELD = 32


class Channel:
    """Raises Ended when the peer is gone, or silent for `idle_timeout`."""

    def __init__(self, sock: socket.socket, idle_timeout: float) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.decoder = Decoder(MAX_GREETING_BYTES)
        self._waiting = False
        self._borrower: ThreadSender | None = None
        self.sending = False
        """Set while a frame is half sent, so that no notice lands inside it."""
        self._unsent: Buffer = b""
        self._idle_timeout = idle_timeout
        self._read_ahead = _READ_AHEAD
        self._calls = 0
        self._reset: OSError | None = None
        self._posting = threading.Lock()
        # OpenSSL allows one call at a time, and a notice may go out while a thread receives.
        self._exclusive: AbstractContextManager[object] = nullcontext()

    @property
    def _ended(self) -> Ended:
        return Ended("peer-closed") if self._reset is None else peer_lost(self._reset)

    @property
    def blocked(self) -> bool:
        """Whether it is waiting for the peer right now."""
        return self._waiting or (self._borrower is not None and self._borrower.blocked)

    @property
    def encrypted(self) -> bool:
        return isinstance(self.socket, ssl.SSLSocket)

    def is_reset(self) -> bool:
        """Even with frames still to be read. A peer that has only stopped sending is not."""
        (poll := select.poll()).register(self.socket, 0)
        return bool(poll.poll(0))

    async def wait(self, writable: bool) -> None:
        ready = trio.lowlevel.wait_writable if writable else trio.lowlevel.wait_readable
        self._waiting, self._calls = True, 0
        try:
            with trio.move_on_after(self._idle_timeout):
                return await ready(self.socket)
        finally:
            self._waiting = False
        raise Ended("idle-timeout")

    async def _call(self, writing: bool, call: Callable[[*Args], T], *args: *Args) -> T:
        self._calls += 1
        if self._calls > _CALLS_PER_YIELD:  # a peer that never makes us wait must still share
            self._calls = 0
            await trio.lowlevel.checkpoint()
        while True:
            try:
                return call(*args)
            except BlockingIOError:
                writable = writing
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as want:
                writable = isinstance(want, ssl.SSLWantWriteError)
            except OSError as error:
                raise peer_lost(error) from None
            await self.wait(writable)

    async def first_byte(self) -> bytes:
        if not (byte := await self._call(False, self.socket.recv, 1, socket.MSG_PEEK)):
            raise self._ended
        return byte

    async def start_tls(self, context: ssl.SSLContext) -> None:
        try:
            secured = context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        except OSError as error:
            raise peer_lost(error) from None
        self.socket, self._exclusive = secured, threading.Lock()
        await self._call(False, secured.do_handshake)

    async def _receive_more(self, most: int) -> None:
        data = await self._call(False, self.socket.recv, most)
        if not data:
            raise self._ended
        self.decoder.feed(data)

    async def magic(self) -> None:
        while not self.decoder.take_magic():
            await self._receive_more(MAX_GREETING_BYTES)

    @property
    def has_header(self) -> bool:
        return len(self.decoder) >= frames.HEADER_SIZE

    async def hears_within(self, seconds: float) -> bool:
        """Whether the next frame's header comes that soon."""
        with trio.move_on_after(seconds):
            while not self.has_header:
                await self._receive_more(self._read_ahead)
        return self.has_header

    def stop_reading_ahead(self) -> None:
        """Until the next header has come, so that what follows it can wait in the kernel."""
        self._read_ahead = frames.HEADER_SIZE

    async def header(self) -> Header:
        while (header := self.decoder.take_header()) is None:
            await self._receive_more(self._read_ahead)
        self._expect_after(header)
        return header

    def _expect_after(self, header: Header) -> None:
        # After a whole block another is likely, and that one should land in place, uncopied.
        self._read_ahead = frames.HEADER_SIZE if header.length == BLOCK_SIZE else _READ_AHEAD

    async def payload(self, length: int) -> bytes:
        while (payload := self.decoder.take(length)) is None:
            await self._receive_more(min(length - len(self.decoder), _READ_AHEAD))
        return payload

    def take_frame(self) -> tuple[Header, Fields] | None:
        """The next frame, if it has arrived. Only a message comes with its payload read."""
        if (header := self.decoder.peek_header()) is None:
            return None
        self._expect_after(header)
        is_message = header.kind == frames.MESSAGE
        if (payload := self.decoder.take(header.length * is_message, frames.HEADER_SIZE)) is None:
            return None
        return header, frames.parse_message(header, payload) if is_message else {}

    def receive_until(self, until: float) -> bool:
        """For a thread. Whether more has come for `take_frame` by that time."""
        data = self._call_until(until, self.socket.recv, self._read_ahead)
        self.decoder.feed(data or b"")
        return data is not None

    def fill_within(self, target: memoryview, seconds: float, counted_in: Transfer) -> int:
        """For a thread. Gives how much of the payload has come that soon."""
        until, filled = time.monotonic() + seconds, 0
        got: int | None = self.decoder.drain_into(target)
        while got is not None:
            counted_in.moved += got
            if (filled := filled + got) == len(target):
                break
            got = self._call_until(until, self._receive_into, target[filled:])
        return filled

    def _call_until(self, until: float, receive: Callable[[*Args], T], *args: *Args) -> T | None:
        while True:
            try:
                with self._exclusive:
                    got = receive(*args)
            except WOULD_BLOCK:
                (poll := select.poll()).register(self.socket, select.POLLIN)
                if (left := until - time.monotonic()) <= 0 or not poll.poll(left * 1000):
                    return None
            except OSError as error:
                raise peer_lost(error) from None
            else:
                if not got:
                    raise self._ended
                return got

    async def payload_into(self, target: memoryview, counted_in: Transfer) -> None:
        got = filled = self.decoder.drain_into(target)
        while True:
            counted_in.moved += got
            if filled == len(target):
                return
            got = await self._call(False, self._receive_into, target[filled:])
            if not got:
                raise self._ended
            filled += got

    def _receive_into(self, target: memoryview) -> int:
        receive = self.socket.recv_into
        filled = got = receive(target)
        if self.encrypted:
            # TLS gives one small record a call. An error here will show again in the next.
            with suppress(OSError):
                while got and filled < len(target):
                    filled += (got := receive(target[filled:]))
        return filled

    async def message(self) -> Fields:
        header = await self.header()
        payload = await self.payload(header.length) if header.kind == frames.MESSAGE else b""
        return frames.parse_message(header, payload)

    async def send(self, data: Buffer) -> None:
        """If cancelled or timed out, the rest goes ahead of the next data."""
        self._unsent = memoryview(bytes(self._unsent) + data if self._unsent else data)
        self.sending = True
        try:
            while self._unsent:
                self._unsent = self._unsent[
                    await self._call(True, self.socket.send, self._unsent) :
                ]
            self._unsent = b""
        finally:
            self.sending = False

    @contextmanager
    def lent(self) -> Iterator[ThreadSender]:
        """For a thread to send on. Before and after, `send` nothing to get out what is left."""
        self._borrower, self.sending = (borrower := ThreadSender(self.socket)), True
        try:
            yield borrower
        finally:
            self._borrower, self.sending, self._unsent = None, False, borrower.unsent
        if borrower.lost is not None:
            raise peer_lost(borrower.lost)

    async def send_list(self, chunks: AsyncIterable[list[bytes]]) -> None:
        """Manifest lines, in DATA frames up to an `end`."""
        async for batch in chunks:
            content = b"".join(batch)
            for start in range(0, len(content), BLOCK_SIZE):
                await self.send(frames.data_frame(content[start : start + BLOCK_SIZE]))
        await self.send_message({"type": "end"})

    async def send_message(self, message: Fields) -> None:
        await self.send(frames.message_frame(message))

    def post(self, data: bytes) -> bool:
        """Send without waiting, or not at all. False if the peer is known to be gone."""
        if self.sending:
            return True
        with self._posting:
            self._unsent = self._unsent or data
            return self._push()

    def send_soon(self, data: bytes) -> None:
        """For a thread. What the socket has no room for goes ahead of the next data."""
        with self._posting:
            self._unsent = bytes(self._unsent) + data
            self._push()

    def _push(self) -> bool:
        try:
            with self._exclusive:
                self._unsent = self._unsent[self.socket.send(self._unsent) :]
        except WOULD_BLOCK:
            pass
        except OSError as error:
            # The kernel reports a reset once, so the reader would now see a plain end.
            if isinstance(error, ConnectionResetError):
                self._reset = error
            return False
        return True

    def undelivered(self) -> int:
        """The bytes given to `send` that the peer's host has not acknowledged."""
        queued = 0
        if self.socket.family != socket.AF_UNIX:
            with suppress(OSError):
                (queued,) = struct.unpack("i", fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)))
        return queued + len(self._unsent)

    async def say_last(self, data: bytes) -> None:
        """Closing over unread data would reset the connection, and could destroy these words."""
        with suppress(Ended, OSError), trio.move_on_after(_LINGER_SECONDS):
            await self.send(data)
            self.socket.shutdown(socket.SHUT_WR)
            while await self._call(False, self.socket.recv, _READ_AHEAD):
                pass

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self.socket)
            self.socket.close()


def peer_lost(error: OSError) -> Ended:
    return Ended("peer-closed" if isinstance(error, ssl.SSLEOFError) else "peer-reset", str(error))
