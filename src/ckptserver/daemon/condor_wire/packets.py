"""The legacy protocol's fixed-size packets.

They are C structs, so 32-bit and 64-bit clients differ.
A word is a big-endian u32, which a 64-bit client follows with four zero bytes.
"""

import struct
from enum import IntEnum
from ipaddress import IPv4Address
from typing import NamedTuple

from ...model.errors import CheckpointError

WORD_SIZES = (32, 64)
MAX_OWNER_BYTES = 49
MAX_NAME_BYTES = 255
# One more means "unknown" in a request, and "failed" in an acknowledgement.
MAX_SIZE = 0xFFFF_FFFE
FAILED = b"\xff" * 4

_TICKET = (1637102411).to_bytes(4)
_SERVICE_CODES = range(190, 196)
_PRINTABLE = range(0x20, 0x7F)


class Port(IntEnum):
    STORE = 5651
    RESTORE = 5652
    SERVICE = 5653


class Status(IntEnum):
    OK = 0
    BAD_REQUEST = 18
    NO_DATA_PORT = 29
    CANNOT_DELETE = 44
    BUSY = 72
    NOTHING_TO_RESTORE = 73
    TARGET_IS_NEWER = 82
    NO_SUCH_FILE = 91
    CANNOT_SERVE = 212


class Refusal(CheckpointError):
    """A request that has a status of its own for an answer."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


SERVICES = {190: "status", 191: "rename", 192: "delete", 193: "exists"}
UNKNOWN = "unknown"
KINDS = ("store", "restore", *SERVICES.values(), UNKNOWN)


class RequestPacket(NamedTuple):
    """A text that fills its field has lost its end. It is given as empty, which is no name."""

    port: Port
    bits: int
    kind: str
    owner: bytes
    name: bytes
    new_name: bytes = b""
    size: int | None = None


class Reply(NamedTuple):
    status: Status = Status.OK
    address: str = "0.0.0.0"
    port: int = 0
    size: int = 0
    files: int | None = None
    """Only in the answer to STATUS."""


_REQUESTS = {
    # size, ticket, name, owner
    (Port.STORE, 32): struct.Struct(">4s 4s 12x 256s 50s 2x"),
    (Port.STORE, 64): struct.Struct(">8s 8s 24x 256s 50s 6x"),
    # ticket, priority, name, owner
    (Port.RESTORE, 32): struct.Struct(">4s 4s 4x 256s 50s 2x"),
    (Port.RESTORE, 64): struct.Struct(">8s 8s 8x 256s 50s 6x"),
    # ticket, service, owner, name, new name
    (Port.SERVICE, 32): struct.Struct(">4s H 6x 50s 256s 252s 6x"),
    (Port.SERVICE, 64): struct.Struct(">8s H 14x 50s 256s 252s 10x"),
}
_STORE_REPLY = struct.Struct(">4s H H")
_RESTORE_REPLIES = {32: struct.Struct(">4s H 2x I H 2x"), 64: struct.Struct(">4s H 2x I 4x H 6x")}
_SERVICE_REPLIES = {32: struct.Struct(">H 10x I 16s"), 64: struct.Struct(">H 14x I 4x 16s")}


def request_length(port: Port, bits: int) -> int:
    return _REQUESTS[port, bits].size


def parse_request(port: Port, bits: int, packet: bytes) -> RequestPacket | None:
    """None unless it is a request of this word size. Try 32 bits first: nothing else tells."""
    fields = _REQUESTS[port, bits].unpack(packet)
    right_ticket = _TICKET.ljust(bits // 8, b"\0")
    if port is Port.STORE:
        size, ticket, name, owner = fields
        request = RequestPacket(port, bits, "store", _text(owner), _text(name), size=_size(size))
        plausible = True
    elif port is Port.RESTORE:
        ticket, priority, name, owner = fields
        request = RequestPacket(port, bits, "restore", _text(owner), _text(name))
        plausible = not any(priority) and name[0] in _PRINTABLE and owner[0] in _PRINTABLE
    else:
        ticket, code, *texts = fields
        owner, name, new_name = map(_text, texts)
        request = RequestPacket(port, bits, SERVICES.get(code, UNKNOWN), owner, name, new_name)
        plausible = code in _SERVICE_CODES
    return request if plausible and ticket == right_ticket else None


def _text(field: bytes) -> bytes:
    text, terminator, _ = field.partition(b"\0")
    return text if terminator else b""


def _size(word: bytes) -> int | None:
    if word in (FAILED, FAILED + bytes(4), FAILED * 2):
        return None
    # Only the lower half of a 64-bit word is swapped into network order.
    return int.from_bytes(word[:4]) + (int.from_bytes(word[4:], "little") << 32)


def pack_reply(request: RequestPacket, reply: Reply) -> bytes:
    address = IPv4Address(reply.address).packed
    if request.port is Port.STORE:
        return _STORE_REPLY.pack(address, reply.port, reply.status)
    if request.port is Port.RESTORE:
        return _RESTORE_REPLIES[request.bits].pack(address, reply.port, reply.size, reply.status)
    free_space = b"" if reply.files is None else b"0"  # a constant in the original too
    return _SERVICE_REPLIES[request.bits].pack(reply.status, reply.files or 0, free_space)


def acknowledgement(size: int) -> bytes:
    return size.to_bytes(4)
