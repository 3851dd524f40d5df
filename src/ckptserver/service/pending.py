"""Sealed uploads that wait for their commit: for the other parts, or for a word from the client.

The storage keeps the groups. Decided here are when one commits, when one goes, and who is told.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from types import MappingProxyType
from typing import NamedTuple

from attrs import define, field

from ..config.quotas import Quotas
from ..model import job as rules
from ..model.errors import Damaged, Finished, NotFound, Superseded
from ..model.fields import Fields
from ..model.job import JobState
from ..model.limits import MAX_PENDING_STEPS
from ..model.names import Job
from ..model.parts import Group, group_name, least_promising, named, overtaken
from ..model.summary import Summary
from ..protocol.requests import Store
from ..storage.arrivals import Arrivals
from ..storage.interface import CommitRule, Storage, Upload
from ..storage.usage import NOTHING, Usage
from .recent import Recent
from .reporting.recorder import Recorder
from .reporting.views import dropped_warning, step_view, waiting_warning

SHARED_USAGE_SECONDS = 60.0
"""Other servers change a bucket too, so what was read of an owner's use goes out of date."""
_STEPS_SHOWN = 10
# Ranks need no barrier, so one may well be a step ahead of another for a while.
_PATIENCE_SECONDS = 60.0


class StoreResult(NamedTuple):
    """The answer to a store. It has no number while it is pending."""

    number: int | None
    summary: Summary
    warnings: Sequence[str] = ()
    step: Mapping[str, int] = MappingProxyType({})
    """How many parts of its step have `arrived`, and their `step_bytes`."""


class _Steps(NamedTuple):
    """A dead rank can leave hundreds, and looking at one may take many requests."""

    first: list[Arrivals]
    more: int


