"""Sealed uploads that wait for their commit: for the other parts, or for a word from the client.

A group is a checkpoint that has no number yet. Its members are read from the storage once, and
then followed here, so that the thousandth part costs no more than the first.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from attrs import define, field

from ..model import job as rules
from ..model.blocks import digest_of
from ..model.errors import Finished, NotFound, Superseded
from ..model.job import JobState
from ..model.names import Job
from ..model.summary import Summary, encode_summary
from ..storage.interface import Storage, Upload
from ..storage.usage import FOLDER_COST, NOTHING, Usage, checkpoint_overhead, checkpoint_usage
from ..system.locks import KeyedLocks
from .recent import Recent

_FIRST_READ_SECONDS = 3.0

CommitRule = Callable[[JobState, Summary], JobState]


class StoreResult(NamedTuple):
    """The answer to a store. It has no number while it is pending."""

    number: int | None
    summary: Summary


def group_of(run: int, label: str | None, parts: int | None) -> str:
    """Parts join on these."""
    return digest_of(f"{run}/{parts}/{label}".encode()).hex()


_GROUP_FOLDERS = Usage(0, 2 * FOLDER_COST)


@define
class _Group:
    run: int
    members: dict[int | None, Summary] = field(factory=dict)
    usage: Usage = _GROUP_FOLDERS
    changed: float = 0.0

    @property
    def content(self) -> str:
        parts = (self.members[part] for part in range(len(self.members)))
        return digest_of(" ".join(each.content or each.upload for each in parts).encode()).hex()

    def add(self, part: int | None, summary: Summary) -> None:
        # `parts` would count the estimate for a part of the first release that many times.
        usage = checkpoint_usage(summary._replace(parts=None))
        if replaced := self.members.get(part):
            self.usage -= checkpoint_usage(replaced)
        # Thousands of parts' metadata would fill the memory, and the storage has it.
        lean = summary._replace(meta={}, platform={}, require={}, overhead=usage.overhead)
        self.members[part] = summary if part is None else lean
        self.run = summary.run
        self.usage += usage
        self.changed = max(self.changed, summary.time)


def _usage(groups: dict[str, _Group]) -> Usage:
    return sum((group.usage for group in groups.values()), NOTHING)


class PendingUploads:
    """Its methods block."""

    def __init__(self, storage: Storage, commit_rule: CommitRule) -> None:
        self._storage = storage
        self._commit_rule = commit_rule
        self._known: dict[Job, dict[str, _Group]] = {}
        self._without: Recent[Job, bool] = Recent(4096)
        """Finding out that a job has none costs as much as the job has checkpoints."""
        self._last_usage: Recent[Job, Usage] = Recent(16384)
        self.locks = KeyedLocks(threading.RLock)

    @contextmanager
    def _groups(self, job: Job) -> Iterator[dict[str, _Group]]:
        """Holds the job's lock. After a failure its groups are read afresh."""
        with self.locks[job]:
            if (groups := self._known.pop(job, None)) is None:
                groups = {} if self._without.pop(job, False) else self._read(job)
                self._last_usage.put(job, _usage(groups))
            try:
                yield groups
            except (NotFound, Superseded, Finished):
                self._remember(job, groups)
                raise
            self._remember(job, groups)

    def _read(self, job: Job) -> dict[str, _Group]:
        groups: dict[str, _Group] = {}
        for name, part, summary in self._storage.list_pending(job):
            groups.setdefault(name, _Group(summary.run)).add(part, summary)
        return groups

    def _remember(self, job: Job, groups: dict[str, _Group]) -> None:
        self._last_usage.put(job, _usage(groups))
        if groups:
            self._known[job] = groups
        else:
            self._without.put(job, True)

    def usage(self, job: Job) -> Usage:
        """It does not wait for a change that is under way, which may be stuck on the disk."""
        lock, last = self.locks[job], self._last_usage.get(job)
        if not lock.acquire(timeout=_FIRST_READ_SECONDS if last is None else 0):
            return self._last_usage.get(job, NOTHING)
        try:
            with self._groups(job) as groups:
                return _usage(groups)
        finally:
            lock.release()

    def put(
        self, job: Job, name: str, part: int | None, summary: Summary, upload: Upload
    ) -> StoreResult:
        """Keep a sealed upload, if its run may write. The last part commits them all."""

        def admit(state: JobState) -> JobState:
            rules.writing_run(state, summary.run)
            return rules.revive(state, summary.time)

        with self._groups(job) as groups:
            self._storage.update(job, admit)
            self._storage.add_pending(job, name, part, upload)
            groups.setdefault(name, _Group(summary.run)).add(part, summary)
            return StoreResult(self._commit_if_whole(job, groups, name, summary), summary)

    def complete(self, job: Job, name: str, last: Summary) -> StoreResult:
        """Do what a daemon that died just after `put` has left undone."""
        with self._groups(job) as groups:
            return StoreResult(self._commit_if_whole(job, groups, name, last), last)

    def _commit_if_whole(
        self, job: Job, groups: dict[str, _Group], name: str, last: Summary
    ) -> int | None:
        group = groups[name]
        if len(group.members) != last.parts:
            return None
        with closing(self._storage.open_pending(job, name, 0)) as first:
            whole = first.summary._replace(
                upload=last.upload,
                time=time.time(),
                files=sum(each.files for each in group.members.values()),
                bytes=sum(each.bytes for each in group.members.values()),
                stored_bytes=group.usage.data,
                overhead=group.usage.overhead + checkpoint_overhead(0),
                entries_bytes=0,
                entries_digest=digest_of(b"").hex(),
                content=group.content,
            )
        return self._commit(job, groups, name, whole, encode_summary(whole))

    def _commit(
        self, job: Job, groups: dict[str, _Group], name: str, whole: Summary, top: bytes | None
    ) -> int:
        def commit(state: JobState) -> JobState:
            return self._commit_rule(state, whole)

        number = self._storage.commit_pending(job, name, commit, top).number_of(whole.upload)
        assert number is not None
        self._drop(job, groups, name)  # it is still there if that upload had been committed before
        return number

    def find(self, job: Job, name: str, part: int | None = None) -> Summary | None:
        """The whole upload that is pending under this name, or a part without its metadata."""
        with self._groups(job) as groups:
            return groups[name].members.get(part) if name in groups else None

    def commit(self, job: Job, name: str) -> StoreResult:
        """Make a checkpoint of the whole upload that is pending under this name."""
        with self._groups(job) as groups:
            if (summary := groups[name].members.get(None) if name in groups else None) is None:
                raise NotFound(f"{job} has no upload that waits for its commit")
            return StoreResult(self._commit(job, groups, name, summary, None), summary)

    def drop(self, job: Job, name: str) -> bool:
        with self._groups(job) as groups:
            if found := name in groups:
                self._drop(job, groups, name)
            return found

    def _drop(self, job: Job, groups: dict[str, _Group], name: str) -> None:
        self._storage.drop_pending(job, name)
        del groups[name]

    def tidy(self, state: JobState, expire_before: float = 0.0) -> int:
        """Drop the groups that can never commit, or have waited too long. Returns how many.

        `state` may be out of date: a run that it shows as over stays over.
        """
        if state.unreadable:
            return 0
        oldest_live_run = state.record.run + (state.record.finished is not None)
        with self._groups(state.job) as groups:
            doomed = [
                name
                for name, group in groups.items()
                if group.run < oldest_live_run or group.changed < expire_before
            ]
            for name in doomed:
                self._drop(state.job, groups, name)
        return len(doomed)
