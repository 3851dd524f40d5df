"""A copy to another job: a restore that feeds a store, or one store for each part.

A copy is a run of its own. That fences whatever else writes to the job, and keeps the parts of two
copies apart.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from typing import NamedTuple

from attrs import define

from ...model import job as rules
from ...model.errors import CheckpointError, Invalid
from ...model.fields import Fields
from ...model.job import JobState
from ...model.names import Job, plural
from ...model.runs.copies import copied_meta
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
from .feed import Feed
from .outgoing import Outgoing
from .record import RESTORE, STORE, Transfer
from .reservations import Reservation

_KEY_PREFIX = "copy-"


class Door(NamedTuple):
    """What a front door gives a copy."""

    writer: Caller
    reader: Caller
    """The same, unless the client has shown another token for the source."""
    transfer: Callable[[Store], AbstractAsyncContextManager[Transfer]]
    report: Callable[[Fields], Awaitable[None]]
    """Tells the client how far it is. It raises once the client has gone."""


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
            feed = Feed(source, whole.bytes, door.report)
            await feed.report()  # so that a retry asks for this very checkpoint
            run = await self._lane.run(self._begin, door.writer, job, request, source)
            try:
                await door.report({"number": number, "done": 0, "total": whole.bytes, "run": run})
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
        self, door: Door, request: Copy, run: int, part: int | None, source: Outgoing, feed: Feed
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
        # A reader leaves no trace in a job, and the TransferLog names the source anyway.
        facts = {"number": source.grant.number, "target": answer["job"]}
        if door.reader.identity.may_change(job := source.transfer.job):
            self._note(door.writer, job, "copy", None, **facts)

    def _note(self, caller: Caller, job: Job, event: str, run: int | None, **facts: object) -> None:
        who = {"user": caller.identity.owner, "peer": caller.address}
        self._recorder.event(job, event, {"run": run, **who, **facts})