@define
class PendingUploads:
    """Its methods block."""

    _quotas: Quotas
    _storage: Storage
    _recorder: Recorder
    _commit_rule: CommitRule
    _looked_at: Recent[tuple[Job, Group, Group], bool] = field(factory=lambda: Recent(1024))

    def _live(self, state: JobState) -> list[Group]:
        return [*filter(state.is_live, self._storage.pending.groups(state))]

    def usage(self, state: JobState) -> dict[Group, Usage]:
        arrivals, groups = self._storage.pending.arrivals, self._storage.pending.groups(state)
        return {each: arrivals(state.job, each, SHARED_USAGE_SECONDS).usage for each in groups}

    def views(self, state: JobState) -> list[Fields]:
        """Of the oldest steps whose parts wait."""
        return [
            step_view(state.job, each) for each in self._look(state.job, self._live(state)).first
        ]

    def _look(self, job: Job, groups: list[Group]) -> _Steps:
        steps = [each for each in groups if each.parts]
        found = [self._storage.pending.arrivals(job, each, 0) for each in steps[:_STEPS_SHOWN]]
        return _Steps([*filter(None, found)], len(steps) - len(found))

    def put(
        self,
        job: Job,
        name: str | None,
        part: int | None,
        summary: Summary,
        upload: Upload,
        check: Callable[[JobState], None],
    ) -> StoreResult:
        """Keep a part, or a whole upload under a `name`. The last part commits them all."""
        # Its retry may have come first, through another server.
        state = self._storage.load(job)
        if part is not None and (done := self.committed(state, summary, part)):
            return done
        check(state)
        name = name or group_name(summary.run, summary.label, summary.parts)
        group = Group(name, summary.run, summary.label, summary.parts, summary.time)
        state = self._storage.pending.add(job, group, part or 0, summary, upload)
        if part is None:
            rules.writing_run(state, summary.run)
            return StoreResult(None, summary)
        return self.complete(state, name, part, summary)

    def complete(self, state: JobState, name: str, part: int, summary: Summary) -> StoreResult:
        """What follows once a part is durable. Its retry repeats this, in case its server died."""
        warnings: list[str] = []
        if group := named(self._live(state), name):
            state, warnings = self._commit_if_whole(state, group, summary.upload)
        if (number := state.number_of(summary.upload)) is None:
            try:
                rules.writing_run(state, summary.run)
            except (Superseded, Finished):
                if not self.committed(state, summary, part):
                    raise
        step = {}
        if number is not None:
            whole = state.summaries[number]
            step = {"arrived": whole.parts or 0, "step_bytes": whole.bytes}
        elif group and named(self._live(state), name):
            arrivals = self._storage.pending.arrivals(state.job, group, math.inf)
            step = {"arrived": len(arrivals), "step_bytes": arrivals.bytes}
            with self._recorder.tolerating("looking at a job's pending parts"):
                warnings += self._keep_in_bounds(state, group) + self._stragglers(state, group)
        return StoreResult(number, summary, warnings, step)

    def _commit_if_whole(
        self, state: JobState, group: Group, last: str
    ) -> tuple[JobState, list[str]]:
        job, pending = state.job, self._storage.pending
        if not pending.is_whole(job, group):
            return state, []
        passed = self._look(job, overtaken(self._live(state), group))
        before, state = state, pending.commit(job, group, last, self._commit_rule)
        if (number := state.number_of(last)) is None:
            return state, []
        self._recorder.retention(before, state, number)
        return state, self._report(job, passed, f"a later step has become checkpoint {number}")

    def _keep_in_bounds(self, state: JobState, group: Group) -> list[str]:
        """No store is refused for its job's other steps, so they may take only a quota's worth."""
        others = [each for each in self._live(state) if each.parts and each.name != group.name]
        quota, arrivals, doomed = (
            self._quotas.of(state.job.owner),
            self._storage.pending.arrivals,
            [],
        )
        usage = {} if quota is None else self.usage(state)
        total = sum((usage.get(each, NOTHING) for each in others), NOTHING)
        while others and (len(others) >= MAX_PENDING_STEPS or total.counted > (quota or 0)):
            known = {each: arrivals(state.job, each, math.inf).ranks for each in others}
            doomed.append(least_promising(known))
            others.remove(doomed[-1])
            total -= usage.get(doomed[-1], NOTHING)
        return self._drop(state.job, doomed, "other steps need the room")

    def _stragglers(self, state: JobState, group: Group) -> list[str]:
        job, earlier = state.job, overtaken(self._live(state), group)
        if not earlier or not (earlier[1:] or time.time() - earlier[0].since > _PATIENCE_SECONDS):
            return []
        # One look for each step, however many of its parts come.
        max_age = (
            SHARED_USAGE_SECONDS if (key := (job, earlier[0], group)) in self._looked_at else 0
        )
        self._looked_at.put(key, True)
        oldest = self._storage.pending.arrivals(job, earlier[0], max_age)
        # A step that has all its parts is most likely being committed.
        lags = bool(earlier[1:]) and len(oldest) != oldest.group.parts
        if oldest and (lags or time.time() - oldest.changed > _PATIENCE_SECONDS):
            return [waiting_warning(job, oldest, len(earlier))]
        return []

    def committed(self, state: JobState, store: Store | Summary, part: int) -> StoreResult | None:
        """The answer to a part that is in a checkpoint."""
        for number, whole in state.summaries.items():
            if (whole.label, whole.parts) == (store.label, store.parts):
                with (
                    suppress(NotFound, Damaged),
                    closing(self._storage.open_checkpoint(state.job, number, part)) as reader,
                ):
                    if reader.summary.upload == store.upload:
                        was_last = whole.upload == store.upload
                        return StoreResult(number if was_last else None, reader.summary)
        return None

    def commit(self, state: JobState, name: str) -> StoreResult:
        """Make a checkpoint of the whole upload that is pending under this name."""
        pending = self._storage.pending
        if (group := named(self._live(state), name)) and (summary := pending.find(state, name)):
            after = pending.commit(state.job, group, summary.upload, self._commit_rule)
            if (number := after.number_of(summary.upload)) is not None:
                return StoreResult(number, summary)
        raise rules.nothing_pending(state.job)

    def drop(self, state: JobState, name: str) -> bool:
        group = named(self._storage.pending.groups(state), name)
        return group is not None and self._storage.pending.drop(state.job, group)

    def _drop(self, job: Job, groups: list[Group], why: str) -> list[str]:
        """Of servers that do this at once, only one reports it."""
        steps = self._look(job, groups)
        dropped = [self._storage.pending.drop(job, each) for each in groups]
        return self._report(job, steps, why) if any(dropped[:1]) else []

    def tidy(self, before: JobState, after: JobState) -> tuple[list[Fields], list[str]]:
        """Drop the groups whose run is over. Gives views of the oldest steps, and a warning."""
        job, pending = after.job, self._storage.pending
        if after.unreadable:
            return [], []
        # `after` may be out of date, but a run that it shows as over stays over.
        oldest_live_run = after.record.run + (after.record.finished is not None)
        groups = dict.fromkeys((*pending.groups(before), *(left := pending.groups(after))))
        if not (ended := [each for each in groups if each.run < oldest_live_run]):
            return [], []
        steps = self._look(job, ended)
        for each in set(ended).intersection(left):
            pending.drop(job, each)
        views = [step_view(job, each) for each in steps.first]
        return views, self._report(job, steps, "the run has ended")

    def expire(self, state: JobState, before: float) -> int:
        """Drop the groups that have had no part since then. Returns how many."""
        job, arrivals = state.job, self._storage.pending.arrivals
        self.tidy(state, state)
        old = [each for each in self._live(state) if each.since < before]
        stale = [each for each in old if arrivals(job, each, 0, exact=True).changed < before]
        self._drop(job, stale, "no more parts have come")
        return len(stale)

    def adopt(self) -> None:
        for state, group, summary in self._storage.pending.adopt():
            if group.parts and (begun := named(self._live(state), group.name)):
                after, _ = self._commit_if_whole(state, begun, summary.upload)
                if (number := after.number_of(summary.upload)) is not None:
                    self._recorder.event(state.job, "commit", {"run": group.run, "number": number})

    def _report(self, job: Job, steps: _Steps, why: str) -> list[str]:
        """Puts dropped steps on record, and gives a warning of them."""
        if not steps.first:
            return []
        oldest, count = steps.first[0], len(steps.first) + steps.more
        group, warning = oldest.group, dropped_warning(job, steps.first, count, why)
        facts = {"run": group.run, "label": group.label, "parts": group.parts}
        facts |= {"arrived": len(oldest), "steps": count, "detail": warning}
        self._recorder.event(job, "parts-dropped", facts)
        return [warning]
