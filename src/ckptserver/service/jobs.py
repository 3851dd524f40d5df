"""The operations on jobs that move no data. Each blocks, and checks who is asking."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial

from ..model import job as rules
from ..model.errors import Damaged, Invalid, NotFound
from ..model.fields import Fields
from ..model.job import JobState
from ..model.names import Job
from ..model.summary import Summary
from ..storage.interface import ReadFault
from .access import Caller, Identity
from .context import Context
from .reporting.timeline import runs_of
from .reporting.views import checkpoint_view, job_view
from .transfer.verify import verify_checkpoint

_LOOK_AGAIN_SECONDS = 1.0


class Jobs:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._storage = context.storage

    def start(self, caller: Caller, job: Job, key: str, reopen: bool) -> Fields:
        caller.identity.check(job)
        start = partial(rules.start, key=key, reopen=reopen, now=time.time())
        before, after = self._context.change(job, start)
        run, resume_from = after.record.run, after.record.resume_from
        if run != before.record.run:
            self._record(caller, job, "start", run=run, resume_from=resume_from, **caller.platform)
        stored = max((n for n in after.good if after.summaries[n].run == run), default=None)
        return {"job": str(job), "number": run, "resume_from": resume_from, "stored": stored}

    def finish(self, caller: Caller, job: Job, run: int | None) -> Fields:
        caller.identity.check(job)
        before, after = self._context.change(job, partial(rules.finish, run=run, now=time.time()))
        if before.record.finished is None:
            self._record(caller, job, "finish", run=after.record.run)
        return job_view(after)

    def leave(self, caller: Caller, job: Job, run: int, ending: str, detail: str | None) -> Fields:
        """Only for the history: the run may still write."""
        caller.identity.check(job)
        if not 0 < run <= self._storage.load(job).record.run:
            raise Invalid(f"run {run} of {job} was never started")
        self._record(caller, job, "leave", run=run, ending=ending, detail=detail)
        return {}

    def reject(self, caller: Caller, job: Job, number: int, undo: bool) -> Fields:
        caller.identity.check(job)
        reject = partial(rules.reject, number=number, undo=undo, now=time.time())
        before, after = self._context.change(job, reject)
        if before.record.rejected != after.record.rejected:
            event = "unreject" if undo else "reject"
            self._record(caller, job, event, run=after.record.run, number=number)
        return checkpoint_view(after, number)

    def remove(self, caller: Caller, job: Job, number: int | None, removal: str) -> Fields:
        caller.identity.check(job)
        remove = partial(rules.remove, number=number, removal=removal, now=time.time())
        before, _ = self._context.change(job, remove)
        if before.record.removal != removal:
            self._record(caller, job, "remove", run=before.record.run, number=number)
        return {"job": str(job)}

    def remove_empty(self, caller: Caller, job: Job) -> Fields:
        """A client that looked first and then removed the job could take a new checkpoint too."""
        caller.identity.check(job)
        state = self._context.load(job)
        rules.check_readable(state)
        unused = state.exists and not state.checkpoints and not self.in_use(job)
        if removed := unused and self.remove_unchanged(state):
            self._record(caller, job, "remove", run=state.record.run, number=None)
        return {"job": str(job), "removed": removed}

    def find_pending(self, caller: Caller, job: Job, group: str) -> Summary | None:
        caller.identity.check(job)
        return self._context.aside.find(job, group)

    def commit_pending(self, caller: Caller, job: Job, group: str) -> int:
        caller.identity.check(job)
        number, summary = self._context.aside.commit(job, group)
        assert number is not None
        self._record(caller, job, "commit", run=summary.run, number=number)
        return number

    def drop_pending(self, caller: Caller, job: Job, group: str) -> bool:
        caller.identity.check(job)
        return self._context.aside.drop(job, group)

    def _record(self, caller: Caller, job: Job, event: str, /, **facts: object) -> None:
        who = {"user": caller.identity.owner, "peer": caller.address}
        self._context.recorder.event(job, event, who | facts)

    def checkpoints(self, caller: Caller, job: Job) -> Iterator[Fields]:
        caller.identity.check(job)
        state = self._context.load(job)
        rules.check_exists(state)
        yield from (checkpoint_view(state, number) for number in state.checkpoints)

    def runs(self, caller: Caller, job: Job) -> Iterator[Fields]:
        """A removed or a damaged job has a history too, and it may tell why."""
        caller.identity.check(job)
        if not (state := self._storage.load(job)).known:
            raise NotFound(f"{job} has no history: the server has no such job")
        yield from runs_of(self._storage.history(job), state.record.run)

    def visible(self, identity: Identity) -> Iterator[JobState]:
        if identity.job is not None and not identity.admin:
            states: Iterator[JobState] = iter(
                [self._storage.load(Job(identity.owner, identity.job))]
            )
        else:
            owners = self._storage.owners() if identity.admin else [identity.owner]
            states = (state for owner in owners for state in self._storage.jobs(owner))
        yield from (state for state in states if state.exists)

    def owners(self, caller: Caller) -> Iterator[Fields | None]:
        """Each owner's totals. Yields None for each job on the way, as a sign of life."""
        totals: dict[str, Fields] = {}
        for state in self.visible(caller.identity):
            owner, quota = state.job.owner, self._context.settings.quota
            empty = {"owner": owner, "jobs": 0, "checkpoints": 0, "bytes": 0, "quota": quota}
            total = totals.setdefault(owner, empty)
            total["jobs"] += 1
            total["checkpoints"] += len(state.checkpoints)
            total["bytes"] += state.stored_bytes
            yield None
        yield from totals.values()

    def remove_idle(self, caller: Caller, idle: float, dry_run: bool) -> Iterator[Fields | None]:
        """Yields each job that goes, and None for each that stays."""
        for state in self.visible(caller.identity):
            goes = self.unused_since(state, time.time() - idle)
            if goes and not dry_run and (goes := self.remove_unchanged(state)):
                self._record(caller, state.job, "remove", run=state.record.run, idle=idle)
            yield job_view(state) if goes else None

    def unused_since(self, state: JobState, moment: float) -> bool:
        if state.unreadable or state.changed > moment or self.in_use(state.job):
            return False
        history = self._storage.history(state.job)
        uses = (event.get("time") for event in history if event.get("event") != "damage")
        return all(used <= moment for used in uses if isinstance(used, int | float))

    def in_use(self, job: Job) -> bool:
        return any(transfer.job == job for transfer in list(self._context.transfers))

    def remove_unchanged(self, seen: JobState) -> bool:
        """Remove a job, unless something has happened to it since it was `seen`."""

        def remove(state: JobState) -> JobState:
            unchanged = state == seen
            return (
                rules.remove(state, None, f"run {seen.record.run}", time.time())
                if unchanged
                else state
            )

        before, after = self._context.change(seen.job, remove)
        return before.exists and not after.exists

    def verify(
        self, caller: Caller, job: Job, number: int | None
    ) -> Generator[Fields | int, None, None]:
        """Yields the size of each block read, and each checkpoint's view once it is checked."""
        caller.identity.check(job)
        state = self._context.load(job)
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
            self._context.set_damage(job, number, damage)
        return io_error
