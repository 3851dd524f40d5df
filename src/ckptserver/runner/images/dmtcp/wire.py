"""The messages between a process under DMTCP 4.2 and its coordinator, and who sends them."""

import enum
import socket
import struct
from typing import NamedTuple

LOOPBACK = "127.0.0.1"
_MAGIC = b"DMTCP_CKPT_V0\n"
_HEAD = struct.Struct("=16s64sI4xIII4x24s20sIiiIII12xQ4x4s8x")


class Kind(enum.IntEnum):
    NEW = 1
    RESTARTED = 3
    ACCEPT = 4
    FORKED = 8
    EXECUTED = 9
    COMMAND = 15
    RESULT = 16
    CHECKPOINT = 17
    BARRIER = 18
    RELEASE = 19
    RESUMED = 20
    LOOKUP = 22
    ANSWER = 23


class Message(NamedTuple):
    kind: int
    name: bytes = b""
    """Of a barrier, or of a table to look in."""
    code: int = 0
    sender: bytes = b""
    group: bytes = b""
    generation: int = 0
    virtual_pid: int = -1
    pid: int = -1
    key_size: int = 0
    peers: int = 0
    stamp: int = 0
    body: bytes = b""

    @property
    def sender_pid(self) -> int:
        """The virtual one."""
        return int(struct.unpack_from("=i", self.sender, 16)[0])

    def encode(self) -> bytes:
        size = len(self.body)
        framing = _MAGIC, self.name, self.code, _HEAD.size, size, self.kind
        ids = self.sender, self.group, self.generation, self.virtual_pid, self.pid
        rest = self.key_size, size, self.peers, self.stamp, socket.inet_aton(LOOPBACK)
        return _HEAD.pack(*framing, *ids, *rest) + self.body


def take_message(received: bytearray) -> Message | None:
    """Removes the first message, if it is whole. Raises ValueError for anything else's bytes."""
    if len(received) < _HEAD.size:
        return None
    magic, name, code, head_size, size, kind, *ids, _, peers, stamp, _ = _HEAD.unpack_from(received)
    if not magic.startswith(_MAGIC) or head_size != _HEAD.size:
        raise ValueError("not a message of DMTCP 4.2")
    if len(received) < head_size + size:
        return None
    body = bytes(received[head_size : head_size + size])
    del received[: head_size + size]
    return Message._make((kind, name.partition(b"\0")[0], code, *ids, peers, stamp, body))


class FarEnd(NamedTuple):
    uid: int
    unread: int
    """How many bytes have reached it and have not been read."""


_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST, _ESTABLISHED = 4, 20, 1, 1
_ALL = 0xFFFFFFFF


def far_end(connection: socket.socket) -> FarEnd | None:
    """What the kernel knows of the other socket of a loopback connection, while that is open."""
    (host, port), (own_host, own_port) = connection.getpeername(), connection.getsockname()
    which = struct.pack(
        "!HH16s16sIII", port, own_port, *map(socket.inet_aton, (host, own_host)), 0, _ALL, _ALL
    )
    request = struct.pack("=BBxxI", socket.AF_INET, socket.IPPROTO_TCP, _ALL) + which
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(struct.pack("=IHH8x", 16 + len(request), _BY_FAMILY, _REQUEST) + request)
        answer = kernel.recv(4096)
    if struct.unpack_from("=4xH11xB", answer) != (_BY_FAMILY, _ESTABLISHED):
        return None
    unread, uid = struct.unpack_from("=I4xI", answer, 72)
    return FarEnd(uid, unread)
