"""A copy to another job: a restore that feeds a store, or one store for each part.

A copy is a run of its own. That fences whatever else writes to the job, and keeps the parts of two
copies apart.
"""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from itertools import groupby
from typing import NamedTuple

from attrs import define

from ...model import job as rules
from ...model.blocks import BLOCK_SIZE, block_count, digest_of, zero_digest
from ...model.copies import copied_meta
from ...model.errors import CheckpointError, Invalid, failure
from ...model.fields import Fields
from ...model.job import JobState
from ...model.names import Job, plural
from ...model.tree import Entry
from ...protocol.requests import Copy, Restore, Start, Store
from ...storage.usage import checkpoints_usage
from ..access import Caller
from ..jobs import Jobs
from ..reporting.recorder import Recorder
from ..restores import Restores
from ..space import SpaceAccounts
from ..states import JobStates
from ..stores import Stores
from ..threads import Lane
from .incoming import Incoming
from .outgoing import Outgoing, Range
from .record import RESTORE, STORE, Transfer
from .reservations import Reservation

_KEY_PREFIX = "copy-"
_REPORT_SECONDS = 0.1
_BATCH_BYTES = 4 * BLOCK_SIZE
_ENTRY_WEIGHT = 4 << 10


class Door(NamedTuple):
    """What a front door gives a copy."""

    writer: Caller
    reader: Caller
    """The same, unless the client has shown another token for the source."""
    transfer: Callable[[Store], AbstractAsyncContextManager[Transfer]]
    report: Callable[[Fields], Awaitable[None]]
    """Tells the client how far it is. It raises once the client has gone."""


class _Block(NamedTuple):
    size: int
    digest: bytes
    data: bytes | None
    """None for zeros."""


def _contents(source: Outgoing) -> Iterator[Entry | _Block]:
    """Blocking. Each entry, and after a file its checked blocks."""
    for entry in source.entries():
        yield entry
        blocks = ((index, *entry.block(index)) for index in range(block_count(entry.size)))
        for are_zeros, alike in groupby(blocks, lambda each: each[2] == zero_digest(each[1])):
            if are_zeros:
                yield from (_Block(size, digest, None) for _, size, digest in alike)
                continue
            run = [*alike]
            where = Range(entry.path, run[0][0] * BLOCK_SIZE, sum(size for _, size, _ in run))
            pieces = source.pieces([where], spans=False)
            for (index, size, digest), piece in zip(run, pieces, strict=True):
                if not isinstance(piece, bytes) or digest_of(piece) != digest:
                    misread = failure("bad-digest", "the server misread a block of the source")
                    source.examine(Range(entry.path, index * BLOCK_SIZE, size), misread)
                yield _Block(size, digest, piece)


def _weight(item: Entry | _Block) -> int:
    return _ENTRY_WEIGHT + (item.size if isinstance(item, _Block) and item.data else 0)


async def _fill(data: bytes, block: memoryview) -> int:
    block[:] = data
    return len(data)


@define
class _Feed:
    """Gives the source's parts to their stores."""

    _source: Outgoing
    _total: int
    _report: Callable[[Fields], Awaitable[None]]
    done: int = 0
    _report_at: float = 0.0

    async def report(self) -> None:
        if time.monotonic() >= self._report_at:
            self._report_at = time.monotonic() + _REPORT_SECONDS
            number = self._source.grant.number
            await self._report({"number": number, "done": self.done, "total": self._total})

    async def receive(self, incoming: Incoming) -> None:
        source = self._source
        for held in incoming.held_lists():  # a killed server's upload must be gone through
            async for _ in held:
                pass
        async for batch in source.lane.batches(_contents(source), _weight, _BATCH_BYTES):
            for item in batch:
                await incoming.room()
                if isinstance(item, Entry):
                    incoming.add_entry(item._replace(digests=b""))
                    continue
                if item.data is None:
                    incoming.add_zeros(item.size, item.digest)
                else:
                    await incoming.add_data(item.size, partial(_fill, item.data), item.digest)
                self.done += item.size
            await self.report()
        incoming.end(source.summary.files, source.summary.bytes)


def _check_free(state: JobState, request: Copy) -> None:
    """A killed run says nothing, so any job that has been started may still be running."""
    keys = state.record.keys
    is_unused = request.run is not None or (keys and keys[-1].startswith(_KEY_PREFIX))
    if state.exists and not request.force and (state.checkpoints or not is_unused):
        has = plural(len(state.checkpoints), "checkpoint")
        raise Invalid(
            f"{state.job} exists already, with {has}; copy to a new job, or give --force to make "
            "the copy its newest checkpoint, which stops any run of it"
        )


