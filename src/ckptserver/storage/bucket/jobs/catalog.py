"""Jobs in the bucket: their states, their histories, and the commits that name data."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

from ....model.errors import CheckpointError, Damaged, NoSpace, Unavailable
from ....model.fields import Fields
from ....model.job import JobState
from ....model.names import Job
from ....model.runs.telling import Latest
from ...interface import Transition
from ...local.layout import component, is_component
from ..backend import Listed
from ..data.uploader import UploadedData
from ..layout import DATA, HISTORY, JOBS, data_folder, key_of
from ..watch import WatchedBucket
from . import index, receipts
from .history import Histories
from .records import JobObject, Records, Version

_READ_AT_ONCE = 8
_STATES_REMEMBERED = 20_000

Amend = Callable[[JobObject], JobObject]
Edit = Callable[[Version], JobObject]


class Collected(Unavailable):
    """A collector took this data for abandoned, so it must be sent again."""

    def __init__(self, data_ids: set[str]) -> None:
        super().__init__("the upload's data has gone from the bucket before its commit; try again")
        self.data_ids = data_ids


class Catalog:
    """The part of a bucket's storage that needs no disk."""

    def __init__(self, bucket: WatchedBucket) -> None:
        self.records = Records(bucket)
        self.histories = Histories(bucket)
        self._bucket = bucket
        self._listed: dict[str, tuple[str | None, JobState | None]] = {}

    def read(self, job: Job) -> JobObject:
        return self._read_or_guess(job, self.records.read(key_of(job)))

    def load(self, job: Job) -> JobState:
        return self.read(job).state_of(job)

    def _read_or_guess(self, job: Job, version: Version) -> JobObject:
        if version.unreadable is None:
            return version.stored
        return receipts.guess(self._bucket, job, self.history(job), version.unreadable)

    def change(
        self,
        job: Job,
        transition: Transition,
        data: Sequence[UploadedData] = (),
        amend: Amend = lambda stored: stored,
    ) -> tuple[JobObject, JobObject]:
        """The job before and after. If the transition adds a checkpoint, that is `data`.

        `amend` may then refuse it, or change what the record holds beside the job's state.
        """
        before, ids = JobObject(), tuple(each.data_id for each in data)
        dropped: list[int] = []

        def edit(version: Version) -> JobObject:
            nonlocal before, dropped
            before, dropped = self._read_or_guess(job, version), []
            state = transition(before.state_of(job))
            if state.unreadable:
                return version.stored
            added = dict.fromkeys(state.checkpoints.keys() - before.data.keys(), ids)
            if not added:
                dropped = [number for number in before.data if number not in state.checkpoints]
                return before.with_state(state, added)
            self.check_present(key_of(job), data, version)
            return amend(before).with_state(state, added)

        try:
            after = self.records.change(key_of(job), edit)
        except NoSpace:
            if not dropped:
                raise
            after = self._remove_when_full(key_of(job), before, dropped, edit)
        if after == JobObject() and before.state_of(job).unreadable:
            return before, before
        self._follow(job, before, after)
        # The change is durable by now, so a failure from here on must not be called its failure.
        with suppress(CheckpointError):
            receipts.write(self._bucket, before, after, after.data.keys() - before.data.keys())
            if after == before:  # as when a client repeats a commit whose server died
                receipts.write_missing(self._bucket, after, sorted(after.data)[-1:])
            if before.state is not None and after.state is None:
                self.histories.delete(key_of(job))
        return before, after

    def _remove_when_full(
        self, job_key: str, before: JobObject, numbers: list[int], edit: Edit
    ) -> JobObject:
        """A full bucket refuses the record, so here alone the data goes first."""
        for ids in (before.data[number] for number in numbers):
            for data_id in set(ids) & set(before.indexed):
                with suppress(Damaged):
                    ids = (*index.read(self._bucket, job_key, data_id), data_id)
            for folder in (data_folder(job_key, data_id) for data_id in ids):
                self._bucket.delete([f"{folder}/{o.name}" for o in self._bucket.objects(folder)])
        try:
            return self.records.change(job_key, edit)
        except NoSpace:
            raise NoSpace(
                f"its data is deleted, but the bucket {self._bucket.url} is still too full to "
                "record that; remove other jobs with `ckpt rm`, and then repeat this"
            ) from None

    def _follow(self, job: Job, before: JobObject, after: JobObject) -> None:
        """A storage lets go here of what a change has left unnamed."""

    def check_present(self, job_key: str, data: Sequence[UploadedData], version: Version) -> None:
        """Call after reading `version`, and before writing over it. See the collector."""
        folder = data_folder(job_key, data[0].data_id) if len(data) == 1 else f"{DATA}/{job_key}"
        there = {f"{folder}/{each.name}": each.size for each in self._bucket.objects(folder)}
        if gone := {
            data_id
            for data_id, sizes in data
            for name, size in sizes.items()
            if data_id in version.stored.doomed
            or there.get(f"{data_folder(job_key, data_id)}/{name}") != size
        }:
            raise Collected(gone)

    def append_history(self, job: Job, event: Fields) -> None:
        self.histories.append(key_of(job), event, lambda: self.read(job).state is not None)

    def history(self, job: Job) -> list[Fields]:
        return self.histories.read(key_of(job))

    def latest_events(self, jobs: Sequence[Job]) -> list[Latest | None]:
        keys = [key_of(job) for job in jobs]
        # A single job may not have come from a listing.
        found = {key: self.histories.as_listed(key) for key in keys if len(keys) > 1}
        changed = [key for key in keys if found.get(key) is None]
        with ThreadPoolExecutor(_READ_AT_ONCE, "ckpt-listing") as readers:
            found.update(zip(changed, readers.map(self.histories.latest, changed), strict=True))
        return [found[key] for key in keys]

    def owners(self) -> list[str]:
        owners, recorded = set(), self._bucket.folders(JOBS)
        traced = {*recorded, *self._bucket.folders(HISTORY), *self._bucket.folders(DATA)}
        for name in filter(is_component, traced):
            if "~" not in name and name in recorded:
                owners.add(name)
            elif state := next(self._states(name), None):
                owners.add(state.job.owner)
        return sorted(owners)

    def jobs(self, owner: str, wanted: Callable[[str], bool] = bool) -> Iterator[JobState]:
        return self._states(component(owner), wanted)

    def _states(self, owner: str, wanted: Callable[[str], bool] = bool) -> Iterator[JobState]:
        job_keys = (
            each._replace(name=f"{owner}/{each.name}")
            for each in self._listing(owner)
            if is_component(each.name) and ("~" in each.name or wanted(each.name))
        )
        while batch := list(islice(job_keys, 8 * _READ_AT_ONCE)):
            with ThreadPoolExecutor(_READ_AT_ONCE, "ckpt-listing") as readers:
                states = list(readers.map(self._listed_state, batch))
            yield from filter(None, states)

    def _listing(self, owner: str) -> Iterator[Listed]:
        """The records, and then the jobs that may have lost theirs."""
        traced = self.histories.names(owner)
        traced.update(self._bucket.folders(f"{DATA}/{owner}"))
        for record in self._bucket.objects(f"{JOBS}/{owner}"):
            traced.discard(record.name)
            yield record
        yield from (Listed(name, 0, None) for name in sorted(traced))

    def _listed_state(self, listed: Listed) -> JobState | None:
        """The listing's ETag spares a request for each job that has not changed."""
        job_key = listed.name
        etag, state = self._listed.get(job_key, (None, None))
        if etag is not None and etag == listed.etag:
            return state
        version = self.records.read(job_key)
        if version.unreadable is not None:
            job = receipts.job_at(self._bucket, job_key)
            return job and self._read_or_guess(job, version).state
        if len(self._listed) < _STATES_REMEMBERED or etag is not None:
            self._listed[job_key] = version.etag, version.stored.state
        return version.stored.state
