"""Reading and changing jobs. Every change goes through here, so that what follows from it does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from attrs import define, field

from ..model import job as rules
from ..model.errors import CheckpointError, Damaged
from ..model.fields import Fields
from ..model.job import JobState
from ..model.names import Job
from ..model.summary import Summary
from ..storage.interface import CommitRule, Storage, Transition, Upload
from ..system.stalls import within
from .pending import PendingUploads, StoreResult
from .reporting.recorder import Recorder
from .space import SpaceAccounts
from .transfer.record import Transfer

_MARK_SECONDS = 3.0


@define
class JobStates:
    """Its methods block."""

    _storage: Storage
    _pending: PendingUploads
    _space: SpaceAccounts
    _recorder: Recorder
    _commit_rule: CommitRule
    _unwritten_damage: dict[tuple[Job, int], str] = field(factory=dict)
    _joining: set[Transfer] = field(factory=set)

    @contextmanager
    def joining(self, transfer: Transfer) -> Iterator[None]:
        """A store that names no run stays in this one, even if a `start` overtakes it."""
        self._joining.add(transfer)
        try:
            yield
        finally:
            self._joining.remove(transfer)

    def load(self, job: Job) -> JobState:
        return self._marked(self._storage.load(job))

    def update(
        self, job: Job, transition: Transition, upload: Upload | None = None
    ) -> tuple[JobState, JobState]:
        """Gives the state before and after."""
        return self.update_and_tidy(job, transition, upload)[:2]

    def update_and_tidy(
        self, job: Job, transition: Transition, upload: Upload | None = None
    ) -> tuple[JobState, JobState, Fields]:
        """Also tells of the pending steps that were dropped, since their run has ended."""
        seen: list[JobState] = []

        def watched(state: JobState) -> JobState:
            seen.append(self._marked(state))
            if (new := transition(seen[-1])).record.run > state.record.run:
                for each in self._joining.copy():
                    if each.job == job and each.run is None:
                        each.run = state.record.run
            return new

        after = self._storage.update(job, watched, upload)
        dropped: Fields = {}
        with self._recorder.tolerating("dropping the parts of an earlier run"):
            dropped["pending"], dropped["warnings"] = self._pending.tidy(seen[-1], after)
        self._space.refresh(job)
        return seen[-1], after, dropped

    @contextmanager
    def pending(self, job: Job) -> Iterator[PendingUploads]:
        """For changing a job's pending uploads, which take space too."""
        try:
            yield self._pending
        finally:
            self._space.refresh(job)

    def find_pending(self, job: Job, group: str) -> Summary | None:
        return self._storage.pending.find(self.load(job), group)

    def pending_steps(self, state: JobState) -> list[Fields]:
        return self._pending.views(state)

    def expire_pending(self, state: JobState, before: float) -> int:
        if dropped := self._pending.expire(state, before):
            self._space.refresh(state.job)
        return dropped

    def commit(
        self,
        job: Job,
        summary: Summary,
        upload: Upload,
        part: int | None,
        group: str | None,
        check: Callable[[JobState], None],
    ) -> StoreResult:
        """Make a sealed upload a checkpoint. A part, or one with a `group`, is pending first.

        `check` is given the job's state just before, and may raise.
        """

        def commit(old: JobState) -> JobState:
            check(old)
            return self._commit_rule(old, summary)

        if part is not None or group is not None:
            with self.pending(job) as pending:
                return pending.put(job, group, part, summary, upload, check)
        before, after = self.update(job, commit, upload)
        if (number := after.number_of(summary.upload)) is not None:
            self._recorder.retention(before, after, number)
        return StoreResult(number, summary)

    def set_damage(self, job: Job, number: int, damage: str | None) -> None:
        """Mark a checkpoint as damaged, or clear its mark."""
        self._unwritten_damage.pop((job, number), None)
        before, after = self.update(job, lambda state: rules.set_damage(state, number, damage))
        if number in after.record.damaged and number not in before.record.damaged:
            self._recorder.event(job, "damage", {"number": number, "detail": damage})

    def found_damage(self, job: Job, number: int, damage: Damaged) -> None:
        """Like `set_damage`, and a restore falls back even if the disk is read-only or frozen."""
        with self._recorder.tolerating("marking a checkpoint as damaged"):
            try:
                within(_MARK_SECONDS, partial(self.set_damage, job, number, str(damage)))
            except (OSError, CheckpointError):
                self._unwritten_damage[job, number] = str(damage)
                raise

    def _marked(self, state: JobState) -> JobState:
        for number in state.checkpoints if self._unwritten_damage else ():
            if damage := self._unwritten_damage.get((state.job, number)):
                state = rules.set_damage(state, number, damage)
        return state
