"""Moving the bytes of one store: checking each block, and writing it beside the network."""

import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from attrs import define, field

from ...model import limits
from ...model.blocks import BLOCK_SIZE, ZeroCount, digest_of, zero_digest
from ...model.errors import CheckpointError, Damaged, Unavailable, failure
from ...model.fields import dump
from ...model.manifest import ManifestWriter
from ...model.summary import Summary, encode_summary
from ...model.tree import FILE, FOLDER, Entry
from ...protocol.frames import bad_digest
from ...protocol.requests import Store
from ...storage.interface import Origin, Reader, Upload
from ...storage.usage import FILE_COST, FOLDER_COST, Usage, checkpoint_overhead, padding
from ...system.disk.buffers import BufferPool
from ...system.disk.writequeue import WriteQueue
from ..admission import Turn
from ..threads import Batches, Lane
from .record import RESUMABLE, Transfer
from .verify import verify_place

Fill = Callable[[memoryview], Awaitable[int]]
"""Fills a block and gives the count, which is short only at the end of a stream."""

_MANIFEST_CHUNK = 256 << 10
_ACKNOWLEDGE_EVERY = 4 << 20
SMALL_BYTES = 64 << 10
_SMALL_ENTRIES = 64
_STEP_WEIGHT = 1024
_BATCH_WEIGHT = 512 << 10


class StoreGrant(NamedTuple):
    request: Store
    max_files: int
    is_open: bool
    """If the upload is not, opening it is the first write."""
    is_small: bool
    """Whether it is expected to be."""


def least_usage(request: Store) -> Usage:
    """What a store takes, as far as its request tells."""
    size = next((n for n in (request.stored_size, request.size) if n is not None), 0)
    return Usage(size, checkpoint_overhead(_pairs_bytes(request)))


def _pairs_bytes(request: Store) -> int:
    return len(dump(dict(request.meta))) + len(dump(dict(request.require)))


class Coordinator(NamedTuple):
    """All that the mover of a store's bytes can ask for."""

    turn: Turn
    wait_for_turn: Callable[[], Awaitable[None]]
    take_room: Callable[[Usage], None]
    """Blocking. Is told all that the store takes so far, before it is written."""
    report_base: Callable[[Damaged | Unavailable], None]
    """Blocking. At once, so that no other commit takes a damaged base for good."""
    acknowledge: Callable[[], None]
    """Has the sender told how much is written. Any thread may call it."""


