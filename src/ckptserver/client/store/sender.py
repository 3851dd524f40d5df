"""The client's side of a `store` request, on one connection after another."""

from collections.abc import Callable, Sequence
from contextlib import closing

from ...model import paths
from ...model.blocks import BLOCK_SIZE, Buffer, ZeroCount, digest_at, zero_digest
from ...model.errors import Unavailable
from ...model.fields import Fields, count, flag
from ...model.manifest import read_digests
from ...model.tree import FILE, FOLDER, Entry
from ...protocol import compression, frames
from ...protocol.frames import expect
from ...protocol.requests import Store
from ..net.connection import Connection
from ..results import Stored, read_result
from .held import BlockIndex
from .sources import Sendable

OnSent = Callable[[Entry], object]
"""Is given each file with its digests, and again if a retry sends it again."""

_BLOCKS_PER_LOOK = 16
_SMALL_BYTES = 64 << 10
_SMALL_ENTRIES = 64
# To send so little costs less than to have the server open another file for it.
_WORTH_NO_SEARCH = 4 << 10


class Sender:
    """On each connection call `send`, or `begin` and then give it every entry and block anew."""

    _connection: Connection

    def __init__(self, request: Store, compress: bool) -> None:
        self._request = request
        self.size = 0
        self._run = request.run
        self._compress = compress
        self._transferred = 0
        self._files = 0
        self._blocks = 0
        self._held: list[dict[str, bytearray]] = []
        self._previous: dict[str, bytearray] = {}
        self._previous_index: BlockIndex | None = None
        self._file_held: list[bytearray] = []
        self._origin: bytes | bytearray = b""
        """The digests of the previous checkpoint's file that the server would copy from."""
        self._index = self._shift = 0
        self._attempts = 0
        self._ready = False
        self.answer: Fields | None = None

    @property
    def committed(self) -> bool:
        """Whether the server turned out to have committed an earlier attempt."""
        return self.answer is not None

    def send(
        self, sources: Sequence[Sendable], on_sent: OnSent | None, connection: Connection
    ) -> Stored:
        """One whole attempt, in one pass over each file."""
        total = self._request.size or 0
        buffer = memoryview(bytearray(min(total, BLOCK_SIZE)))
        small = total <= _SMALL_BYTES and len(sources) <= _SMALL_ENTRIES
        # `ckpt run` may withdraw a store from the queue, so its commit must not be on its way.
        self.begin(connection, small=small and on_sent is None)
        for source in () if self.committed else sources:
            self.entry(source.entry)
            if source.entry.kind == FILE:
                digests = self._send_file(source, buffer)
                if on_sent is not None:
                    on_sent(source.entry._replace(digests=digests))
        return self.commit()

    def _send_file(self, source: Sendable, buffer: memoryview) -> bytes:
        digests = bytearray()
        with closing(source.blocks(buffer)) as blocks:
            for block, size, digest in blocks:
                self.block(size, digest, block)
                digests += digest
        return bytes(digests)

    def begin(self, connection: Connection, small: bool = False) -> None:
        """A `small` store does not wait for `ready`: that would cost more than it could save."""
        # A retry must belong to the same run, or it could slip past a `start`.
        if self._attempts and self._run is None:
            self._run = self._connection.run
        self._connection, self._ready = connection, False
        self.size = self._files = 0
        self._zeros = ZeroCount()
        self._held, self._previous, self._previous_index = [], {}, None
        if self._request.part is not None:
            connection.check_feature("parts")
        if self._request.retain:
            connection.check_feature("retain")
        self._attempts += 1
        self._compress &= connection.offers("zstd")
        retry = self._attempts > 1
        message = self._request.to_message(
            run=self._run,
            delta=self._request.delta and not small,
            deadline=connection.policy.deadline,
            retry=retry or None,
        )
        connection.queue_message(message)
        if retry or not small:
            self._await_ready()

    def _await_ready(self) -> None:
        connection = self._connection
        message = connection.message()
        self._ready = True
        if message["type"] == "ok":
            self.answer = message
            return
        lists = range(count(expect(message, "ready"), "held"))
        self._held = [read_digests(connection.manifest_chunks()) for _ in lists]
        connection.policy.resumed(sum(len(each) for held in self._held for each in held.values()))
        if self._held and connection.offers("any-block") and flag(message, "previous"):
            self._previous = self._held.pop()

    def entry(self, entry: Entry) -> None:
        self._connection.queue(frames.data_frame(entry.to_json(), frames.MESSAGE))
        self._files += entry.kind != FOLDER
        self._announced = self._request.size is not None or not entry.open_ended
        path = paths.to_text(entry.path) if self._held or self._previous else ""
        self._file_held = [held[path] for held in self._held if path in held]
        self._origin = self._previous.get(path, b"")
        self._index = self._shift = 0

    def block(self, size: int, digest: bytes, content: Buffer | None) -> None:
        """With no `content`, the block must be zeros or one that the server holds."""
        connection, index = self._connection, self._index
        self._index += 1
        self.size += size
        self._zeros.add(size, digest, self._announced)
        if (content is None or content[0] == content[-1] == 0) and digest == zero_digest(size):
            connection.queue(frames.pack_header(frames.ZEROS, 0, size, digest))
        elif (self._held or self._previous) and (
            self._is_held(index, digest)
            or ((size > _WORTH_NO_SEARCH or content is None) and self._point_to(index, digest))
        ):
            connection.queue(frames.pack_header(frames.HELD, 0, size, digest))
        elif content is None:
            raise Unavailable(
                "the connection broke, and the server no longer has the start of the stream; "
                "store it again",
                retry=False,
            )
        else:
            packed = compression.compress(content) if self._compress else None
            kind, payload = (frames.DATA, content) if packed is None else (frames.ZSTD, packed)
            connection.queue(frames.pack_header(kind, len(payload), size, digest))
            connection.queue(payload)
            self._transferred += len(payload)
        self._blocks += 1
        if self._blocks % _BLOCKS_PER_LOOK == 0 and self._ready:
            # Frames without data would gather for long, and leave the server's disk idle.
            connection.flush()
            connection.take_notices()
        connection.policy.reached(self.size)

    def _is_held(self, index: int, digest: bytes) -> bool:
        """Whether the server has the block where it would look for it now."""
        return digest_at(self._origin, index + self._shift) == digest or any(
            digest_at(digests, index) == digest for digests in self._file_held
        )

    def _point_to(self, index: int, digest: bytes) -> bool:
        """Tell the server where else the previous checkpoint has the block, if it does."""
        if self._previous_index is None:
            self._previous_index = BlockIndex(self._previous)
        if (found := self._previous_index.find(digest)) is None:
            return False
        path, block = found
        self._connection.queue_message({"type": "origin", "path": path, "block": block})
        self._origin, self._shift = self._previous[path], block - index
        return True

    def commit(self) -> Stored:
        connection = self._connection
        if self.answer is None:
            connection.policy.check()
            connection.queue_message({"type": "commit", "files": self._files, "bytes": self.size})
            if not self._ready:
                self._await_ready()
            self.answer = expect(connection.message(), "ok")
        return read_result(Stored, self.answer, bytes_transferred=self._transferred)
