"""One store, from its request to its commit."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import trio
from attrs import field, frozen

from ...model import job as rules
from ...model.blocks import zero_digest
from ...model.errors import CheckpointError, Damaged, NotFound, Unavailable, failure, server_failure
from ...model.job import JobState
from ...model.manifest import ManifestWriter, too_many_entries
from ...model.parts import Part
from ...model.summary import Summary, encode_summary
from ...model.tree import FILE, FOLDER, Entry
from ...storage.interface import Reader, Upload
from ...system.disk.writequeue import WriteQueue
from ..admission import Turn
from ..context import Context
from ..pending import StoreResult, group_of
from ..space import Reservation
from ..threads import Batches
from .record import Transfer
from .verify import verify_place

# After these the client may come back, so what has arrived is kept for it.
_RESUMABLE = frozenset(
    {"peer-reset", "peer-closed", "idle-timeout", "displaced", "shutdown"}
    | {"bad-digest", "stale-block", "busy", "unavailable"}
)
_MANIFEST_CHUNK = 256 << 10
# Offering a smaller checkpoint's blocks takes longer than receiving them again.
_WORTH_A_DELTA = 64 << 10


@frozen(kw_only=True)
class StoreRequest:
    upload: str
    run: int | None = None
    label: str | None = None
    meta: dict[str, str] = field(factory=dict)
    require: dict[str, str] = field(factory=dict)
    size: int | None = None
    stored_size: int | None = None
    """An estimate of `size` without its holes."""
    entries: int | None = None
    deadline: float | None = None
    delta: bool = True
    retain: bool = False
    resumable: bool = True
    part: Part | None = None
    group: str | None = None
    """Set the whole upload aside under this name, for `Jobs.commit_pending`."""


class Incoming:
    """Made by `Service.store`. Call `begin`, feed it entries and blocks, then `commit`."""

    def __init__(self, context: Context, transfer: Transfer, request: StoreRequest) -> None:
        self.transfer = transfer
        self.turn: Turn | None = None
        self.on_written: Callable[[], None] = lambda: None
        """Called in trio whenever `written` has grown."""
        self._context = context
        self._request = request
        self._manifest = ManifestWriter(context.settings.max_files)
        self._stored = 0
        self._opened: Upload | None = None
        self._reservation: Reservation | None = None
        self._base: Reader | None = None
        self._base_number = 0
        self._path = b""
        self._closed = False
        self._batch_done = trio.Event()
        wake = partial(trio.lowlevel.current_trio_token().run_sync_soon, self._on_batch)
        self._queue = WriteQueue(context.pool, lambda: self._upload.flush(), wake)
        transfer.expected, transfer.label, transfer.run = request.size, request.label, request.run
        self._rank = transfer.part = request.part.rank if request.part else None

    @property
    def _upload(self) -> Upload:
        assert self._opened is not None, "begin() comes first"
        return self._opened

    @property
    def written(self) -> int:
        """The bytes of the checkpoint that a later connection could resume from."""
        return self._queue.done

    async def begin(self, on_queued: Callable[[], None] = lambda: None) -> StoreResult | None:
        """Check the rules, reserve room and wait for a turn.

        Returns the first answer if this upload has been committed before.
        """
        limit = self._context.settings.max_files
        if (self._request.entries or 0) > limit:
            raise too_many_entries(limit)
        if repeated := await self._context.control.run(self._prepare):
            return repeated
        self.turn = self._context.enter_queue(self.transfer, self._request.deadline)
        if self.turn.queued:
            # A queued store holds no descriptors, or thousands of them would use up all.
            await self._context.control.run(self._put_down)
            on_queued()
            await self.turn.wait()
            return await self._context.control.run(self._prepare)
        return None

    def _prepare(self) -> StoreResult | None:
        context, request, job = self._context, self._request, self.transfer.job
        state = context.load(job)
        rules.check_readable(state)
        if request.part is not None:
            if repeated := self._repeated_part(request.part):
                return repeated
        elif state.number_of(request.upload) is not None:
            # Through an update, which makes sure that it is durable.
            state = context.update(job, lambda same: same)
            if (number := state.number_of(request.upload)) is not None:
                self._closed = True  # the first attempt was the transfer
                return StoreResult(number, state.summaries[number])
        elif repeated := context.commits.get((job, request.upload)):
            self._closed = True
            return repeated
        self.transfer.run = rules.writing_run(state, self.transfer.run)
        if state.good:
            self.transfer.likely_size = state.summaries[state.good[-1]].bytes
        self._opened = context.storage.open_upload(job, request.upload)
        if self._reservation is None:
            size = next((n for n in (request.stored_size, request.size) if n is not None), 0)
            earlier = self._upload.earlier_bytes
            self._reservation = context.ledger.reserve(state, size, earlier, request.retain)
        good = state.good if request.delta else []
        if good and state.summaries[good[-1]].stored_bytes > _WORTH_A_DELTA:
            self._open_base(state)
        return None

    def _repeated_part(self, part: Part) -> StoreResult | None:
        job, run, request = self.transfer.job, self.transfer.run, self._request
        repeated = self._context.aside.first_answer(job, request.upload, run, request.label, part)
        self._closed = repeated is not None
        return repeated

    def _open_base(self, state: JobState) -> None:
        self._base_number = state.good[-1]
        parts = state.summaries[self._base_number].parts
        if not (parts is None if self._rank is None else self._rank < (parts or 0)):
            return
        if self._context.unreachable_bases.get((state.job, self._base_number)):
            return
        # A store must not depend on its predecessor.
        with suppress(NotFound, Damaged, Unavailable), self._reading_base():
            self._base = self._context.storage.open_checkpoint(
                state.job, self._base_number, self._rank
            )

    @contextmanager
    def _reading_base(self) -> Iterator[None]:
        """If the base is out of reach, the client's next try sends every block."""
        try:
            yield
        except Unavailable:
            self._context.unreachable_bases.put((self.transfer.job, self._base_number), True)
            raise

    def _put_down(self, keep: bool = True) -> None:
        base, upload, self._base, self._opened = self._base, self._opened, None, None
        try:
            if base is not None:
                base.close()
        finally:
            if upload is not None:
                upload.close(keep)

    def held_lists(self) -> list[Batches[bytes]]:
        """Manifest lines for the blocks that need not travel. Read each list to its end."""
        sources = [self._upload.resume()] if self._upload.earlier_bytes else []
        if self._base is not None:
            sources.append(self._checked_base_manifest())
        return [self._context.bulk.batches(lines, len, _MANIFEST_CHUNK) for lines in sources]

    def _checked_base_manifest(self) -> Iterator[bytes]:
        if self._base is None:
            return
        try:
            for _ in self._base.manifest():
                pass
        except Damaged as damage:
            self._mark_base(damage)
        else:
            yield from self._base.manifest()

    def _mark_base(self, damage: Damaged) -> None:
        # Not `found_damage`: if the mark cannot be written either, the disk is at fault, and may
        # recover with the checkpoint whole.
        with self._context.recorder.tolerating("marking a checkpoint as damaged"):
            self._context.set_damage(self.transfer.job, self._base_number, str(damage))

    async def room(self) -> None:
        """Call before each entry or block: waits for the disk, and for this store's turn."""
        while self._queue.full and not self._queue.failed:
            await self._batch_done.wait()
        if self.turn is not None and self.turn.queued:
            await self.turn.wait()

    def _on_batch(self) -> None:
        self._batch_done.set()
        self._batch_done = trio.Event()
        self.on_written()

    def add_entry(self, entry: Entry) -> None:
        self._end_file()
        self._manifest.add_entry(entry)
        self._path = entry.path
        self.transfer.files = self._manifest.files
        if entry.kind == FILE:
            size = None if entry.open_ended else entry.size
            self._put(partial(self._upload.begin_file, entry.path, size))
        elif entry.kind == FOLDER:
            self._put(partial(self._upload.add_folder, entry.path))

    async def add_data(self, block: memoryview, digest: bytes) -> None:
        """The caller has checked the digest. The block goes back to its pool, come what may."""
        try:
            offset = await self._add_stored(len(block), digest)
        except BaseException:
            self._context.pool.give(block)
            raise
        write = partial(self._upload.write, offset, block, digest)
        self._put(write, len(block), len(block), block)

    async def add_held(self, size: int, digest: bytes) -> None:
        offset = await self._add_stored(size, digest)
        self._put(partial(self._reuse, self._path, offset, size, digest), covers=size)

    def add_zeros(self, size: int, digest: bytes) -> None:
        if digest != zero_digest(size):
            raise failure("bad-digest", "a block of zeros has the wrong digest")
        offset = self._add_block(size, digest)
        self._put(partial(self._upload.write_zeros, offset, size), covers=size)

    def _reuse(self, path: bytes, offset: int, size: int, digest: bytes) -> None:
        try:
            with self._reading_base():
                self._upload.reuse(offset, size, digest, self._base)
        except Unavailable:
            raise
        except CheckpointError:
            # The client's word is not enough to condemn a checkpoint; its manifest is.
            try:
                if self._base is not None:
                    with self._reading_base():
                        verify_place(self._base, path, [offset])
            except Damaged as damage:
                self._mark_base(damage)
            raise

    async def _add_stored(self, size: int, digest: bytes) -> int:
        offset = self._add_block(size, digest)
        reservation = self._reservation
        assert reservation is not None
        if self._stored + size > reservation.size:
            grow = self._context.ledger.grow
            await self._context.control.run(grow, reservation, self._stored + size)
        self._stored += size
        reservation.written = max(reservation.written, self._stored)
        return offset

    def _add_block(self, size: int, digest: bytes) -> int:
        offset = self._manifest.add_block(size, digest)
        self.transfer.settled = self._manifest.size
        if self._request.size is not None and self._manifest.size > self._request.size:
            raise _wrong_total("bytes", self._request.size, self._manifest.size)
        return offset

    def _end_file(self) -> None:
        if (size := self._manifest.end_file()) is not None:
            self._put(partial(self._upload.end_file, size))
        if self._manifest.untaken >= _MANIFEST_CHUNK:
            lines = self._manifest.take()
            self._put(partial(self._upload.add_manifest, lines), len(lines))

    def _put(
        self,
        work: Callable[[], None],
        weight: int = 0,
        covers: int = 0,
        buffer: memoryview | None = None,
    ) -> None:
        try:
            self._queue.put(work, weight, covers, buffer)
        except OSError as error:
            raise server_failure(error) from error

    async def commit(self, files: int, size: int) -> StoreResult:
        """Returns when the checkpoint is durable and on record."""
        self._end_file()
        manifest = self._manifest
        for what, announced, arrived in (
            ("bytes", self._request.size, manifest.size),
            ("bytes", size, manifest.size),
            ("files", files, manifest.files),
        ):
            if announced not in (None, arrived):
                raise _wrong_total(what, announced, arrived)
        if self.turn is not None:
            # The link is free from here on, so the next store need not wait for our fsyncs.
            self.turn.leave()
        return await self._context.bulk.run(self._commit)

    def _commit(self) -> StoreResult:
        self._queue.drain()
        request, manifest, transfer = self._request, self._manifest, self.transfer
        summary = Summary(
            job=str(transfer.job),
            upload=request.upload,
            run=transfer.run or 0,
            time=time.time(),
            label=request.label,
            meta=request.meta,
            platform=transfer.caller.platform,
            require=request.require,
            files=manifest.files,
            bytes=manifest.size,
            stored_bytes=self._stored,
            entries_bytes=manifest.length,
            entries_digest=manifest.digest,
            retain=request.retain,
            parts=request.part.of if request.part else None,
        )
        self._upload.add_manifest(manifest.take() + encode_summary(summary))
        self._upload.seal()
        sealed = self._hand_over(summary)
        transfer.number, transfer.expected = sealed.number, manifest.size
        self.close(None)
        return sealed

    def _hand_over(self, summary: Summary) -> StoreResult:
        context, job, group = self._context, self.transfer.job, self._request.group
        if summary.parts is not None:
            group = group_of(summary.run, summary.label, summary.parts)
        if group is not None:
            return context.aside.put(job, group, self._rank, summary, self._upload)
        commit = partial(rules.commit, summary=summary, keep=context.settings.keep)
        state = context.update(job, commit, self._upload)
        number = state.number_of(summary.upload)
        assert number is not None
        bare = summary._replace(meta={}, platform={}, require={})
        context.commits.put((job, summary.upload), StoreResult(number, bare))
        return StoreResult(number, state.summaries[number])

    @property
    def closed(self) -> bool:
        return self._closed and self._reservation is None

    def close(self, error: BaseException | None) -> None:
        """Blocking. Lets go of everything, and puts the transfer on record once."""
        self.transfer.end(error)
        keep = self._request.resumable and self.transfer.outcome in _RESUMABLE
        try:
            self._queue.drain()
        except Exception as late:
            keep = keep and getattr(late, "code", None) in _RESUMABLE
        with self._context.recorder.tolerating("closing an upload"):
            self._put_down(keep)
        if self._reservation is not None:
            self._context.ledger.release(self._reservation)
            self._reservation = None
        if not self._closed:
            self._closed = True
            self._context.recorder.transfer(self.transfer)


def _wrong_total(what: str, announced: int | None, arrived: int) -> CheckpointError:
    return failure("bad-size", f"{announced} {what} were announced, but {arrived} arrived")
