"""Moving the bytes of one store: checking each block, and writing it beside the network."""

import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import trio
from attrs import define, field

from ...model import limits
from ...model.blocks import BLOCK_SIZE, ZeroCount, digest_of, zero_digest
from ...model.errors import CheckpointError, Damaged, Unavailable, failure, server_failure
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
from ..threads import Batches, Lane
from .record import RESUMABLE, Transfer
from .verify import verify_place

Fill = Callable[[memoryview], Awaitable[int]]
"""Fills a block and gives the count, which is short only at the end of a stream."""

_MANIFEST_CHUNK = 256 << 10
_ACKNOWLEDGE_EVERY = 4 << 20
# So little can wait in memory for its commit's thread.
_WORTH_NO_TRIP = 64 << 10


class StoreGrant(NamedTuple):
    request: Store
    max_files: int
    is_open: bool
    """If the upload is not, opening it is the first write."""


def least_usage(request: Store) -> Usage:
    """What a store takes, as far as its request tells."""
    size = next((n for n in (request.stored_size, request.size) if n is not None), 0)
    return Usage(size, checkpoint_overhead(_pairs_bytes(request)))


def _pairs_bytes(request: Store) -> int:
    return len(dump(dict(request.meta))) + len(dump(dict(request.require)))


@define(eq=False)
class Incoming:
    """It knows no job and no other store. It can ask only for its turn, and for more room."""

    _grant: StoreGrant
    transfer: Transfer
    upload: Upload
    _base: Reader | None
    _pool: BufferPool
    _lane: Lane
    wait_for_turn: Callable[[], Awaitable[None]]
    _take_room: Callable[[Usage], Awaitable[None]]
    """Is told all that the store takes so far, before it is written."""
    _report_base: Callable[[Damaged | Unavailable], None]
    """Blocking. At once, so that no other commit takes a damaged base for good."""
    _base_path: bytes = b""
    _base_offset: int = 0
    """With the path, where the base has the next block if that is held."""
    _batch_done: trio.Event = field(factory=trio.Event)
    _acknowledged: int = 0
    _tree_overhead: int = 0
    _least_data: int = 0
    _zeros: ZeroCount = field(factory=ZeroCount)
    _open_ended: bool = False
    _pairs_bytes: int = field(init=False)
    _manifest: ManifestWriter = field(init=False)
    _queue: WriteQueue = field(init=False)

    def __attrs_post_init__(self) -> None:
        self._manifest = ManifestWriter(self._grant.max_files)
        self._pairs_bytes = _pairs_bytes(self._grant.request)
        wake = partial(trio.lowlevel.current_trio_token().run_sync_soon, self._on_batch)
        self._queue = WriteQueue(self._pool, self.upload.flush, wake)
        if not self._grant.is_open:
            self._put(self.upload.open)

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
            self._report_base(damage)
        else:
            yield from base.manifest()

    async def room(self) -> None:
        """Call before each entry or block: waits for the disk, and for this store's turn."""
        while self._queue.full and not self._queue.failed:
            await self._batch_done.wait()
        await self.wait_for_turn()
        await self._take_room(Usage(max(self.transfer.stored, self._least_data), self._overhead))

    async def rest(self, close_files: bool) -> None:
        """The sender is idle, so write all that waits in memory."""
        if close_files:
            self._put(self.upload.rest)
        await self.write_out(leaving=0)

    async def write_out(self, leaving: int = _WORTH_NO_TRIP) -> None:
        """Call before the slot goes, or clients could fill the memory faster than it empties."""
        if self._queue.weight > leaving:
            await self._lane.run(self._queue.drain)
            self._on_batch()

    @property
    def _overhead(self) -> int:
        return self._tree_overhead + checkpoint_overhead(self._manifest.length + self._pairs_bytes)

    def _on_batch(self) -> None:
        self._batch_done.set()
        self._batch_done = trio.Event()
        self.transfer.written = self._queue.done
        if self.transfer.written - self._acknowledged >= _ACKNOWLEDGE_EVERY:
            self._acknowledged = self.transfer.written
            self.transfer.notify()

    def add_entry(self, entry: Entry) -> None:
        self._end_file()
        self._manifest.add_entry(entry)
        self._base_path, self._base_offset, self._open_ended = entry.path, 0, entry.open_ended
        self.transfer.files = self._manifest.files
        if entry.kind == FILE:
            self._tree_overhead += FILE_COST
            # So that a file which could never fit is refused before its blocks come.
            self._least_data = entry.size - limits.MAX_ZERO_BYTES
            size = None if entry.open_ended else entry.size
            self._put(partial(self.upload.begin_file, entry.path, size))
        elif entry.kind == FOLDER:
            self._tree_overhead += FOLDER_COST
            self._put(partial(self.upload.add_folder, entry.path))

    async def add_data(self, size: int, fill: Fill, claimed: bytes | None = None) -> int:
        """Receive a block and give its size. With no digest to check, zeros are found out here."""
        buffer = self._pool.take_block(size)
        try:
            block = buffer[: (size := await fill(buffer))]
            if claimed not in (None, digest := digest_of(block)):
                raise bad_digest()
            is_data = claimed is not None or digest != zero_digest(size)
            offset = await self._add_stored(size, digest) if is_data else 0
        except BaseException:
            self._pool.give(buffer)
            raise
        if is_data:
            write = partial(self.upload.write, offset, block, digest)
            self._put(write, weight=size, covers=size, buffer=buffer)
        else:
            self._pool.give(buffer)
            if size:
                self.add_zeros(size, digest)
        return size

    def set_origin(self, path: bytes, block: int) -> None:
        """From here on, the open file runs alongside this file of the base, from this block."""
        self._base_path, self._base_offset = path, block * BLOCK_SIZE

    async def add_held(self, size: int, digest: bytes) -> None:
        origin = None
        if self._base is not None and self._base_offset + size <= limits.MAX_SIZE:
            origin = Origin(self._base, self._base_path, self._base_offset)
        offset = await self._add_stored(size, digest)
        self._put(partial(self._reuse, offset, size, digest, origin), covers=size)

    def add_zeros(self, size: int, digest: bytes) -> None:
        if digest != zero_digest(size):
            raise failure("bad-digest", "a block of zeros has the wrong digest")
        offset = self._add_block(size, digest)
        self._put(partial(self.upload.write_zeros, offset, size), covers=size)

    def _reuse(self, offset: int, size: int, digest: bytes, origin: Origin | None) -> None:
        try:
            self.upload.reuse(offset, size, digest, origin)
        except Unavailable as error:
            self._report_base(error)
            raise
        except CheckpointError:
            # The client's word is not enough to condemn a checkpoint; its manifest is.
            try:
                if origin is not None:
                    verify_place(origin.base, origin.path, [origin.offset])
            except (Damaged, Unavailable) as fault:
                self._report_base(fault)
                if isinstance(fault, Unavailable):
                    raise
            raise

    async def _add_stored(self, size: int, digest: bytes) -> int:
        offset = self._add_block(size, digest)
        self._tree_overhead += padding(size)
        await self._take_room(Usage(self.transfer.stored + size, self._overhead))
        self.transfer.stored += size
        return offset

    def _add_block(self, size: int, digest: bytes) -> int:
        offset, announced = self._manifest.add_block(size, digest), self._grant.request.size
        self.transfer.settled = self._manifest.size
        self._base_offset += size
        if announced is not None and self._manifest.size > announced:
            raise _wrong_total("bytes", announced, self._manifest.size)
        self._zeros.add(size, digest, announced is not None or not self._open_ended)
        self._pass_on_lines()
        return offset

    def _end_file(self) -> None:
        if (size := self._manifest.end_file()) is not None:
            self._put(partial(self.upload.end_file, size))
        self._pass_on_lines()

    def _pass_on_lines(self) -> None:
        if self._manifest.untaken >= _MANIFEST_CHUNK:
            lines = self._manifest.take()
            self._put(partial(self.upload.add_manifest, lines), weight=len(lines))

    def _put(self, work: Callable[[], None], **cost: Any) -> None:
        try:
            self._queue.put(work, **cost)
        except OSError as error:
            raise server_failure(error) from error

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

    def seal(self) -> Summary:
        """Blocking. Makes the upload durable, though nobody sees it before its commit."""
        self._queue.drain()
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
        try:
            self._queue.drain()
        except Exception as late:
            self.transfer.resumable &= getattr(late, "code", None) in RESUMABLE


def _wrong_total(what: str, announced: int | None, arrived: int) -> CheckpointError:
    return failure("bad-size", f"{announced} {what} were announced, but {arrived} arrived")
