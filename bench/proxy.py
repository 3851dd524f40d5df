"""A TCP proxy that counts bytes, and can break a connection once or slow all of them."""

import socket
import struct
import threading
import time
from contextlib import suppress

from .contenders.base import LOOPBACK
from .sizes import KIB


class Proxy:
    """`carried` is all that it took from either side, whether or not that arrived."""

    def __init__(
        self, host: str, port: int, cut_after: int | None = None, rate: int | None = None
    ) -> None:
        self.carried = 0
        self.has_cut = False
        self._server, self._cut_after, self._rate = (host, port), cut_after, rate
        self._lock = threading.Lock()
        self._listener = socket.create_server((LOOPBACK, 0))
        self.address = f"{LOOPBACK}:{self._listener.getsockname()[1]}"
        self._sockets = [self._listener]

    def __enter__(self) -> "Proxy":
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        _reset(*self._sockets)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                self._sockets.append(near := self._listener.accept()[0])
                self._sockets.append(far := socket.create_connection(self._server))
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=(source, sink), daemon=True).start()

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(self._rate // 10 if self._rate else 256 * KIB):
                if self._count(len(data)):
                    return _reset(source, sink)
                sink.sendall(data)
                if self._rate:
                    time.sleep(len(data) / self._rate)
            sink.shutdown(socket.SHUT_WR)
        return None

    def _count(self, size: int) -> bool:
        """Whether this is the moment to cut."""
        with self._lock:
            self.carried += size
            if self.has_cut or self._cut_after is None or self.carried < self._cut_after:
                return False
            self.has_cut = True
            return True


def _reset(*sockets: socket.socket) -> None:
    for sock in sockets:
        with suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sock.shutdown(socket.SHUT_RDWR)
        sock.close()
