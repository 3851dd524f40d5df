"""A spool's pending groups. A job's are read from its folder once, and then followed here."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from attrs import define, field

from ...model import job as rules
from ...model.errors import Finished, NotFound, Superseded
from ...model.job import JobState
from ...model.names import Job
from ...model.parts import Group, overtaken
from ...model.summary import Summary, encode_summary
from ...system.disk import durable
from ...system.locks import KeyedLocks
from ..arrivals import Arrivals, join
from ..interface import CommitRule, Transition, Upload
from ..local.layout import MANIFEST
from ..local.pending import Folders
from ..local.reader import SpoolReader, read_summary

_FIRST_READ_SECONDS = 3.0
_JOBS_REMEMBERED = 16384


@define
class SpoolGroups:
    _folders: Folders
    _update: Callable[[Job, Transition, str], JobState]
    """If the transition adds a checkpoint, that is the given folder."""
    _discard: Callable[[str], None]
    _raise_format: Callable[[], None]
    _known: dict[Job, dict[str, Arrivals]] = field(factory=dict)
    _stale: set[Job] = field(factory=set)
    _without: set[Job] = field(factory=set)
    """Finding out that a job has none costs as much as the job has checkpoints."""
    _locks: "KeyedLocks[threading.RLock]" = field(factory=lambda: KeyedLocks(threading.RLock))

    @contextmanager
    def _locked(self, job: Job) -> Iterator[dict[str, Arrivals]]:
        """After a failure the job's groups are read afresh."""
        with self._locks[job]:
            if job in self._stale or job not in self._known:
                found = [] if job in self._without else self._folders(job).read()
                self._known[job] = {each.group.name: each for each in found}
                self._stale.discard(job)
                self._without.discard(job)
            try:
                yield self._known[job]
            except BaseException as error:
                if not isinstance(error, NotFound | Superseded | Finished):
                    self._stale.add(job)
                raise
            finally:
                if not self._known[job] and job not in self._stale:
                    if len(self._without) >= _JOBS_REMEMBERED:
                        self._without.clear()
                    self._without.add(job)
                    del self._known[job]

    def groups(self, state: JobState) -> list[Group]:
        job = state.job
        if not state.known or state.unreadable:
            return []
        if job in self._stale or not (job in self._known or job in self._without):
            lock = self._locks[job]
            if lock.acquire(timeout=0 if job in self._known else _FIRST_READ_SECONDS):
                try:
                    with self._locked(job):
                        pass
                finally:
                    lock.release()
        return [each.group for each in self._known.get(job, {}).copy().values()]

    def arrivals(self, job: Job, group: Group, max_age: float, exact: bool = False) -> Arrivals:
        return self._known.get(job, {}).get(group.name) or Arrivals(group)

    def add(self, job: Job, group: Group, rank: int, summary: Summary, upload: Upload) -> JobState:
        with self._locked(job) as groups:
            # Listed before the fence is checked, so that whoever ends its run finds it.
            arrivals = groups.setdefault(group.name, Arrivals(group))
            try:
                state = self._update(job, partial(rules.admit, summary=summary), "")
                if summary.pins:  # or an older daemon could commit the group without them
                    self._raise_format()
                self._folders(job).add(group, rank, upload)
                arrivals.group = arrivals.group._replace(run=group.run)
                arrivals.add(rank, summary)
            finally:
                if not arrivals:
                    del groups[group.name]
            return state

    def find(self, state: JobState, name: str, rank: int = 0) -> Summary | None:
        with self._locked(state.job) as groups:
            if name not in groups or rank not in groups[name].members:
                return None
            return self._summary(state.job, groups[name], rank)

    def _summary(self, job: Job, arrivals: Arrivals, rank: int) -> Summary:
        if arrivals.group.parts is None:
            return arrivals.members[rank]
        return read_summary(self._folders(job).member(arrivals.group, rank))

    def open(self, state: JobState, name: str) -> SpoolReader:
        with self._locked(state.job) as groups:
            if name not in groups:
                raise rules.nothing_pending(state.job)
            group = groups[name].group
        return self._folders(state.job).open(group)

    def is_whole(self, job: Job, group: Group) -> bool:
        return len(self.arrivals(job, group, 0)) == (group.parts or 1)

    def commit(self, job: Job, group: Group, last: str, rule: CommitRule) -> JobState:
        with self._locked(job) as groups:
            if not self.is_whole(job, group):
                return self._update(job, lambda same: same, "")
            folder, members = self._folders(job).folder(group.name), groups[group.name].members
            whole = self._summary(job, groups[group.name], 0)
            if group.parts:
                whole = join(whole, [members[rank] for rank in range(group.parts)], last)
                durable.replace_file(f"{folder}/{MANIFEST}", encode_summary(whole))
            # First, so that the commit's sync of the job's folder keeps them from coming back.
            for earlier in overtaken([each.group for each in groups.values()], group):
                self._drop(job, groups, earlier.name)
            state = self._update(job, lambda old: rule(old, whole), folder)
            self._drop(job, groups, group.name)  # it is still there if it had been committed before
            return state

    def drop(self, job: Job, group: Group) -> bool:
        with self._locked(job) as groups:
            if found := group.name in groups and groups[group.name].group.run == group.run:
                self._drop(job, groups, group.name)
            return found

    def _drop(self, job: Job, groups: dict[str, Arrivals], name: str) -> None:
        if os.path.lexists(folder := self._folders(job).folder(name)):
            self._discard(folder)
        del groups[name]

    def adopt(self) -> Iterator[tuple[JobState, Group, Summary]]:
        return iter(())
