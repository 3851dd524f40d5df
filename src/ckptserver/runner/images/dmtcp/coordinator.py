"""The coordinator that the processes under DMTCP report to.

DMTCP's own listens on all addresses, obeys anyone, and cannot keep the program still once its
images are written. This one listens on loopback, serves one user, and takes no commands.
"""

import itertools
import os
import selectors
import socket
import time
from contextlib import suppress

import attrs

from .wire import LOOPBACK, Kind, Message, far_end, take_message

_SUSPEND, _WRITTEN = b"DMT:SUSPEND", b"DMT:WriteCkpt"
# The last thing that a restarted process does before it runs is to file its memory map.
_RESTORED = b"ProcSelfMaps_Rst\0"
# The thousand numbers after a virtual pid are those of its threads.
FIRST_PID = 40_000
_PIDS = range(FIRST_PID, 1_000_001, 1000)
_GET, _SET = 0, 1
_FOUND, _INVALID, _MISSING = 0, 1, 3
_DONE = Message(Kind.ANSWER, code=_FOUND, body=b"0\0")


@attrs.define(eq=False)
class _Peer:
    connection: socket.socket
    received: bytearray = attrs.Factory(bytearray)
    pid: int = 0
    virtual_pid: int = 0
    barrier: bytes | None = None
    running: bool = True
    owed_request: bool = False

    def send(self, message: Message) -> None:
        with suppress(OSError):  # reading will show that it has gone
            self.connection.sendall(message.encode())


class Coordinator:
    """A checkpoint is a series of barriers, each released once all processes have reached it."""

    def __init__(self, restarting: int = 0) -> None:
        """That many processes will be restarted, and are held until `release`."""
        self._listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self.port: int = self._listener.getsockname()[1]
        self._selector = selectors.EpollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._peers: list[_Peer] = []
        self._pids = itertools.cycle(_PIDS)
        self._tables: dict[tuple[bytes, bytes], bytes] = {}
        self._group, self._generation, self._stamp = b"", 0, time.monotonic_ns()
        self._awaited = restarting
        self.is_suspending = False
        self._hold_at = _RESTORED if restarting else None
        self.has_started = False
        """Whether DMTCP has been loaded into a new program."""
        self.has_lost_one = False

    def fileno(self) -> int:
        """When it is readable, call `serve`."""
        return self._selector.fileno()

    def serve(self) -> None:
        for key, _ in self._selector.select(0):
            if key.data:
                self._read(key.data)
            else:
                self._accept()
        self._advance()

    @property
    def pids(self) -> dict[int, int]:
        """Each process's real one, by its virtual one."""
        return {each.virtual_pid: each.pid for each in self._peers}

    def is_running(self) -> bool:
        return bool(self._peers) and all(each.running for each in self._peers)

    def request(self) -> None:
        """Begin a checkpoint. Once all its images are written, it is held until `release`."""
        self._generation += 1
        self.is_suspending, self._hold_at = True, _WRITTEN
        for each in self._peers:
            each.running = False
            each.send(self._message(Kind.CHECKPOINT))

    def forget(self, pid: int) -> None:
        """It has turned into a program without DMTCP, and will never answer."""
        self._peers = [each for each in self._peers if each.pid != pid]
        self._advance()

    def is_held(self) -> bool:
        return self._hold_at is not None and self._common_barrier() == self._hold_at

    def release(self) -> None:
        self._hold_at = None
        self._advance()

    def _accept(self) -> None:
        with suppress(OSError):
            connection, _ = self._listener.accept()
            with connection:
                if (end := far_end(connection)) and end.uid == os.geteuid():
                    peer = _Peer(connection.dup())
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._selector.register(peer.connection, selectors.EVENT_READ, peer)

    def _read(self, peer: _Peer) -> None:
        with suppress(OSError, ValueError):
            if data := peer.connection.recv(1 << 16):
                # DMTCP writes a message in pieces, and each waits for the last to be acknowledged.
                peer.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                peer.received += data
                while message := take_message(peer.received):
                    self._handle(peer, message)
                return
        self._selector.unregister(peer.connection)
        peer.connection.close()
        if peer in self._peers:
            self._peers.remove(peer)
            self.has_lost_one = True

    def _handle(self, peer: _Peer, message: Message) -> None:
        match message.kind:
            case Kind.NEW | Kind.RESTARTED:
                self._admit(peer, message)
            case Kind.FORKED:
                peer.pid = message.pid
            case Kind.EXECUTED:
                self.has_started = True
                if peer not in self._peers:  # it was forgotten, and has DMTCP again
                    self._peers.append(peer)
                    peer.running = not self.is_suspending
                peer.owed_request = self.is_suspending
            case Kind.BARRIER:
                peer.barrier, peer.owed_request = message.name, False
            case Kind.RESUMED:
                peer.running = True
            case Kind.LOOKUP if message.body.startswith(_RESTORED):
                peer.barrier = _RESTORED
            case Kind.LOOKUP:
                peer.send(self._look_up(message))
            case Kind.COMMAND:  # a process that gets USR2 asks for a checkpoint, and waits
                peer.send(Message(Kind.RESULT))

    def _admit(self, peer: _Peer, message: Message) -> None:
        peer.pid = message.pid
        if message.kind == Kind.RESTARTED:
            self._group, self._generation = message.group, message.generation
            self._awaited -= 1
            peer.virtual_pid, peer.running = message.sender_pid, False
        else:
            taken = {each.virtual_pid for each in self._peers}
            free = (pid for pid in itertools.islice(self._pids, len(_PIDS)) if pid not in taken)
            if not (pid := next(free, None)):
                raise ValueError("too many processes")
            self._group = self._group or message.sender[:20]
            peer.virtual_pid, peer.running = pid, not self.is_suspending
        self._peers.append(peer)
        peer.send(self._message(Kind.ACCEPT)._replace(virtual_pid=peer.virtual_pid))
        if self.is_suspending:
            peer.send(self._message(Kind.CHECKPOINT))

    def _look_up(self, request: Message) -> Message:
        """The two ends of a socket find each other through these tables."""
        key = request.name, request.body[: request.key_size]
        if request.code == _SET:
            if not request.name.startswith(b"/worker/"):  # memory maps, which nothing reads
                self._tables[key] = request.body[request.key_size :]
            return _DONE
        if request.code == _GET and key in self._tables:
            return Message(Kind.ANSWER, code=_FOUND, body=self._tables[key])
        return Message(Kind.ANSWER, code=_MISSING if request.code == _GET else _INVALID)

    def _advance(self) -> None:
        for each in self._peers:
            if each.owed_request:
                self._ask_again(each)
        if (barrier := self._common_barrier()) is None or barrier == self._hold_at:
            return
        if barrier == _SUSPEND:
            self.is_suspending = False
            self._tables.clear()
        release = self._message(Kind.RELEASE)._replace(body=barrier + b"\0")
        for each in self._peers:
            each.barrier = None
            each.send(_DONE if barrier == _RESTORED else release)

    def _common_barrier(self) -> bytes | None:
        barriers = {each.barrier for each in self._peers}
        return barriers.pop() if len(barriers) == 1 and not self._awaited else None

    def _ask_again(self, peer: _Peer) -> None:
        """An exec forgets a request that had been read. One spare is ignored, but two are fatal."""
        peer.owed_request = False
        with suppress(OSError):
            if (end := far_end(peer.connection)) and not end.unread:
                peer.send(self._message(Kind.CHECKPOINT))

    def _message(self, kind: Kind) -> Message:
        return Message(
            kind,
            group=self._group,
            generation=self._generation,
            peers=len(self._peers),
            stamp=self._stamp,
        )
