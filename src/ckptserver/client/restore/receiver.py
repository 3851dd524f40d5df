"""The client's side of a `restore` request, on one connection after another."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, islice
from typing import NamedTuple, NoReturn, Self

from ...model import paths
from ...model.blocks import BLOCK_SIZE, digest_of
from ...model.errors import CheckpointError, Damaged, Invalid, NotFound, Unavailable, failure
from ...model.fields import flag, optional, required
from ...model.manifest import checked_chunks, read_entries
from ...model.names import plural
from ...model.tree import FOLDER, Entry
from ...protocol import compression, frames
from ...protocol.requests import Restore
from ...system.disk.buffers import BufferPool
from ..net.call import RetryingCall
from ..net.connection import Connection
from ..net.retry import RetryPolicy
from ..net.servers import Servers
from ..results import CheckpointInfo, read_result
from .merge import ALL_PARTS, merge
from .selection import Selection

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


class _Read(NamedTuple):
    runs: list[BlockRun]
    ranges: list[tuple[str, int, int]]
    """The same, as the server is asked for them."""


class _Opened(NamedTuple):
    """One part, or all of a checkpoint that has none."""

    info: CheckpointInfo
    upload: str
    entries: list[Entry]


class Receiver:
    """One checkpoint, held open. Its `call` must be ended.

    Its `info` and `entries` are those of the request's part, or with `merged` of all parts. With a
    `selection`, they are only of that.
    """

    info: CheckpointInfo
    entries: list[Entry]
    finished: bool
    warnings: list[str]

    def __init__(
        self,
        servers: Servers,
        request: Restore,
        policy: RetryPolicy,
        pack: bool,
        merged: bool,
        selection: Selection | None = None,
    ) -> None:
        self.call = RetryingCall(servers, policy, request, self._open)
        self.transferred = 0
        self.selection = selection
        self.part = ALL_PARTS if merged else request.part
        self._request = request.replace(part=0) if merged else request
        self._compress = pack
        self._retry: bool | None = None
        self._opened: dict[int | None, _Opened] = {}
        self._current: int | None = None
        """The part that the connection's reads are about."""
        self._homes: dict[bytes, int] = {}

    def open(
        self, select: Callable[[Self], list[Entry]], check_part: Callable[[CheckpointInfo], object]
    ) -> Self:
        """`select` returns the entries that are wanted. Either may raise, to refuse."""
        self._check_part = check_part
        try:
            self._connect()
            if self.part == ALL_PARTS or self.selection is not None:
                self._narrow()
            self.entries = select(self)
        except BaseException as error:
            self.call.end(error)
            if isinstance(error, Gone):
                raise error.cause from None
            raise
        return self

    def _connect(self) -> None:
        try:
            self.call.keep_alive()
        except Invalid:
            if self.part != ALL_PARTS:
                raise
            # It was not stored in parts, so it is one tree already.
            self.part, self._retry, self._request = None, None, self._request.replace(part=None)
            self.call.keep_alive()

    def each_part(self) -> list[tuple[int | None, list[Entry]]]:
        """The parts that were asked for, each with all its entries."""
        if self.part == ALL_PARTS:
            return [(part, self.entries_of(part)) for part in range(self.info.parts or 0)]
        return [(self._request.part, self._opened[self._request.part].entries)]

    def _narrow(self) -> None:
        """To one tree of what is selected, so parts may differ at other paths."""
        parts = [entries for _, entries in self.each_part()]
        if self.selection is not None:
            try:
                self.selection.check_found(chain(*parts), self.name_with_part)
            except CheckpointError:
                self.confirm()  # a mistyped path is no failure for the doctor to explain
                raise
            parts = [*map(self.selection.pick, parts)]
        tree = merge(parts, self.name)
        if self.part == ALL_PARTS:
            self._homes = {path: part for path, (part, _) in tree.items()}
        self.entries = entries = [entry for _, entry in tree.values()]
        files, size = sum(each.kind != FOLDER for each in entries), sum(e.size for e in entries)
        self.info = read_result(CheckpointInfo, vars(self.info), files=files, bytes=size)

    @property
    def name(self) -> str:
        return f"checkpoint {self.info.number} of {self.info.job}"

    @property
    def name_with_part(self) -> str:
        return f"part {self.part} of {self.name}" if isinstance(self.part, int) else self.name

    def entries_of(self, part: int) -> list[Entry]:
        if part not in range(count := self.info.parts or 0):
            raise Invalid(f"{self.name} has {plural(count, 'part')}, and no part {part!r}")
        if part not in self._opened:
            self._run(lambda connection: self._turn_to(connection, part))
        if part != self._request.part:
            self._check_part(self._opened[part].info)
        return self._opened[part].entries

    def _open(self, connection: Connection) -> None:
        retry, self._retry = self._retry, True
        self._ask(connection, self._request.part, retry)

    def _ask(self, connection: Connection, part: int | None, retry: bool | None = None) -> None:
        number = self.info.number if self._opened else self._request.number
        deadline = connection.policy.deadline
        if part is not None:
            connection.check_feature("parts")
        connection.queue_message(
            self._request.to_message(number=number, part=part, deadline=deadline, retry=retry)
        )
        self._take_description(connection, part)

    def _take_description(self, connection: Connection, part: int | None) -> None:
        answer = frames.expect(connection.message(), "opened")
        chunks = connection.manifest_chunks()
        if not flag(answer, "partial"):  # or else the server has checked the whole
            chunks = checked_chunks(chunks, required(answer, "entries_digest", str))
        if part not in self._opened:
            entries = list(read_entries(chunks))
            info = read_result(CheckpointInfo, required(answer, "checkpoint", dict))
            if not self._opened:
                self.info, self.entries, self.finished = info, entries, flag(answer, "finished")
                self.warnings = [str(text) for text in optional(answer, "warnings", list) or []]
            self._opened[part] = _Opened(info, required(answer, "upload", str), entries)
        elif self._opened[part].upload == answer.get("upload"):
            deque(chunks, maxlen=0)
        else:
            raise NotFound(f"{self.info.job} no longer has checkpoint {self.info.number}")
        self._current = part

    def _turn_to(self, connection: Connection, part: int | None) -> None:
        if part == self._current:
            return
        if not connection.offers("any-part"):  # so each part is a restore of its own
            connection.call({"type": "confirm"})
            self._ask(connection, part)
        elif part in self._opened:
            connection.queue_message({"type": "part", "part": part})
            self._current = part
        else:
            connection.queue_message({"type": "part", "part": part, "describe": True})
            self._take_description(connection, part)

    def _run(self, action: Callable[[Connection], None]) -> None:
        try:
            self.call.run(action)
        except Damaged as error:
            raise Gone(error) from None
        except NotFound as error:
            # Not NotFound, since the job may well have a newer checkpoint.
            lost = Unavailable(f"the checkpoint could not be kept open: {error}", retry=False)
            raise Gone(lost) from None

    def fetch(
        self, wanted: deque[BlockRun], pool: BufferPool, deliver: Deliver, part: int | None = None
    ) -> None:
        """Hand over each block, checked and in order. A whole block is a buffer of `pool`.

        They are of `entries`, or else of those of `part`. `wanted` shrinks as they arrive, so a
        new connection asks only for the rest.
        """

        def home(blocks: BlockRun) -> int | None:
            return self._homes.get(blocks.entry.path, self._request.part) if part is None else part

        def attempt(connection: Connection) -> None:
            for their_part, runs in groupby(list(wanted), home):
                self._turn_to(connection, their_part)
                self._fetch(connection, _reads(runs), wanted, pool, deliver)

        if wanted:
            self._run(attempt)

    def _fetch(
        self,
        connection: Connection,
        reads: Iterator[_Read],
        wanted: deque[BlockRun],
        pool: BufferPool,
        deliver: Deliver,
    ) -> None:
        pack = self._compress and connection.offers("zstd")
        ahead: deque[list[BlockRun]] = deque()
        while True:
            for runs, ranges in islice(reads, _READS_AHEAD - len(ahead)):
                connection.queue_message({"type": "read", "ranges": ranges, "compress": pack})
                ahead.append(runs)
            if not ahead:
                return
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


def _reads(wanted: Iterable[BlockRun]) -> Iterator[_Read]:
    read, path_bytes, size = _Read([], []), 0, 0
    for run in wanted:
        entry, first, end = run
        for start in range(first, end, _BLOCKS_PER_READ):
            stop = min(start + _BLOCKS_PER_READ, end)
            length = min(stop * BLOCK_SIZE, entry.size) - start * BLOCK_SIZE
            read.runs.append(run if stop - start == end - first else BlockRun(entry, start, stop))
            read.ranges.append((paths.to_text(entry.path), start * BLOCK_SIZE, length))
            path_bytes += len(entry.path)
            size += length
            if (
                len(read.runs) == _RANGES_PER_READ
                or path_bytes >= _PATH_BYTES_PER_READ
                or size >= _BLOCKS_PER_READ * BLOCK_SIZE
            ):
                yield read
                read, path_bytes, size = _Read([], []), 0, 0
    if read.runs:
        yield read
