"""A Condor shadow and its job, on the old wire. It shares no code with the server's packets."""

import os
import socket
from itertools import count
from typing import NamedTuple

STORE, RESTORE, SERVICE = 5651, 5652, 5653
STATUS, RENAME, DELETE, EXISTS = 190, 191, 192, 193
TICKET = 1637102411
UNKNOWN_SIZE = 0xFFFFFFFF
FAILED = b"\xff\xff\xff\xff"

SUBMIT, EXECUTE = "127.0.1.2", "127.0.2.3"
OWNER = "alice@schedd.example"
NAME = "cluster7.proc3.subproc0"
TMP = NAME + ".tmp"
JOB = f"@condor/{SUBMIT}/{OWNER}/{NAME}"

_hosts = count()


def own_host():
    """The ports are fixed, so each process has loopback addresses of its own."""
    number = (1 << 23) + (os.getpid() << 1) + next(_hosts) % 2
    return socket.inet_ntoa(b"\x7f" + number.to_bytes(3))


def connect(address, source):
    return socket.create_connection(address, timeout=60, source_address=(source, 0))


def read_all(sock):
    with sock, sock.makefile("rb") as stream:
        return stream.read()


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1, 0, 0, 0, 0, 0, 0, 0]))
    sock.close()


def _number(reply, offset, length=2):
    return int.from_bytes(reply[offset : offset + length]) if reply else None


class Grant(NamedTuple):
    status: int
    address: tuple[str, int]
    size: int | None = None

    def connect(self, source=EXECUTE):
        assert self.status == 0
        return connect(self.address, source)

    def send(self, content):
        """Gives the acknowledgement."""
        sock = self.connect()
        sock.sendall(content)
        return read_all(sock)


class Shadow:
    def __init__(self, host, bits=64, owner=OWNER, source=SUBMIT):
        self.host, self.bits, self.owner, self.source = host, bits, owner, source

    def word(self, value):
        return value.to_bytes(4).ljust(self.bits // 8, b"\0")

    def _struct(self, *fields):
        packet = b"".join(fields)
        return packet + bytes(-len(packet) % (self.bits // 8))

    @staticmethod
    def _text(text, length):
        return os.fsencode(text).ljust(length, b"\0")

    def store_packet(self, name, size, ticket=TICKET):
        words = map(self.word, (size, ticket, 0, 0, 4321))
        return self._struct(*words, self._text(name, 256), self._text(self.owner, 50))

    def restore_packet(self, name, ticket=TICKET, priority=0):
        words = map(self.word, (ticket, priority, 4321))
        return self._struct(*words, self._text(name, 256), self._text(self.owner, 50))

    def service_packet(self, code, name, new_name="", ticket=TICKET):
        head = self._struct(self.word(ticket), code.to_bytes(2)) + self.word(4321)
        texts = self._text(self.owner, 50), self._text(name, 256), self._text(new_name, 252)
        return self._struct(head, *texts, bytes(6))

    def send(self, port, packet):
        sock = connect((self.host, port), self.source)
        sock.sendall(packet)
        return sock

    def ask(self, port, packet):
        return read_all(self.send(port, packet))

    def ask_store(self, name, size):
        reply = self.ask(STORE, self.store_packet(name, size))
        return Grant(_number(reply, 6), (socket.inet_ntoa(reply[:4]), _number(reply, 4)))

    def ask_restore(self, name):
        reply = self.ask(RESTORE, self.restore_packet(name))
        address = socket.inet_ntoa(reply[:4]), _number(reply, 4)
        return Grant(_number(reply, 8 + self.bits // 8), address, _number(reply, 8, 4))

    def service(self, code, name, new_name=""):
        """The status, or None without a reply."""
        return _number(self.ask(SERVICE, self.service_packet(code, name, new_name)), 0)

    def exists(self, name=NAME):
        return self.service(EXISTS, name)

    def delete(self, name=NAME):
        return self.service(DELETE, name)

    def rename(self, name=TMP, new_name=NAME):
        return self.service(RENAME, name, new_name)

    def begin_rename(self):
        return self.send(SERVICE, self.service_packet(RENAME, TMP, NAME))

    def store(self, name, content):
        assert self.ask_store(name, len(content)).send(content) == len(content).to_bytes(4)

    def store_compressed(self, name, content):
        with self.ask_store(name, UNKNOWN_SIZE).connect() as sock:
            sock.sendall(content)

    def checkpoint(self, content):
        self.store(TMP, content)
        assert self.rename() == 0

    def restore(self, name=NAME):
        grant = self.ask_restore(name)
        content = read_all(grant.connect())
        assert len(content) == grant.size
        return content
