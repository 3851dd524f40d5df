"""The client's side of a `restore` request, on one connection after another."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple, NoReturn, Self

from ...model import paths
from ...model.blocks import BLOCK_SIZE, digest_of
from ...model.errors import CheckpointError, Damaged, NotFound, Unavailable, failure
from ...model.fields import flag, optional, required
from ...model.manifest import checked_chunks, read_entries
from ...model.tree import Entry
from ...protocol import compression, frames
from ...protocol.requests import Restore
from ...system.disk.buffers import BufferPool
from ..net.call import RetryingCall
from ..net.connection import Connection
from ..net.retry import RetryPolicy
from ..net.servers import Servers
from ..results import CheckpointInfo, read_result

_RANGES_PER_READ = 256
_PATH_BYTES_PER_READ = 16 << 10
# What has been asked for must be received, even after a bad block; so reads are short.
_BLOCKS_PER_READ = 32
_READS_AHEAD = 3

Deliver = Callable[[Entry, int, memoryview], None]


class BlockRun(NamedTuple):
    """A run of blocks of one file."""

    entry: Entry
    first: int
    end: int

    @property
    def size(self) -> int:
        return min(self.end * BLOCK_SIZE, self.entry.size) - self.first * BLOCK_SIZE

    def as_range(self) -> tuple[str, int, int]:
        return paths.to_text(self.entry.path), self.first * BLOCK_SIZE, self.size


def add_block(wanted: deque[BlockRun], entry: Entry, index: int) -> None:
    if wanted and wanted[-1].entry is entry and wanted[-1].end == index:
        wanted[-1] = BlockRun(entry, wanted[-1].first, index + 1)
    else:
        wanted.append(BlockRun(entry, index, index + 1))


class Gone(CheckpointError):
    """The checkpoint that was being read turned out damaged, or was pruned while we were away."""

    def __init__(self, cause: CheckpointError) -> None:
        super().__init__(str(cause))
        self.cause = cause


class Receiver:
    """One checkpoint, held open. Its `call` must be ended."""

    info: CheckpointInfo
    entries: list[Entry]
    finished: bool
    warnings: list[str]

    def __init__(self, servers: Servers, request: Restore, policy: RetryPolicy, pack: bool) -> None:
        self.call = RetryingCall(servers, policy, request, self._open)
        self.transferred = 0
        self.part = request.part
        self._request = request
        self._compress = pack
        self._retry: bool | None = None
        self._upload: str | None = None

    def open(self, select: Callable[[Self], list[Entry]]) -> Self:
        """`select` returns the entries that are wanted, or raises to refuse the checkpoint."""
        try:
            self.call.keep_alive()
            self.entries = select(self)
        except BaseException as error:
            self.call.end(error)
            raise
        return self

    def _open(self, connection: Connection) -> None:
        number = self._request.number if self._upload is None else self.info.number
        deadline = connection.policy.deadline
        request = self._request.to_message(number=number, deadline=deadline, retry=self._retry)
        self._retry = True
        if self.part is not None:
            connection.check_feature("parts")
        opened = connection.call(request, "opened")
        chunks = checked_chunks(
            connection.manifest_chunks(), required(opened, "entries_digest", str)
        )
        if self._upload is None:
            self.entries = list(read_entries(chunks))
            self.info = read_result(CheckpointInfo, required(opened, "checkpoint", dict))
            self.finished = flag(opened, "finished")
            self.warnings = [str(text) for text in optional(opened, "warnings", list) or []]
            self._upload = required(opened, "upload", str)
        elif self._upload == opened.get("upload"):
            deque(chunks, maxlen=0)
        else:
            raise NotFound(f"{self.info.job} no longer has checkpoint {self.info.number}")

    def fetch(self, wanted: deque[BlockRun], pool: BufferPool, deliver: Deliver) -> None:
        """Hand over each block, checked and in order. A whole block is a buffer of `pool`.

        `wanted` shrinks as they arrive, so a new connection asks only for the rest.
        """
        try:
            if wanted:
                self.call.run(lambda connection: self._fetch(connection, wanted, pool, deliver))
        except Damaged as error:
            raise Gone(error) from None
        except NotFound as error:
            # Not NotFound, since the job may well have a newer checkpoint.
            raise Gone(Unavailable(f"the connection broke, and {error}", retry=False)) from None

    def _fetch(
        self, connection: Connection, wanted: deque[BlockRun], pool: BufferPool, deliver: Deliver
    ) -> None:
        pack = self._compress and connection.offers("zstd")
        reads = _reads(list(wanted))
        ahead: deque[list[BlockRun]] = deque()
        while wanted:
            for read in islice(reads, _READS_AHEAD - len(ahead)):
                ranges = [blocks.as_range() for blocks in read]
                connection.queue_message({"type": "read", "ranges": ranges, "compress": pack})
                ahead.append(read)
            for entry, first, end in ahead.popleft():
                for index in range(first, end):
                    block = self._receive(connection, entry, index, pool)
                    if index + 1 < (run_end := wanted.popleft().end):
                        wanted.appendleft(BlockRun(entry, index + 1, run_end))
                    deliver(entry, index, block)

    def _receive(
        self, connection: Connection, entry: Entry, index: int, pool: BufferPool
    ) -> memoryview:
        size, digest = entry.block(index)
        header, _ = connection.frame()
        if header.kind not in (frames.DATA, frames.ZSTD) or header.size != size:
            raise failure(
                "protocol", f"the server sent a wrong frame for {paths.shown(entry.path)}"
            )
        block = pool.take_block(size)
        try:
            if header.kind == frames.ZSTD:
                compression.decompress_into(connection.payload(header.length), block)
            else:
                connection.payload_into(block)
            self.transferred += header.length
            if digest_of(block) != digest:
                self._report(connection, entry, index)
        except BaseException:
            pool.give(block)
            raise
        return block

    def _report(self, connection: Connection, entry: Entry, index: int) -> NoReturn:
        """Only the server can tell damage from a fault on the way. Its answer is an error."""
        place = {"path": paths.to_text(entry.path), "offset": index * BLOCK_SIZE}
        connection.queue_message({"type": "suspect", **place})
        while True:  # what we had asked for comes first
            header, payload = connection.frame()
            if not payload:
                connection.payload(header.length)

    def confirm(self) -> None:
        """The data is good whether or not this arrives; without it the server logs a failure."""
        self.call.once(lambda connection: connection.call({"type": "confirm"}))


def _reads(wanted: list[BlockRun]) -> Iterator[list[BlockRun]]:
    read: list[BlockRun] = []
    path_bytes = size = 0
    for entry, first, end in wanted:
        for start in range(first, end, _BLOCKS_PER_READ):
            read.append(blocks := BlockRun(entry, start, min(start + _BLOCKS_PER_READ, end)))
            path_bytes += len(entry.path)
            size += blocks.size
            if (
                len(read) == _RANGES_PER_READ
                or path_bytes >= _PATH_BYTES_PER_READ
                or size >= _BLOCKS_PER_READ * BLOCK_SIZE
            ):
                yield read
                read, path_bytes, size = [], 0, 0
    if read:
        yield read
