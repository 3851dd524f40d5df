"""A bucket's pending groups, which any server may add to and commit.

The job's record lists the groups but not their members. It is written once when a group begins and
once when it ends, so the fence, the groups' order and "only once" all rest on that one object.
"""

import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING

from attrs import evolve

from ....model import job as rules
from ....model.errors import Damaged, Finished, Invalid, NotFound, Superseded, failure
from ....model.job import JobState
from ....model.names import Job
from ....model.parts import Group, named, overtaken
from ....model.summary import Summary, encode_summary
from ....system.locks import KeyedLocks
from ...arrivals import Arrivals, join
from ...interface import CommitRule, Reader, Upload
from ...local.disk import LocalDisk
from ...local.pending import PendingFolders
from ..bucket import RACE_PAUSE, Bucket, Pauses
from ..data.upload import BucketUpload
from ..data.uploader import UploadedData, Uploader
from ..jobs import index
from ..jobs.catalog import Collected
from ..jobs.records import JobObject
from ..layout import INDEX, data_folder, key_of, manifest_name, new_id
from .leftovers import leftovers
from .members import Member, Members, several_at_once

if TYPE_CHECKING:
    from ..storage import BucketStorage

_JOINS_REMEMBERED = 32
_NEVER_SEEN = -1


class _Incomplete(Exception):
    """A member's data was collected before it was acknowledged, so its store will be repeated."""


class _JoinedBefore(Exception):
    """A stalled server has begun a group again, with parts whose retries have long committed."""


def _waits(state: JobState, group: Group) -> bool:
    return any(each.id == group.id for each in state.groups)


def _without(state: JobState, gone: list[Group]) -> JobState:
    ids = {each.id for each in gone}
    return evolve(state, groups=tuple(each for each in state.groups if each.id not in ids))


def _begin(state: JobState, group: Group, summary: Summary) -> JobState:
    state = rules.admit(state, summary)
    if named(state.groups, group.name):
        return state
    return evolve(state, groups=(*state.groups, group._replace(id=new_id())))


def _begin_earlier(state: JobState, group: Group, summary: Summary) -> JobState:
    """For a group of format 1, whose place among the others only the clocks can tell."""
    state = _begin(state, group, summary)
    [begun] = (each for each in state.groups if each.name == group.name)
    others = _without(state, [begun]).groups
    begun = begun._replace(since=min(begun.since, group.since))
    at = next((i for i, each in enumerate(others) if each.since > begun.since), len(others))
    return evolve(state, groups=(*others[:at], begun, *others[at:]))


