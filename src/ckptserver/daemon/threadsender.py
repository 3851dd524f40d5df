"""Sending on a non-blocking socket from a thread, which a stalled peer must never hold."""

import os
import select
import socket
import ssl

from ..model.blocks import Buffer

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_PATIENCE_MS = 20


class ThreadSender:
    """Once the peer has stalled or gone, whatever is sent gathers in `unsent`."""

    def __init__(self, sock: socket.socket) -> None:
        self.unsent = b""
        self.blocked = False
        self.lost: OSError | None = None
        self._socket = sock
        self._writable = select.poll()
        self._writable.register(sock, select.POLLOUT)

    def send(self, data: Buffer, flags: int = 0) -> None:
        rest = memoryview(data)
        try:
            while rest and not self.unsent:
                try:
                    rest = rest[self._socket.send(rest, flags) :]
                except WOULD_BLOCK:
                    if not self._await_room():
                        break
        except OSError as error:
            self.lost = self.lost or error
        self.unsent += rest

    def sendfile(self, fd: int, offset: int, length: int) -> int:
        """0 if the peer has stalled, or the file is short or faulty."""
        while not self.unsent:
            try:
                return os.sendfile(self._socket.fileno(), fd, offset, length)
            except BlockingIOError:
                if not self._await_room():
                    break
            except OSError as error:
                self.lost = error if isinstance(error, ConnectionError) else None
                break
        return 0

    def _await_room(self) -> bool:
        self.blocked = True
        try:
            return bool(self._writable.poll(_PATIENCE_MS))
        finally:
            self.blocked = False
