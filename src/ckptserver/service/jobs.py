"""The operations on jobs that move no data. Each blocks, and checks who is asking."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import partial

from attrs import define

from ..config.settings import Settings
from ..model import job as rules
from ..model.errors import CheckpointError, Damaged, Invalid, NotFound
from ..model.fields import Fields
from ..model.job import JobState
from ..model.names import Job
from ..model.summary import Summary
from ..protocol import requests
from ..storage.interface import ReadFault, Storage, every_job
from ..storage.usage import Usage
from ..system.stalls import within
from .access import Caller, Identity
from .active import ActiveTransfers
from .reporting.overview import overview, with_activity
from .reporting.recorder import Recorder
from .reporting.tally import Tally, account_of, usage_view
from .reporting.timeline import runs_of
from .reporting.views import checkpoint_view, job_view
from .space import SpaceAccounts
from .states import JobStates
from .transfer.record import Transfer
from .transfer.reservations import Reservation
from .transfer.verify import verify_checkpoint

_LOOK_AGAIN_SECONDS = 1.0
_STATUS_SECONDS = 2.0
_MOST_STEPS = 30

Listing = Generator[Fields | int | None, None, None]
"""Yields items. Whatever else it yields only shows that the work goes on."""


@define
class Jobs:
    _settings: Settings
    _storage: Storage
    _states: JobStates
    _space: SpaceAccounts
    _active: ActiveTransfers
    _recorder: Recorder

    def start(self, caller: Caller, request: requests.Start) -> Fields:
        job = caller.job(request.job)
        self._settings.check_keep(request.keep)
        self._space.check_room_for(job)

        def start(state: JobState) -> JobState:
            state = rules.start(state, request.key, request.reopen, time.time(), request.after)
            return rules.set_keep(state, request.keep, self._settings.keep)

        before, after = self._states.update(job, start)
        run, resume_from = after.record.run, after.record.resume_from
        if run != before.record.run:
            self._record(caller, job, "start", run=run, resume_from=resume_from, **caller.platform)
        if after.record.retention.keep != before.record.retention.keep:
            self._record(caller, job, "keep", run=run, keep=request.keep)
        stored = max((n for n in after.good if after.summaries[n].run == run), default=None)
        return {"job": str(job), "number": run, "resume_from": resume_from, "stored": stored}

    def finish(self, caller: Caller, request: requests.Finish) -> Fields:
        job, run = caller.job(request.job), request.run
        self._space.check_room_for(job)
        finish = partial(rules.finish, run=run, now=time.time())
        before, after, dropped = self._states.update_and_tidy(job, finish)
        if before.record.finished is None:
            self._record(caller, job, "finish", run=after.record.run)
        return self._whole_view(after) | dropped

    def leave(self, caller: Caller, request: requests.Leave) -> Fields:
        """Only for the history: the run may still write."""
        detail = (request.detail or "")[:500]
        return self._note(caller, request, ending=request.ending, detail=detail or None)

    def overdue(self, caller: Caller, request: requests.Overdue) -> Fields:
        facts = {"cause": request.cause[:40], "detail": request.detail[:1000]}
        return self._note(caller, request, seconds=round(request.seconds, 3), **facts)

    def _note(
        self, caller: Caller, request: requests.Leave | requests.Overdue, **facts: object
    ) -> Fields:
        job, run = caller.job(request.job), request.run
        if not 0 < run <= self._storage.load(job).record.run:
            raise Invalid(f"run {run} of {job} was never started")
        self._record(caller, job, request.kind, run=run, **facts)
        return {}

    def reject(self, caller: Caller, request: requests.Reject) -> Fields:
        job, number, undo = caller.job(request.job), request.number, request.undo
        reject = partial(rules.reject, number=number, undo=undo, now=time.time())
        before, after = self._states.update(job, reject)
        if before.record.rejected != after.record.rejected:
            event = "unreject" if undo else "reject"
            self._record(caller, job, event, run=after.record.run, number=number)
        return checkpoint_view(after, number)

    def pin(self, caller: Caller, request: requests.Pin) -> Fields:
        job, name, number, run = caller.job(request.job), request.pin, request.number, request.run
        key = rules.pinning(request.key, request.kind, name, number)
        pin = partial(rules.pin, name=name, number=number, run=run, request=key, now=time.time())
        before, after = self._states.update(job, pin)
        number, previous = after.record.pinnings[key], before.pins.get(name)
        if before.pins != after.pins:
            facts = {"pin": name, "number": number, "previous": previous}
            self._record(caller, job, "pin", run=after.record.run, **facts)
        rules.check_exists(after, number)
        return checkpoint_view(after, number)

    def unpin(self, caller: Caller, request: requests.Unpin) -> Fields:
        job, name, run = caller.job(request.job), request.pin, request.run
        key = rules.pinning(request.key, request.kind, name)
        unpin = partial(rules.unpin, name=name, run=run, request=key, now=time.time())
        before, after = self._states.update(job, unpin)
        number = after.record.pinnings[key]
        if before.pins != after.pins:
            self._record(caller, job, "unpin", run=after.record.run, pin=name, number=number)
        return {"job": str(job), "number": number}

    def remove(self, caller: Caller, request: requests.Remove) -> Fields:
        job, number, removal = caller.job(request.job), request.number, request.key
        remove = partial(rules.remove, number=number, removal=removal, now=time.time())
        before, _ = self._states.update(job, remove)
        if before.record.removal != removal:
            self._record(caller, job, "remove", run=before.record.run, number=number)
        return {"job": str(job)}

    def remove_empty(self, caller: Caller, request: requests.RemoveEmpty) -> Fields:
        """A client that looked first and then removed the job could take a new checkpoint too."""
        job = caller.job(request.job)
        state = self._states.load(job)
        rules.check_readable(state)
        unused = state.exists and not state.checkpoints and not self._active.in_use(job)
        if removed := unused and self.remove_unchanged(state):
            self._record(caller, job, "remove", run=state.record.run, number=None)
        return {"job": str(job), "removed": removed}

    def state(self, caller: Caller, job: str | Job) -> JobState:
        return self._states.load(caller.job(job))

    def check_storable(self, transfer: Transfer, size: int) -> int:
        """Raises if such a store would be refused now, and otherwise gives its run."""
        run = rules.writing_run(self.state(transfer.caller, transfer.job), None)
        self._space.reserve(reservation := Reservation(transfer), Usage(size))
        self._space.release(reservation)
        return run

    def find_pending(self, caller: Caller, job: Job, group: str) -> Summary | None:
        return self._states.find_pending(caller.job(job), group)

    def commit_pending(self, caller: Caller, job: Job, group: str) -> int | None:
        with self._states.pending(caller.job(job)) as pending:
            number, summary, *_ = pending.commit(self._states.load(job), group)
        self._record(caller, job, "commit", run=summary.run, number=number)
        return number

    def drop_pending(self, caller: Caller, job: Job, group: str) -> bool:
        with self._states.pending(caller.job(job)) as pending:
            return pending.drop(self._states.load(job), group)

    def record_import(self, transfer: Transfer) -> None:
        facts = {"run": transfer.run, "number": transfer.number}
        self._recorder.event(transfer.job, "import", facts)

    def _record(self, caller: Caller, job: Job, event: str, /, **facts: object) -> None:
        who = {"user": caller.identity.owner, "peer": caller.address}
        self._recorder.event(job, event, who | facts)

    def checkpoints(self, caller: Caller, request: requests.List) -> Listing:
        state = self.state(caller, request.job)
        rules.check_exists(state)
        yield from (checkpoint_view(state, number) for number in state.checkpoints)

    def runs(self, caller: Caller, request: requests.History) -> Listing:
        """A removed or a damaged job has a history too, and it may tell why."""
        job = caller.job(request.job)
        if not (state := self._storage.load(job)).known:
            raise NotFound(f"{job} has no history: the server has no such job")
        yield from runs_of(self._storage.history(job), state.record.run)

    def visible(self, identity: Identity) -> Iterator[JobState]:
        if identity.admin:
            states = every_job(self._storage)
        elif identity.job is None:
            states = self._storage.jobs(identity.owner)
        else:
            states = iter([self._storage.load(Job(identity.owner, identity.job))])
        yield from (state for state in states if state.exists)

    def overview(self, caller: Caller, request: requests.Jobs) -> Listing:
        yield from overview(self._storage, caller.identity, request, self._view)

    def _whole_view(self, state: JobState) -> Fields:
        return next(with_activity(self._storage, [state], self._view))

    def _view(self, state: JobState) -> Fields:
        steps = {"pending": self.steps_of(state)}  # first, since that brings its size up to date
        return job_view(state) | usage_view(account_of(self._space, state)) | steps

    def steps_of(self, state: JobState) -> list[Fields]:
        """The oldest of those whose parts wait."""
        return self._states.pending_steps(state)

    def pending_steps(self, caller: Caller, name: str | None) -> Fields:
        """For a status, which must come at once however many jobs there are, and in an outage."""
        job, until = name and caller.job(name), time.monotonic() + _STATUS_SECONDS
        steps: list[Fields] = []

        def look() -> bool:
            for state in [self._states.load(job)] if job else self.visible(caller.identity):
                if len(steps) >= _MOST_STEPS or time.monotonic() > until:
                    return False
                steps.extend(self.steps_of(state))
            return True

        complete = False
        with suppress(OSError, CheckpointError):
            complete = within(_STATUS_SECONDS, look)
        return {"pending": steps.copy(), "pending_complete": complete}

    def owners(self, caller: Caller, request: requests.Owners) -> Listing:
        """Each owner's totals."""
        tally, quota_of = Tally(self._storage, self._space, caller.identity), self._space.quotas.of
        for state in self.visible(caller.identity):
            tally.add(state)
            yield None
        yield from (each | {"quota": quota_of(each["owner"])} for each in tally.owners())

    def remove_idle(self, caller: Caller, request: requests.RemoveIdle) -> Listing:
        """Yields each job that goes, and None for each that stays."""
        for state in self.visible(caller.identity):
            goes = self.unused_since(state, self._recorder.clock.ago(request.idle))
            view = self._whole_view(state) if goes else None
            if goes and not request.dry_run and (goes := self.remove_unchanged(state)):
                self._record(caller, state.job, "remove", run=state.record.run, idle=request.idle)
            yield view if goes else None

    def unused_since(self, state: JobState, moment: float) -> bool:
        if state.unreadable or state.changed > moment or self._active.in_use(state.job):
            return False
        history = self._storage.history(state.job)
        uses = (event.get("time") for event in history if event.get("event") != "damage")
        return all(used <= moment for used in uses if isinstance(used, int | float))

    def remove_unchanged(self, seen: JobState) -> bool:
        """Remove a job, unless something has happened to it since it was `seen`."""

        def remove(state: JobState) -> JobState:
            unchanged = state == seen
            return (
                rules.remove(state, None, f"run {seen.record.run}", time.time())
                if unchanged
                else state
            )

        before, after = self._states.update(seen.job, remove)
        return before.exists and not after.exists

    def verify(self, caller: Caller, request: requests.Verify) -> Listing:
        """Yields the size of each block read, and each checkpoint's view once it is checked."""
        job, number = caller.job(request.job), request.number
        state = self._states.load(job)
        rules.check_exists(state, number)
        for each in state.checkpoints if number is None else [number]:
            io_error = yield from self.examine(job, each)
            if each in (state := self._storage.load(job)).checkpoints:
                cause = {"io_error": io_error} if state.damage(each) else {}
                yield checkpoint_view(state, each) | cause

    def examine(self, job: Job, number: int) -> Generator[int, None, bool]:
        """Read a whole checkpoint, and set or clear its mark by what is found.

        Returns whether an I/O error ended the reading.
        """
        damage, io_error, looked = None, False, time.monotonic()
        try:
            with closing(verify_checkpoint(self._storage, job, number)) as steps:
                for size in steps:
                    yield size
                    # A pruned checkpoint keeps its room for as long as anyone reads it.
                    if time.monotonic() - looked >= _LOOK_AGAIN_SECONDS:
                        if number not in self._storage.load(job).checkpoints:
                            return False
                        looked = time.monotonic()
        except NotFound:
            return False
        except Damaged as error:
            damage, io_error = str(error), isinstance(error, ReadFault)
        if self._storage.load(job).record.damaged.get(number) != damage:
            self._states.set_damage(job, number, damage)
        return io_error
