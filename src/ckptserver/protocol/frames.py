"""Frames and the messages in them. Every frame's header has the digest of its content."""

import struct
from typing import NamedTuple

from ..model.blocks import BLOCK_SIZE, Buffer, digest_of
from ..model.errors import CheckpointError, DiskFull, failure
from ..model.fields import Fields, dump, flag, load, required
from ..model.limits import MAX_MESSAGE_BYTES

MAGIC = b"CKPT\r\n\x1a\n"
VERSION = 1
FEATURES = ("zstd", "retain", "parts", "any-part", "any-block", "pins", "keep")
# Parts join through any servers of this store.
SPREAD_PARTS = "spread-parts"
PLATFORM_KEYS = ("host", "os", "kernel", "arch", "libc", "client")

# Sent while a request is being served. They end nothing, and a client may ignore them.
NOTICES = ("queued", "progress")

MESSAGE, DATA, ZEROS, HELD, ZSTD = range(1, 6)
KIND_NAMES = {MESSAGE: "MESSAGE", DATA: "DATA", ZEROS: "ZEROS", HELD: "HELD", ZSTD: "ZSTD"}

# A restore's blocks carry this, since the manifest has their digests.
NO_DIGEST = bytes(16)

_HEADER = struct.Struct(">B3xII16s")
HEADER_SIZE = _HEADER.size
pack_header = _HEADER.pack


class Header(NamedTuple):
    kind: int
    length: int
    """Of the payload that follows."""
    size: int
    """Of the content that the frame stands for."""
    digest: bytes


def data_frame(content: bytes, kind: int = DATA) -> bytes:
    return pack_header(kind, len(content), len(content), digest_of(content)) + content


def message_frame(fields: Fields) -> bytes:
    return data_frame(dump(fields), MESSAGE)


def check_digest(header: Header, content: Buffer) -> None:
    if digest_of(content) != header.digest:
        raise bad_digest()


def bad_digest() -> CheckpointError:
    return failure("bad-digest", "data does not match its digest; check the network and the sender")


def check_is_message(header: Header) -> None:
    if header.kind != MESSAGE:
        raise failure("protocol", f"expected a message, not a {KIND_NAMES[header.kind]} frame")


def parse_message(header: Header, payload: bytes) -> Fields:
    check_is_message(header)
    check_digest(header, payload)
    message = load(payload)
    required(message, "type", str)
    return message


def _check_header(header: Header, message_limit: int) -> None:
    kind, length, size, _ = header
    if kind not in KIND_NAMES:
        raise failure("protocol", f"frames of kind {kind} do not exist")
    limit = message_limit if kind == MESSAGE else BLOCK_SIZE
    if max(length, size) > limit:
        raise failure("limit", f"a frame has {max(length, size)} bytes, and the limit is {limit}")
    if kind == ZSTD:
        consistent = 0 < length <= size
    else:
        consistent = size > 0 and length == (size if kind in (MESSAGE, DATA) else 0)
    if not consistent:
        raise failure("protocol", f"a {KIND_NAMES[kind]} frame has length {length}, size {size}")


class Decoder:
    """Holds received bytes until they make a header or a payload.

    A large payload need not pass through it: `drain_into` hands over the part that has already
    arrived, and the caller receives the rest in place.
    """

    def __init__(self, message_limit: int = MAX_MESSAGE_BYTES) -> None:
        self.message_limit = message_limit
        self._buffer = bytearray()

    def __len__(self) -> int:
        return len(self._buffer)

    def feed(self, data: Buffer) -> None:
        self._buffer += data

    def take_magic(self) -> bool:
        if not MAGIC.startswith(self._buffer[: len(MAGIC)]):
            raise failure("protocol", "the peer does not speak the ckptserver protocol")
        return self.take(len(MAGIC)) is not None

    def peek_header(self) -> Header | None:
        if len(self._buffer) < HEADER_SIZE:
            return None
        header = Header._make(_HEADER.unpack_from(self._buffer))
        _check_header(header, self.message_limit)
        return header

    def peek_frame(self) -> tuple[Header, bytes] | None:
        """The next frame, if all of it has arrived."""
        header = self.peek_header()
        if header is None or len(self._buffer) < HEADER_SIZE + header.length:
            return None
        return header, bytes(self._buffer[HEADER_SIZE : HEADER_SIZE + header.length])

    def take_header(self) -> Header | None:
        header = self.peek_header()
        if header is not None:
            del self._buffer[:HEADER_SIZE]
        return header

    def take(self, length: int, skipping: int = 0) -> bytes | None:
        if len(self._buffer) < (end := skipping + length):
            return None
        taken = bytes(self._buffer[skipping:end])
        del self._buffer[:end]
        return taken

    def drain_into(self, target: memoryview) -> int:
        length = min(len(target), len(self._buffer))
        target[:length] = self._buffer[:length]
        del self._buffer[:length]
        return length


def error_message(error: CheckpointError) -> Fields:
    message = {"type": "error", "code": error.code, "message": str(error), "retry": error.retry}
    return message | {"own_disk": True} if isinstance(error, DiskFull) else message


def parse_error(message: Fields) -> CheckpointError:
    code, text = required(message, "code", str), required(message, "message", str)
    if code == DiskFull.code and flag(message, "own_disk"):
        return DiskFull(text)
    return failure(code, text, flag(message, "retry"))


def unexpected(message: Fields, wanted: str) -> CheckpointError:
    return failure("protocol", f"expected {wanted}, not the message {message['type'][:40]!r}")


def expect(message: Fields, kind: str) -> Fields:
    if message["type"] != kind:
        raise unexpected(message, repr(kind))
    return message
