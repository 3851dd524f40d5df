"""Deleting the data that no job's record names. Every server does it, and any number may at once.

The collector marks the data as doomed in the job's record, deletes it, and takes the mark away.
A commit reads the record, then sees that its objects are there, and then writes the record on the
condition that it is unchanged. So it meets the mark, or misses an object, or loses its write.

A pending part is named by an object of its own, and adding one does not write the record. So in a
job that has groups, the collector first marks the data as suspected, and only then looks for parts.
A part's server writes its object, and only then reads the record. One of the two sees the other.
"""

import random
import threading
import time
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from functools import cache, partial
from itertools import islice

from attrs import evolve

from ...model.errors import CheckpointError, Damaged
from .jobs import index, receipts
from .jobs.records import JobObject, Records, Version
from .layout import DATA, data_folder, is_id
from .leases import Leases
from .parts.members import Members
from .watch import WatchedBucket

_LEASES_FRESH_FOR = 1 / 8
_GRACES_PER_SWEEP = 6
_LISTED_ONE_BY_ONE = 32
_DELETED_AT_ONCE = 10_000


class Collector:
    def __init__(
        self, bucket: WatchedBucket, records: Records, members: Members, leases: Leases
    ) -> None:
        self._bucket = bucket
        self._records = records
        self._members = members
        self._leases = leases
        self._grace = grace = leases.lifetime
        self._lock = threading.Lock()
        self._due: dict[str, float] = {}
        self._unnamed_since: dict[str, dict[str, float]] = {}
        self._held: set[str] = set()
        self._held_read = -grace
        self._outages_seen = 0
        # At a time of its own, so that servers that start together do not sweep together.
        self._next_sweep = time.monotonic() + grace * random.random()

    def notice(self, job_key: str) -> None:
        """This job may have left data behind."""
        with self._lock:
            self._due.setdefault(job_key, time.monotonic() + self._grace / 4)

    def collect(self, report: Callable[[str, Exception], object]) -> None:
        """Visit the jobs that are due, and now and then all of them."""
        if self._bucket.outage is not None:
            return
        now = time.monotonic()
        with self._lock:
            job_keys = [job_key for job_key, when in self._due.items() if when <= now]
        period, sweeping = _GRACES_PER_SWEEP * self._grace, False
        if now >= self._next_sweep:
            if sweeping := self._bucket.takes_turn("collecting", period):
                job_keys += self._all_job_keys()
            self._next_sweep = time.monotonic() + period
        for job_key in dict.fromkeys(job_keys):
            self._distrust_silence()
            if self._bucket.outage is not None:
                return
            try:
                self.visit(job_key)
            except (OSError, CheckpointError) as error:
                self.notice(job_key)
                report(f"collecting {job_key}", error)
        if sweeping:
            self._bucket.tidy(self._grace)

    def _all_job_keys(self) -> Iterator[str]:
        """For what dead servers have left."""
        self._read_leases()
        for owner in self._bucket.folders(DATA):
            yield from (f"{owner}/{name}" for name in self._bucket.folders(f"{DATA}/{owner}"))

    def _distrust_silence(self) -> None:
        """After an outage, every server gets its full time to say again what it holds."""
        if self._outages_seen != (ended := self._bucket.outages_ended):
            self._outages_seen, self._unnamed_since = ended, {}
            self._leases.distrust_silence()

    def visit(self, job_key: str) -> None:
        with self._lock:
            self._due.pop(job_key, None)
        present = set(filter(is_id, self._bucket.folders(f"{DATA}/{job_key}")))
        version = self._records.read(job_key)
        earlier, now = self._unnamed_since.pop(job_key, {}), time.monotonic()
        if version.unreadable:
            return
        # Read once for the visit, so that marking is quick enough to win a race for the record.
        parts_of = cache(partial(index.read, self._bucket, job_key))
        named_by = partial(self._named, job_key, parts_of)
        unnamed = present - named_by(version.stored)
        # Some engines go on listing a folder that has been emptied.
        new = {data_id for data_id, _ in self._objects(job_key, unnamed - earlier.keys())}
        since = {each: earlier.get(each, now) for each in new | (unnamed & earlier.keys())}
        ripe = {each for each, first in since.items() if now - first >= self._grace}
        if ripe and now - self._held_read >= self._grace * _LEASES_FRESH_FOR:
            self._read_leases()
        for held in self._held & unnamed if ripe else ():
            with suppress(Damaged):  # only a checkpoint in parts has an index
                ripe.difference_update(parts_of(held))
        if doomed := (ripe - self._held) | version.stored.doomed | version.stored.suspected:
            self._delete(job_key, doomed, named_by)
        if waiting := {each: first for each, first in since.items() if each not in doomed}:
            self._unnamed_since[job_key] = waiting
            with self._lock:
                self._due.setdefault(job_key, now + self._grace)
        receipts.write_missing(self._bucket, version.stored, version.stored.data)

    def _named(
        self, job_key: str, parts_of: Callable[[str], index.Index], stored: JobObject
    ) -> set[str]:
        """Raises Damaged if an index is lost, since nothing then says which data may go."""
        named = stored.referenced
        for data_id in stored.indexed:
            named.update(parts_of(data_id))
        for group in stored.groups:
            named.update(each.data_id for each in self._members.read_all(job_key, group).values())
        return named

    def _read_leases(self) -> None:
        began = time.monotonic()
        self._held, self._held_read = self._leases.all_held(), began

    def _objects(self, job_key: str, ids: Set[str]) -> Iterator[tuple[str, str]]:
        """The data id and the key of each. For a step's parts, the whole job is listed at once."""
        job_folder = f"{DATA}/{job_key}"
        folders = [data_folder(job_key, each) for each in ids]
        for folder in [job_folder] if len(ids) > _LISTED_ONE_BY_ONE else folders:
            for key in (f"{folder}/{each.name}" for each in self._bucket.objects(folder)):
                if (data_id := key[len(job_folder) + 1 :].partition("/")[0]) in ids:
                    yield data_id, key

    def _delete(
        self, job_key: str, ids: set[str], named_by: Callable[[JobObject], set[str]]
    ) -> None:
        def suspect(version: Version) -> JobObject:
            stored = version.stored
            return evolve(stored, suspected=stored.suspected | ids) if stored.groups else stored

        def mark(version: Version) -> JobObject:
            stored = version.stored
            if version.unreadable:  # nothing says which data is named, so all of it stays
                return stored
            ripe = ids & stored.suspected if stored.groups else ids
            doomed = stored.doomed | (ripe - named_by(stored))
            collections = stored.collections + bool(stored.groups and doomed != stored.doomed)
            return evolve(
                stored, suspected=stored.suspected - ids, doomed=doomed, collections=collections
            )

        def unmark(version: Version) -> JobObject:
            return evolve(version.stored, doomed=version.stored.doomed - marked)

        self._records.change(job_key, suspect)
        marked = self._records.change(job_key, mark).doomed & ids
        if ids - marked:  # a group has begun between the two marks
            self.notice(job_key)
        keys = (key for _, key in self._objects(job_key, marked))
        while batch := list(islice(keys, _DELETED_AT_ONCE)):
            self._bucket.delete(batch)
        self._records.change(job_key, unmark)
