"""Moving the bytes of one restore, out of a checkpoint that is held open."""

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import NamedTuple, NoReturn

from attrs import define, field

from ...model import paths
from ...model.blocks import BLOCK_SIZE
from ...model.errors import CheckpointError, Damaged, Invalid
from ...model.job import JobState, check_part
from ...model.manifest import lines_about, read_entries
from ...model.parts import Part
from ...model.summary import Summary
from ...model.tree import Entry
from ...storage.interface import Reader, as_damage
from ...system.disk.blockfile import BlockFile
from ...system.disk.buffers import BufferPool
from ..threads import Batches, Lane
from .record import Transfer
from .verify import verify_place

# Shorter ranges are gathered, so that many share one trip to a thread and one send.
_SPAN_BYTES = 256 << 10


class RestoreGrant(NamedTuple):
    number: int | None
    """None for a pending upload."""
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


@define(eq=False)
class Outgoing:
    """It knows no other transfer and changes no job. All that it can ask for is its turn."""

    grant: RestoreGrant
    transfer: Transfer
    _reader: Reader
    pool: BufferPool
    lane: Lane
    wait_for_turn: Callable[[], Awaitable[None]]
    """Call before each read. Only data takes a turn, so looking at a checkpoint never waits."""
    _report_damage: Callable[[int, Damaged], None]
    _file: tuple[bytes, BlockFile] | None = None

    _seen_parts: set[int] = field(factory=set)

    @property
    def summary(self) -> Summary:
        return self._reader.summary

    def manifest(self, chosen: frozenset[bytes] = frozenset()) -> Batches[bytes]:
        """All of it, unless some paths are chosen."""
        whole = self._reader.manifest
        return self.lane.batches(lines_about(whole, chosen) if chosen else whole(), len, BLOCK_SIZE)

    def entries(self) -> Iterator[Entry]:
        """Blocking."""
        return read_entries(self._reader.manifest())

    def open_part(self, part: int) -> None:
        """Blocking. From now on, all is about this part of the checkpoint."""
        transfer, number = self.transfer, self.grant.number or 0
        check_part(self.grant.state, number, Part(part, None))
        try:
            earlier, self._reader = self._reader, self._reader.sibling(part)
            earlier.close()
            for _ in self._reader.manifest():
                pass
        except Damaged as damage:
            raise self._marked(damage) from None
        if part != transfer.part and part not in self._seen_parts:
            self._seen_parts.add(part)
            transfer.expected = (transfer.expected or 0) + self.summary.bytes
            transfer.files += self.summary.files

    def pieces(self, ranges: list[Range], spans: bool) -> Iterator[bytes | Span]:
        """Blocking. The bytes of the ranges in order: at most a block at a time, or as a Span."""
        for where in ranges:
            path, offset, length = where
            try:
                while length:
                    ready = self._reader.fetch(path, offset, length)
                    yield from self._pieces(path, offset, ready, spans)
                    offset, length = offset + ready, length - ready
            except Damaged:
                self.examine(where, Invalid(f"the checkpoint has no {_describe(where)}"))
        self._close_file()  # the next read may be long in coming

    def _pieces(self, path: bytes, offset: int, length: int, spans: bool) -> Iterator[bytes | Span]:
        if self._file is None or self._file[0] != path:
            self._close_file()
            self._file = path, BlockFile(self._reader.open_file(paths.check_path(path)))
        file = self._file[1]
        if spans and length >= _SPAN_BYTES:
            if os.fstat(file.fd).st_size < offset + length:
                raise Damaged("the file is short")
            yield Span(file, Range(path, offset, length))
            return
        file.use_cache()
        for start in range(offset, offset + length, BLOCK_SIZE):
            wanted = min(BLOCK_SIZE, offset + length - start)
            try:
                piece = os.pread(file.fd, wanted, start)
            except OSError:
                with as_damage("the file"):
                    raise
            if len(piece) < wanted:
                raise Damaged("the file is short")
            yield piece

    def examine(self, where: Range, if_sound: CheckpointError) -> NoReturn:
        """Blocking. Something seems wrong there. It is damage only if the data shows it."""
        path, offset, length = where
        end = min(offset + length, self._reader.summary.bytes)
        try:
            verify_place(self._reader, path, range(offset - offset % BLOCK_SIZE, end, BLOCK_SIZE))
        except Damaged as damage:
            raise self._marked(damage) from None
        raise if_sound

    def _marked(self, damage: Damaged) -> Damaged:
        if (number := self.grant.number) is None:
            return damage
        self._report_damage(number, damage)
        return Damaged(
            f"checkpoint {number} of {self.transfer.job} is damaged: {damage}; "
            "it is now marked, and later restores skip it"
        )

    def confirm(self) -> None:
        """Without this, the restore is on record as a failure."""
        self.transfer.end(None)

    def close(self) -> None:
        for close in (self._close_file, self._reader.close):
            with suppress(OSError):
                close()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file[1].fd)


def _describe(where: Range) -> str:
    return f"{where.length} bytes at {where.offset} in {paths.shown(where.path)}"