class BucketGroups:
    def __init__(
        self, storage: "BucketStorage", bucket: Bucket, members: Members, disk: LocalDisk
    ) -> None:
        self._storage = storage
        self._bucket = bucket
        self._members = members
        self._disk = disk
        self._committing = KeyedLocks(threading.Lock)

    def groups(self, state: JobState) -> tuple[Group, ...]:
        self._members.forget_others(key_of(state.job), state.groups)
        return state.groups

    def arrivals(self, job: Job, group: Group, max_age: float, exact: bool = False) -> Arrivals:
        return self._members.arrivals(key_of(job), group, max_age, exact)

    def is_whole(self, job: Job, group: Group) -> bool:
        return self._members.is_whole(key_of(job), group)

    def add(self, job: Job, group: Group, rank: int, summary: Summary, upload: Upload) -> JobState:
        assert isinstance(upload, BucketUpload)
        state, taken = self._add(job, group, rank, summary, upload.uploaded, replace=True)
        if taken:
            self._storage.keep_copy(upload)
            self._storage.cached_parts.note(state, summary, rank, upload.uploaded.data_id)
        return state

    def _add(
        self, job: Job, new: Group, rank: int, summary: Summary, data: UploadedData, replace: bool
    ) -> tuple[JobState, bool]:
        """The job's state afterwards, and whether the group has taken `data`."""
        job_key, members, stored = key_of(job), self._members, self._storage.read(job)
        rules.writing_run(stored.state_of(job), summary.run)
        size = sum(data.sizes.values())
        member = Member(data.data_id, len(data.sizes), size, _NEVER_SEEN, summary)
        with self._storage.first_naming(job, data):
            while (group := named(stored.groups, new.name)) is None:
                _, stored = self._storage.change(job, partial(_begin, group=new, summary=summary))
            if not members.has_data(job_key, member, stored):
                raise Collected({data.data_id})
            member = member._replace(collections=stored.collections)
            swapped = members.swap(job_key, group, rank, member, None)
        earlier, etag, pauses = None, None, Pauses(RACE_PAUSE)
        while not swapped:
            found, etag = members.get(job_key, group, rank)
            if found and found.data_id == member.data_id:
                break  # only the reply was lost
            if found and (found.summary.upload == summary.upload or not replace):
                if self._is_safe(job, group, found, stored := self._storage.read(job)):
                    return stored.state_of(job), False
            elif found:
                earlier = found
            if not pauses.wait():
                raise failure("busy", "other servers keep replacing this part; try again")
            swapped = members.swap(job_key, group, rank, member, etag)
        if etag is not None:
            self._storage.collector.notice(job_key)
        if self._is_safe(job, group, member, stored := self._storage.read(job)):
            return stored.state_of(job), True
        found, etag = members.get(job_key, group, rank)
        if earlier and found == member:
            members.swap(job_key, group, rank, earlier, etag)
        raise Collected({data.data_id})

    def _is_safe(self, job: Job, group: Group, member: Member, stored: JobObject) -> bool:
        """Whether every collector will spare it, by a record that was read after it was written."""
        if not _waits(stored.state_of(job), group):
            return True  # the group's end has settled that
        suspected = member.data_id in stored.suspected
        return not suspected and self._members.has_data(key_of(job), member, stored)

    def _find(self, state: JobState, name: str, rank: int) -> Member | None:
        if group := named(state.groups, name):
            member, _ = self._members.get(key_of(state.job), group, rank)
            if member and self._is_safe(state.job, group, member, self._storage.read(state.job)):
                return member
        return None

    def find(self, state: JobState, name: str, rank: int = 0) -> Summary | None:
        member = self._find(state, name, rank)
        return member.summary if member else None

    def open(self, state: JobState, name: str) -> Reader:
        storage, job = self._storage, state.job
        if (member := self._find(state, name, 0)) is None:
            raise rules.nothing_pending(job)
        return storage.open_data(
            job, (member.data_id,), lambda: self._find(storage.load(job), name, 0) == member
        )

    def commit(self, job: Job, group: Group, last: str, rule: CommitRule) -> JobState:
        with self._committing[job]:
            if not _waits(state := self._storage.load(job), group):
                return state
            try:
                return self._commit(job, group, last, rule)
            except _JoinedBefore:
                self.drop(job, group)
            except _Incomplete:
                pass
            return self._storage.load(job)

    def _commit(self, job: Job, group: Group, last: str, rule: CommitRule) -> JobState:
        job_key, count = key_of(job), group.parts or 1
        found = self._members.read_all(job_key, group)
        first, _ = self._members.get(job_key, group, 0)
        if first is None or not all(rank in found for rank in range(count)):
            raise _Incomplete
        if first.data_id != found[0].data_id:
            raise failure("busy", "part 0 is being replaced; try again")
        members, whole, top = [found[rank] for rank in range(count)], first.summary, {}
        if group.parts:
            whole = join(whole, [each.summary for each in members], last)
            top[INDEX] = index.encode([each.data_id for each in members])
            top[manifest_name(0)] = encode_summary(whole)

        def commit(state: JobState) -> JobState:
            if not _waits(state, group):
                return state
            return _without(rule(state, whole), [*overtaken(state.groups, group), group])

        def amend(stored: JobObject) -> JobObject:
            if (upload := members[0].summary.upload) in stored.joined:
                raise _JoinedBefore
            has_data = partial(self._members.has_data, job_key, stored=stored)
            unsure = [each for each in members if each.collections != stored.collections]
            if not all(several_at_once(has_data, unsure)):
                raise _Incomplete
            # If this write loses a race, only another collection makes it look again.
            members[:] = (each._replace(collections=stored.collections) for each in members)
            return evolve(stored, joined=(*stored.joined, upload)[-_JOINS_REMEMBERED:])

        self._storage.leases.hold(data_id := new_id() if top else first.data_id)
        try:
            for name, content in top.items():
                self._bucket.put(f"{data_folder(job_key, data_id)}/{name}", content)
            data = UploadedData(data_id, {name: len(content) for name, content in top.items()})
            state = self._storage.change(job, commit, [data], amend)[1].state_of(job)
        finally:
            self._storage.leases.release(data_id)
            self._storage.collector.notice(job_key)
        self._members.forget_others(job_key, state.groups)
        return state

    def drop(self, job: Job, group: Group) -> bool:
        before, _ = self._storage.change(job, partial(_without, gone=[group]))
        return _waits(before.state_of(job), group)

    def adopt(self) -> Iterator[tuple[JobState, Group, Summary]]:
        """Format 1 kept a server's groups in its spool, and only it knew their data's ids."""
        for job, folders, arrivals in leftovers(self._disk):
            group, state = arrivals.group, self._storage.load(job)
            if state.unreadable:
                continue
            with suppress(Superseded, Finished, Invalid):  # its run is over
                for rank, summary in arrivals.members.items():
                    if self._is_passed(state, group, rank, summary):
                        break
                    with suppress(Damaged):  # the part then shows as missing
                        state = self._adopt(job, folders, group, rank)
                else:
                    yield state, group, summary
            self._disk.trash.add(folders.folder(group.name))

    def _is_passed(self, state: JobState, group: Group, rank: int, summary: Summary) -> bool:
        """Whether it is in a checkpoint, or its rank has gone on to a step that is one."""

        def sealed(number: int, whole: Summary) -> float:
            with (
                suppress(NotFound, Damaged, Invalid),
                closing(self._storage.open_checkpoint(state.job, number, rank)) as reader,
            ):
                return reader.summary.time
            return whole.time

        # The time of the commit does not tell, since a fast rank may be a step ahead by then.
        later = any(
            whole.run == group.run and sealed(number, whole) >= summary.time
            for number, whole in state.summaries.items()
            if whole.parts and group.parts
        )
        return later or state.number_of(summary.upload) is not None or not state.is_live(group)

    def _adopt(self, job: Job, folders: PendingFolders, group: Group, rank: int) -> JobState:
        uploader = Uploader(self._bucket, job, folders.member(group, rank))
        self._storage.leases.hold(data_id := uploader.uploaded.data_id)
        try:
            with closing(folders.open(group, rank)) as reader:
                data, summary = uploader.send_all(reader), reader.summary
            self._storage.change(job, partial(_begin_earlier, group=group, summary=summary))
            return self._add(job, group, rank, summary, data, replace=False)[0]
        finally:
            self._storage.leases.release(data_id)
