"""A TCP proxy that breaks, stalls or alters a connection at an exact byte."""

import ctypes
import fcntl
import json
import socket
import struct
import termios
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from ckptserver.protocol import frames

UP, DOWN = "to the server", "to the client"
_ESTABLISHED = b"\x01"
_libc = ctypes.CDLL(None)


@dataclass
class Fault:
    """Strikes one connection, after `after` bytes of file data or at the message `at`.

    The actions are "reset", "flip" (one bit), "stall" (until `release` is set), and "hold", which
    passes nothing more until the sender has gone, and then closes.
    """

    direction: str
    action: str = "reset"
    after: int | None = None
    at: str | None = None
    struck: threading.Event = field(default_factory=threading.Event)
    release: threading.Event = field(default_factory=threading.Event)


class Proxy:
    """Each connection takes the next of `faults`; later ones pass, unless `refuse_later`."""

    def __init__(self, server, *faults, refuse_later=False, record=False):
        self.recorded = {UP: bytearray(), DOWN: bytearray()} if record else None
        self.passed = {UP: 0, DOWN: 0}
        self._server = server
        self._all_faults = faults
        self._faults = list(faults)
        self._refuse_later = refuse_later
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for sock in (self._listener, *self._sockets):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()
        for fault in self._all_faults:
            fault.release.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._sockets.append(near := self._listener.accept()[0])
                self._sockets.append(far := socket.socket())
                # A small window, so that little is in flight when a fault strikes.
                far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
                refused = self._refuse_later and not self._faults
                if refused or far.connect_ex(("127.0.0.1", self._server.port)):
                    _reset(near, far)
                    continue
                fault = self._faults.pop(0) if self._faults else None
                for way in ((near, far, UP), (far, near, DOWN)):
                    way[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    own = fault if fault and fault.direction == way[2] else None
                    threading.Thread(target=self._pump, args=(*way, own), daemon=True).start()

    def _pump(self, source, sink, direction, fault):
        def send(data):
            if self.recorded is not None:
                self.recorded[direction] += data
            sink.sendall(data)
            self.passed[direction] += len(data)

        try:
            if fault is not None:
                rest = _pass_until(fault, source, send)
                fault.struck.set()
                if fault.action == "reset":
                    _wait_until_delivered(sink)
                    return _reset(source, sink)
                if fault.action == "hold":
                    _wait_until_gone(source)
                    return sink.shutdown(socket.SHUT_WR)
                if fault.action == "stall":
                    fault.release.wait()
                send(bytes([rest[0] ^ 1]) + rest[1:] if fault.action == "flip" else rest)
            while data := source.recv(1 << 20):
                send(data)
            sink.shutdown(socket.SHUT_WR)
        except (OSError, EOFError):
            _reset(source, sink)


def _exactly(sock, length):
    data = sock.recv(length, socket.MSG_WAITALL) if length else b""
    if len(data) < length:
        raise EOFError
    return data


def _pass_until(fault, source, send):
    """Returns the rest of the frame in which the fault strikes."""
    send(_exactly(source, len(frames.MAGIC)))
    data_bytes, in_manifest = 0, False
    while True:
        header = _exactly(source, frames.HEADER_SIZE)
        payload = _exactly(source, struct.unpack_from(">I", header, 4)[0])
        if header[0] == frames.MESSAGE:
            kind = json.loads(payload)["type"]
            if kind == fault.at:
                return header + payload
            in_manifest = kind == "opened" or (in_manifest and kind != "end")
        elif fault.after is not None and not in_manifest:
            if data_bytes + len(payload) > fault.after:
                send(header + payload[: fault.after - data_bytes])
                return payload[fault.after - data_bytes :]
            data_bytes += len(payload)
        send(header + payload)


def _wait_until_delivered(sock):
    """A reset discards what is still queued, and the count of bytes would then be a guess."""
    while struct.unpack("i", fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))[0]:
        if sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) != _ESTABLISHED:
            return
        time.sleep(0.005)


def _wait_until_gone(sock):
    with suppress(OSError):
        while sock.recv(1 << 20):
            pass


def _reset(*sockets):
    """Connecting to AF_UNSPEC resets at once, even while another thread is reading."""
    for sock in sockets:
        _libc.connect(sock.fileno(), bytes(16), 16)
