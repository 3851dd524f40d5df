"""One restore, from choosing a checkpoint to the client's confirmation."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, NoReturn

from attrs import frozen

from ...model import job as rules
from ...model import paths
from ...model.errors import CheckpointError, Damaged, Invalid, NotFound, failure
from ...model.job import JobState
from ...model.limits import BLOCK_SIZE
from ...model.parts import Part
from ...model.summary import Summary
from ...storage.interface import Reader, as_damage
from ...system.disk.blockfile import BlockFile
from ..admission import Turn
from ..context import Context
from ..threads import Batches
from .record import Transfer
from .verify import verify_place

# Shorter ranges are gathered, so that many share one trip to a thread and one send.
_SPAN_BYTES = 256 << 10


@frozen(kw_only=True)
class RestoreRequest:
    number: int | None = None
    label: str | None = None
    part: Part | None = None
    group: str | None = None
    """The upload that is set aside under this name, in place of a checkpoint. Its number is 0."""
    run: int | None = None
    """Only for the record: a restore is never fenced."""
    deadline: float | None = None


@frozen
class Opened:
    number: int
    summary: Summary
    state: JobState
    warnings: list[str]


class Range(NamedTuple):
    path: bytes
    offset: int
    length: int


class Span(NamedTuple):
    """Bytes that are still in a file. It stays open until the next piece is asked for."""

    file: BlockFile
    where: Range


class Outgoing:
    """Made by `Service.restore`. It is a failure on record unless `confirm` is called."""

    def __init__(self, context: Context, transfer: Transfer, request: RestoreRequest) -> None:
        self.transfer = transfer
        self.turn: Turn | None = None
        self.closed = False
        self._context = context
        self._request = request
        self._opened: Reader | None = None
        self._file: tuple[bytes, BlockFile] | None = None
        transfer.run, transfer.part = request.run, request.part.rank if request.part else None

    @property
    def _reader(self) -> Reader:
        assert self._opened is not None, "open() comes first"
        return self._opened

    async def open(self) -> Opened:
        """The checkpoint is held against pruning from here on."""
        return await self._context.control.run(self._open)

    def _open(self) -> Opened:
        request, transfer = self._request, self.transfer
        tried = set()
        while True:
            state = self._context.load(transfer.job)
            if transfer.run is None and state.exists:
                transfer.run = state.record.run
            if request.group is not None:
                self._opened = self._context.storage.open_pending(transfer.job, request.group)
                return self._chosen(0, state, [])
            number = rules.choose(state, request.number, request.label)
            if request.part is not None and request.number is None:
                rules.check_no_fall_back(state, number, request.label)
            rules.check_part(state, number, request.part)
            if number in tried:
                raise failure("busy", f"checkpoint {number} is changing; try again")
            tried.add(number)
            try:
                self._open_number(number)
            except NotFound:
                continue  # pruned just now, so there is a newer one
            except Damaged as damage:
                self._close_reader()
                self._context.found_damage(transfer.job, number, damage)
                continue
            return self._chosen(number, state, self._warnings(state, number))

    def _chosen(self, number: int, state: JobState, warnings: list[str]) -> Opened:
        summary, transfer = self._reader.summary, self.transfer
        transfer.number, transfer.label = number or None, summary.label
        transfer.expected, transfer.files = summary.bytes, summary.files
        return Opened(number, summary, state, warnings)

    def _open_number(self, number: int) -> None:
        self._opened = self._context.storage.open_checkpoint(
            self.transfer.job, number, self.transfer.part
        )
        for _ in self._reader.manifest():
            pass

    def _warnings(self, state: JobState, number: int) -> list[str]:
        if self._request.number is not None:
            rejected = state.condition(number) == "rejected"
            return [rules.describe_unusable(state, number)] if rejected else []
        skipped = [n for n in state.checkpoints if n > number and state.condition(n) != "good"]
        return [
            f"{rules.describe_unusable(state, n)}; using checkpoint {number}" for n in skipped[-5:]
        ]

    def manifest(self) -> Batches[bytes]:
        return self._context.bulk.batches(self._reader.manifest(), len, BLOCK_SIZE)

    def enter_queue(self) -> Turn:
        """Only reading data takes a turn, so looking at a checkpoint never waits."""
        if self.turn is None:
            self.turn = self._context.enter_queue(self.transfer, self._request.deadline)
        return self.turn

    def pieces(self, ranges: list[Range], spans: bool) -> Iterator[bytes | Span]:
        """Blocking. The bytes of the ranges in order: at most a block at a time, or as a Span."""
        for where in ranges:
            try:
                for fetched in self._fetched(where):
                    yield from self._pieces(fetched, spans)
            except Damaged:
                self.examine(where, Invalid(f"the checkpoint has no {_describe(where)}"))

    def _fetched(self, where: Range) -> Iterator[Range]:
        path, offset, length = where
        while length:
            ready = self._reader.fetch(path, offset, length)
            yield Range(path, offset, ready)
            offset, length = offset + ready, length - ready

    def _pieces(self, where: Range, spans: bool) -> Iterator[bytes | Span]:
        path, offset, length = where
        if self._file is None or self._file[0] != path:
            self._close_file()
            self._file = path, BlockFile(self._reader.open_file(paths.check_path(path)))
        file = self._file[1]
        if spans and length >= _SPAN_BYTES:
            if os.fstat(file.fd).st_size < offset + length:
                raise Damaged("the file is short")
            yield Span(file, where)
            return
        file.use_cache()
        for start in range(offset, offset + length, BLOCK_SIZE):
            wanted = min(BLOCK_SIZE, offset + length - start)
            with as_damage("the file"):
                piece = os.pread(file.fd, wanted, start)
            if len(piece) < wanted:
                raise Damaged("the file is short")
            yield piece

    def examine(self, where: Range | None, if_sound: CheckpointError) -> NoReturn:
        """Blocking. Something seems wrong there. Marks the checkpoint only if its data shows it."""
        number = self.transfer.number
        path, offset, length = where or (None, 0, 0)
        end = min(offset + length, self._reader.summary.bytes)
        try:
            verify_place(self._reader, path, range(offset - offset % BLOCK_SIZE, end, BLOCK_SIZE))
        except Damaged as damage:
            if number is None:
                raise
            self._context.found_damage(self.transfer.job, number, damage)
            raise Damaged(
                f"checkpoint {number} of {self.transfer.job} is damaged: {damage}; "
                "it is now marked, and later restores skip it"
            ) from None
        raise if_sound

    async def confirm(self) -> None:
        await self._context.control.run(self.close, None)

    def close(self, error: BaseException | None) -> None:
        """Blocking. Lets go of everything, and puts the transfer on record."""
        self.closed = True
        self.transfer.end(error)
        with suppress(OSError):
            self._close_file()
        with suppress(OSError):
            self._close_reader()
        self._context.recorder.transfer(self.transfer)

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file[1].fd)

    def _close_reader(self) -> None:
        reader, self._opened = self._opened, None
        if reader is not None:
            reader.close()


def _describe(where: Range) -> str:
    return f"{where.length} bytes at {where.offset} in {paths.shown(where.path)}"