@define(eq=False)
class Incoming:
    """It knows no job and no other store. One thread at a time may use it, or the event loop.

    What it is given becomes steps, which gather in memory until `write`. Only the methods that say
    so block.
    """

    _grant: StoreGrant
    transfer: Transfer
    upload: Upload
    _base: Reader | None
    pool: BufferPool
    _lane: Lane
    _coordinator: Coordinator
    ended: bool = False
    _steps: list[tuple[Any, ...]] = field(factory=list)
    """Each is a function and its arguments."""
    _weight: int = 0
    """About the memory that the steps hold."""
    _covers: int = 0
    """The file bytes that they settle."""
    _buffer: memoryview | None = None
    _base_path: bytes = b""
    _base_offset: int = 0
    """With the path, where the base has the next block if that is held."""
    _acknowledged: int = 0
    _in_stint: bool = False
    _tree_overhead: int = 0
    _least_data: int = 0
    _zeros: ZeroCount = field(factory=ZeroCount)
    _open_ended: bool = False
    is_small: bool = field(init=False)
    """So little has come that it needs no turn, and can wait in memory for its commit."""
    _is_open: bool = field(init=False)
    _pairs_bytes: int = field(init=False)
    _manifest: ManifestWriter = field(init=False)
    _queue: WriteQueue = field(init=False)

    def __attrs_post_init__(self) -> None:
        self.is_small, self._is_open = self._grant.is_small, self._grant.is_open
        self._manifest = ManifestWriter(self._grant.max_files)
        self._pairs_bytes = _pairs_bytes(self._grant.request)
        self._queue = WriteQueue(self.pool, self.upload.flush, self._on_batch)

    @property
    def has_base(self) -> bool:
        """If so, the last of the held lists is the previous checkpoint's."""
        return self._base is not None

    def held_lists(self) -> list[Batches[bytes]]:
        """Manifest lines for the blocks that need not travel. Read each list to its end."""
        sources = [self.upload.resume()] if self.upload.earlier.data else []
        if self._base is not None:
            sources.append(self._checked_manifest(self._base))
        return [self._lane.batches(lines, len, _MANIFEST_CHUNK) for lines in sources]

    def _checked_manifest(self, base: Reader) -> Iterator[bytes]:
        try:
            for _ in base.manifest():
                pass
        except Damaged as damage:
            self._coordinator.report_base(damage)
        else:
            yield from base.manifest()

    @property
    def has_slot(self) -> bool:
        return self._coordinator.turn.running

    def may_take(self, size: int) -> bool:
        """Whether a block of this size may come now, without waiting for a turn."""
        if self.is_small:
            return (
                self._manifest.size + size <= SMALL_BYTES
                and self._manifest.entries <= _SMALL_ENTRIES
            )
        return not self._coordinator.turn.waiting

    async def wait_for_turn(self, size: int = 0) -> None:
        if not self.may_take(size):
            self.is_small = False
            await self._coordinator.wait_for_turn()

    async def run_stint(self, stint: Callable[[], None]) -> None:
        """On a thread, which acknowledges meanwhile. Waking the loop for it costs a tenth more."""
        self._in_stint = True
        try:
            await self._lane.run(stint)
        finally:
            self._in_stint = False
        self._acknowledge()

    def take_acknowledgement(self) -> bool:
        """Whether one is due. The caller must then tell the sender how much is written."""
        written = self.transfer.written
        if is_due := written - self._acknowledged >= _ACKNOWLEDGE_EVERY:
            self._acknowledged = written
        return is_due

    async def room(self) -> None:
        """On the event loop, call this before each entry or block."""
        if self.must_write:
            await self._lane.run(self.write)
        await self.wait_for_turn()

    async def add_data(self, size: int, fill: Fill, claimed: bytes | None = None) -> int:
        """`add_block` for the event loop. Gives the block's size."""
        await self.wait_for_turn(size)
        buffers = [self.pool.take_block(size)]

        def add() -> None:
            self.add_block(buffers.pop(), size, claimed)
            self.write()

        try:
            size = await fill(buffers[0])
            await self._lane.run(add)
        finally:
            for buffer in buffers:
                self.pool.give(buffer)
        return size

    async def rest(self, close_files: bool) -> None:
        """The sender is idle, so write all that waits in memory."""
        if close_files and (self._is_open or self._steps):
            self._steps.append((self.upload.rest,))
        if self._steps or self._queue.weight:
            await self._lane.run(self.write_out)

    @property
    def must_write(self) -> bool:
        """If so, call `write` before giving it more."""
        return self._weight >= _BATCH_WEIGHT or self._covers >= BLOCK_SIZE

    def write(self) -> None:
        """Blocking. Whole blocks are left to a thread of their own, beside the network.

        Small files are written here, since two threads would only fight for the interpreter.
        """
        if not self._steps:
            return
        data = max(self.transfer.stored, self._least_data)
        self._coordinator.take_room(Usage(data, self._overhead))
        steps, buffer, self._steps, self._buffer = self._steps, self._buffer, [], None
        if not self._is_open:
            self._is_open, steps = True, [(self.upload.open,), *steps]
        weight, covers, self._weight, self._covers = self._weight, self._covers, 0, 0
        self._queue.put(partial(_take, steps), weight, covers, buffer)
        if self._queue.running:
            self._queue.wait_for_room()
        else:
            self._drain()

    def write_out(self) -> None:
        """Blocking. Call before the slot goes, or memory could fill faster than it empties."""
        self.write()
        self._drain()

    def _drain(self) -> None:
        if self._queue.weight or self._queue.failed:
            self._queue.drain()
            self._on_batch()

    @property
    def _overhead(self) -> int:
        return self._tree_overhead + checkpoint_overhead(self._manifest.length + self._pairs_bytes)

    def _on_batch(self) -> None:
        self.transfer.written = self._queue.done
        self._acknowledge()

    def _acknowledge(self) -> None:
        if not self._in_stint and self.take_acknowledgement():
            self._coordinator.acknowledge()

    def add_entry(self, entry: Entry) -> None:
        self._end_file()
        self._manifest.add_entry(entry)
        self._base_path, self._base_offset, self._open_ended = entry.path, 0, entry.open_ended
        self.transfer.files = self._manifest.files
        self._weight += _STEP_WEIGHT + len(entry.path)
        if entry.kind == FILE:
            self._tree_overhead += FILE_COST
            # So that a file which could never fit is refused before its blocks come.
            self._least_data = entry.size - limits.MAX_ZERO_BYTES
            size = None if entry.open_ended else entry.size
            self._steps.append((self.upload.begin_file, entry.path, size))
        elif entry.kind == FOLDER:
            self._tree_overhead += FOLDER_COST
            self._steps.append((self.upload.add_folder, entry.path))
        else:
            self._steps.append((_nothing,))

    def add_block(self, buffer: memoryview, size: int, claimed: bytes | None) -> None:
        """Takes over the buffer. With no digest to check, zeros are found out here."""
        try:
            digest = digest_of(block := buffer[:size])
            if claimed is not None and claimed != digest:
                raise bad_digest()
            is_data = claimed is not None or digest != zero_digest(size)
            offset = self._add_stored(size, digest) if is_data else 0
        except BaseException:
            self.pool.give(buffer)
            raise
        if is_data:
            self._steps.append((self.upload.write, offset, block, digest))
            self._weight += len(buffer)
            if len(buffer) == BLOCK_SIZE:
                self._buffer = buffer
        else:
            self.pool.give(buffer)
            if size:
                self.add_zeros(size, digest)

    def set_origin(self, path: bytes, block: int) -> None:
        """From here on, the open file runs alongside this file of the base, from this block."""
        self._base_path, self._base_offset = path, block * BLOCK_SIZE

    def add_held(self, size: int, digest: bytes) -> None:
        origin = None
        if self._base is not None and self._base_offset + size <= limits.MAX_SIZE:
            origin = Origin(self._base, self._base_path, self._base_offset)
        self._steps.append((self._reuse, self._add_stored(size, digest), size, digest, origin))

    def add_zeros(self, size: int, digest: bytes) -> None:
        if digest != zero_digest(size):
            raise failure("bad-digest", "a block of zeros has the wrong digest")
        self._steps.append((self.upload.write_zeros, self._note_block(size, digest), size))

    def _reuse(self, offset: int, size: int, digest: bytes, origin: Origin | None) -> None:
        try:
            self.upload.reuse(offset, size, digest, origin)
        except Unavailable as error:
            self._coordinator.report_base(error)
            raise
        except CheckpointError:
            # The client's word is not enough to condemn a checkpoint; its manifest is.
            try:
                if origin is not None:
                    verify_place(origin.base, origin.path, [origin.offset])
            except (Damaged, Unavailable) as fault:
                self._coordinator.report_base(fault)
                if isinstance(fault, Unavailable):
                    raise
            raise

    def _add_stored(self, size: int, digest: bytes) -> int:
        offset = self._note_block(size, digest)
        self._tree_overhead += padding(size)
        self.transfer.stored += size
        return offset

    def _note_block(self, size: int, digest: bytes) -> int:
        manifest, announced = self._manifest, self._grant.request.size
        offset = manifest.add_block(size, digest)
        self.transfer.settled = manifest.size
        self._base_offset += size
        self._covers += size
        if announced is not None and manifest.size > announced:
            raise _wrong_total("bytes", announced, manifest.size)
        self._zeros.add(size, digest, announced is not None or not self._open_ended)
        if size == BLOCK_SIZE:
            self._pass_on_lines()
        return offset

    def _end_file(self) -> None:
        if (size := self._manifest.end_file()) is not None:
            self._steps.append((self.upload.end_file, size))
        self._pass_on_lines()

    def _pass_on_lines(self) -> None:
        if self._manifest.untaken >= _MANIFEST_CHUNK:
            self._weight += self._manifest.untaken
            self._steps.append((self.upload.add_manifest, self._manifest.take()))

    def end(self, files: int, size: int) -> None:
        """All has been given, and these are the sender's totals."""
        self._end_file()
        for what, announced, arrived in (
            ("bytes", self._grant.request.size, self._manifest.size),
            ("bytes", size, self._manifest.size),
            ("files", files, self._manifest.files),
        ):
            if announced not in (None, arrived):
                raise _wrong_total(what, announced, arrived)
        self.ended = True

    def seal(self) -> Summary:
        """Blocking. Makes the upload durable, though nobody sees it before its commit."""
        self._steps.append((_nothing,))  # even an empty upload must be opened
        self.write_out()
        request, manifest, transfer = self._grant.request, self._manifest, self.transfer
        summary = Summary(
            job=str(transfer.job),
            upload=request.upload,
            run=transfer.run or 0,
            time=time.time(),
            label=request.label,
            meta=dict(request.meta),
            platform=transfer.made_on or transfer.caller.platform,
            require=dict(request.require),
            files=manifest.files,
            bytes=manifest.size,
            stored_bytes=transfer.stored,
            entries_bytes=manifest.length,
            entries_digest=manifest.digest,
            retain=request.retain,
            parts=request.parts,
            content=manifest.content,
            overhead=self._overhead,
            pins=request.pins,
            keep=request.keep,
        )
        self.upload.add_manifest(manifest.take() + encode_summary(summary))
        self.upload.seal()
        return summary

    def close(self) -> None:
        """Blocking. Writes what is left, for a later connection to find."""
        for finish in (self.write, self._drain) if self.transfer.may_resume else (self._drain,):
            try:
                finish()
            except Exception as late:
                self.transfer.resumable &= getattr(late, "code", None) in RESUMABLE
        if self._buffer is not None:
            self.pool.give(self._buffer)


def _take(steps: list[tuple[Any, ...]]) -> None:
    for step in steps:
        step[0](*step[1:])


def _nothing() -> None:
    """The step of a link, which is only in the manifest."""


def _wrong_total(what: str, announced: int | None, arrived: int) -> CheckpointError:
    return failure("bad-size", f"{announced} {what} were announced, but {arrived} arrived")