@define
class Copies:
    _states: JobStates
    _jobs: Jobs
    _space: SpaceAccounts
    _stores: Stores
    _restores: Restores
    _recorder: Recorder
    _lane: Lane

    async def copy(self, door: Door, request: Copy) -> Fields:
        """Returns when the copy is durable."""
        job, source_job = door.writer.job(request.job), door.reader.job(request.source)
        if answer := await self._lane.run(self._first_answer, job, request):
            return answer
        async with AsyncExitStack() as stack:
            source = await self._open(stack, door.reader, source_job, request)
            number, state, warnings = source.grant
            whole = state.summaries[number := number or 0]
            feed = _Feed(source, whole.bytes, door.report)
            await feed.report()  # so that a retry asks for this very checkpoint
            run = await self._lane.run(self._begin, door.writer, job, request, source)
            try:
                for part in range(whole.parts) if whole.parts else [None]:
                    if part:
                        await source.lane.run(source.open_part, part)
                    await self._store(door, request, run, part, source, feed)
            except CheckpointError as error:
                if request.run is None and not error.retry:
                    ending = {"ending": "failed", "detail": f"the copy failed: {error}"[:500]}
                    await self._lane.run(
                        partial(self._note, door.writer, job, "leave", run, **ending)
                    )
                raise
            source.confirm()
        answer = await self._lane.run(self._first_answer, job, request)
        if answer is None:
            raise CheckpointError(f"the copy was made, but {job} has lost it to a removal since")
        await self._lane.run(self._end, door, request, source, answer)
        return answer | ({"warnings": warnings} if warnings else {})

    def _first_answer(self, job: Job, request: Copy) -> Fields | None:
        """Its source may be gone by the time of a retry."""
        for number, summary in self._states.load(job).summaries.items():
            if summary.upload.rpartition("-")[0] == request.key:
                self._states.update(job, lambda same: same)  # so that it is surely durable
                facts = {
                    name: getattr(summary, name) for name in ("run", "label", "files", "bytes")
                }
                return {"job": str(job), "number": number, **facts}
        return None

    async def _open(
        self, stack: AsyncExitStack, reader: Caller, job: Job, request: Copy
    ) -> Outgoing:
        async def attempt(part: int | None) -> Outgoing:
            wanted = Restore(job=str(job), number=request.number, pin=request.pin, part=part)
            transfer = Transfer(RESTORE, job, reader, on_record=False)
            return await stack.enter_async_context(self._restores.restore(transfer, wanted))

        try:
            return await attempt(None)
        except Invalid:  # it is in parts
            return await attempt(0)

    def _begin(self, writer: Caller, job: Job, request: Copy, source: Outgoing) -> int:
        """Gives the run. What is bound to fail does so before it fences another."""
        state, key = self._states.load(job), _KEY_PREFIX + request.key
        rules.check_readable(state)
        if key not in state.record.keys:
            _check_free(state, request)
        if request.run is not None:
            return request.run
        if key not in state.record.keys:
            whole = source.grant.state.summaries[source.grant.number or 0]
            reservation = Reservation(Transfer(STORE, job, writer))
            try:
                self._space.reserve(reservation, checkpoints_usage([whole]))
            finally:
                self._space.release(reservation)
        start = Start(job=str(job), key=key, reopen=request.force, after=state.record.run)
        return int(self._jobs.start(writer, start)["number"])

    async def _store(
        self, door: Door, request: Copy, run: int, part: int | None, source: Outgoing, feed: _Feed
    ) -> None:
        summary, job, number = source.summary, str(source.transfer.job), source.grant.number or 0
        store = Store(
            job=request.job,
            upload=f"{request.key}-{part or 0}",
            run=run,
            label=summary.label,
            part=part,
            parts=summary.parts,
            meta=copied_meta(summary.meta, job, number, request.meta),
            require=summary.require,
            size=summary.bytes,
            stored_size=summary.stored_bytes,
        )
        done = feed.done
        async with door.transfer(store) as transfer:
            transfer.resumable, transfer.made_on = False, dict(summary.platform)
            transfer.notes |= {"source": job, "source_number": number}
            await self._stores.store(transfer, store, feed.receive)
        feed.done = done + summary.bytes  # an earlier try may have stored it

    def _end(self, door: Door, request: Copy, source: Outgoing, answer: Fields) -> None:
        if request.run is None:
            job = door.writer.job(request.job)
            self._note(door.writer, job, "leave", answer["run"], ending="copied")
        facts = {"number": source.grant.number, "target": answer["job"]}
        self._note(door.writer, source.transfer.job, "copy", None, **facts)

    def _note(self, caller: Caller, job: Job, event: str, run: int | None, **facts: object) -> None:
        who = {"user": caller.identity.owner, "peer": caller.address}
        self._recorder.event(job, event, {"run": run, **who, **facts})
