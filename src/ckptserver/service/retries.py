"""Whether a store repeats an earlier one, and what follows if it does.

A client whose connection breaks sends the same upload id again. The earlier try is then in one of
three states. If it is still open, the retry displaces it. If it broke off, the retry stays in its
run. If it was sealed, the retry gets the first answer and stores nothing. A store that has the
same id and asks for something else is refused, since that answer would be false.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio
from attrs import define, field

from ..model import job as rules
from ..model.errors import Superseded
from ..model.job import JobState
from ..model.names import Job
from ..model.parts import group_name
from ..model.summary import Summary
from ..protocol.requests import Store
from ..storage.interface import Storage
from .pending import PendingUploads, StoreResult
from .recent import Recent
from .states import JobStates
from .threads import Lane
from .transfer.record import OK, Ended, Transfer


def _terms(store: Store | Summary) -> int:
    """What a retry must state again. A hash, since the metadata may be long."""
    pairs = (frozenset(each.items()) for each in (store.meta, store.require))
    return hash((store.label, store.parts, store.retain, store.pins, store.keep, *pairs))


def _check_same(request: Store, first: Summary, first_terms: int) -> None:
    stated = request.run in (None, first.run) and request.size in (None, first.bytes)
    if not stated or _terms(request) != first_terms:
        raise rules.reused_id("upload id", f"a store of {first.job} that has ended")


@define(eq=False)
class Writer:
    """The one store that may write an upload, or a part of a step."""

    request: Store
    scope: trio.CancelScope = field(factory=trio.CancelScope)
    ended: trio.Event = field(factory=trio.Event)
    displaced_by: set[str] = field(factory=set)

    @contextmanager
    def until_displaced(self) -> Iterator[None]:
        with self.scope:
            yield
        if self.scope.cancelled_caught:
            if self.request.upload in self.displaced_by:
                raise Ended("displaced")
            # Its client may be alive, and must not take the place back by retrying.
            raise Superseded(f"a newer store of part {self.request.part} has replaced this one")


@define
class Retries:
    _storage: Storage
    _states: JobStates
    _pending: PendingUploads
    _lane: Lane
    _writers: dict[tuple[Job, str], Writer] = field(factory=dict)
    _broken_runs: Recent[tuple[Job, str], int | None] = field(factory=lambda: Recent(16384))
    """A client may not have heard which run it is in."""
    _answers: Recent[tuple[Job, str], tuple[StoreResult, int]] = field(factory=lambda: Recent(4096))
    """Pruning may take a checkpoint out of the job's state before its client has the answer."""

    @asynccontextmanager
    async def sole_writer(self, transfer: Transfer, request: Store) -> AsyncIterator[Writer]:
        key = upload = transfer.job, request.upload
        if request.part is not None:
            if (run := request.run) is None:
                run = (await self._lane.run(self._states.load, transfer.job)).record.run
            key = transfer.job, f"{group_name(run, request.label, request.parts)}/{request.part}"
        while earlier := self._writers.get(key):
            first = earlier.request
            same = (_terms(first), first.size) == (_terms(request), request.size)
            same_run = first.run == request.run or None in (first.run, request.run)
            if first.upload == request.upload and not (same and same_run):
                raise rules.reused_id("upload id", f"a store of {transfer.job} that is under way")
            earlier.displaced_by.add(request.upload)
            earlier.scope.cancel()
            await earlier.ended.wait()
        self._writers[key] = writer = Writer(request)
        if request.run is None and (earlier_run := self._broken_runs.get(upload)) is not None:
            transfer.run = earlier_run
        try:
            yield writer
        finally:
            del self._writers[key]
            if transfer.outcome != OK and request.run is None:
                self._broken_runs.put(upload, transfer.run)
            writer.ended.set()

    def remember(self, job: Job, result: StoreResult) -> None:
        bare = result.summary._replace(meta={}, platform={}, require={})
        self._answers.put(
            (job, bare.upload), (StoreResult(result.number, bare), _terms(result.summary))
        )

    def first_answer(self, state: JobState, run: int | None, request: Store) -> StoreResult | None:
        """Blocking. What this upload was told before, if it has been sealed."""
        if remembered := self._answers.get((state.job, request.upload)):
            _check_same(request, remembered[0].summary, remembered[1])
            return remembered[0]
        if request.part is not None:
            if (result := self._pending.committed(state, request, request.part)) is None:
                if (number := state.number_of(request.upload)) is not None:
                    raise rules.reused_id("upload id", f"checkpoint {number} of {state.job}")
                return self._pending_part(state, run, request, request.part)
        elif (number := state.number_of(request.upload)) is not None:
            result = StoreResult(number, state.summaries[number])
        else:
            return None
        _check_same(request, result.summary, _terms(result.summary))
        self._states.update(state.job, lambda same: same)  # so that it is surely durable
        return result

    def _pending_part(
        self, state: JobState, run: int | None, request: Store, part: int
    ) -> StoreResult | None:
        name = group_name(rules.writing_run(state, run), request.label, request.parts)
        first = self._storage.pending.find(state, name, part)
        if first is None or first.upload != request.upload:
            return None
        _check_same(request, first, _terms(first))
        with self._states.pending(state.job) as pending:
            return pending.complete(self._states.load(state.job), name, part, first)
