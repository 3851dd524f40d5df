"""Moving the jobs of a stopped spool into a bucket, which servers may be using meanwhile."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

from attrs import evolve

from ..model import job as rules
from ..model.errors import CheckpointError, Damaged
from ..model.job import JobState
from ..model.names import Job
from ..system.disk import durable
from .bucket.data.uploader import UploadedData, Uploader
from .bucket.jobs import receipts
from .bucket.jobs.catalog import Catalog
from .bucket.jobs.records import JobObject, Version
from .bucket.layout import key_of
from .bucket.leases import Leases
from .bucket.watch import WatchedBucket
from .interface import every_job
from .local.layout import number_name, part_folder
from .spool.storage import Spool


class Moved(NamedTuple):
    job: Job
    checkpoints: int
    bytes: int
    damaged: dict[int, str]


def _gives_way(there: JobState, moved: JobState) -> bool:
    """Whether the bucket's job holds nothing that the move would lose."""
    if not there.exists:
        return True
    return bool(moved.checkpoints) and not there.checkpoints and there.record.finished is None


def _succeeding(there: JobState | None, moved: JobState, repeated: bool) -> JobState:
    """The moved job, such that the bucket's runs are fenced and its numbers not given next."""
    if there is None:
        return moved
    record = evolve(moved.record, floor=max(moved.record.floor, there.record.floor))
    if (run := max(record.run, there.record.run) + (not repeated)) != record.run:
        record = evolve(record, run=run, keys=())
    return evolve(moved, record=record)


class Mover:
    """It may be run again after any failure: the spool is left as it is until `retire_jobs`."""

    def __init__(self, spool: Spool, bucket: WatchedBucket, leases: Leases) -> None:
        self._spool = spool
        self._bucket = bucket
        self._leases = leases
        self._catalog = Catalog(bucket)

    def check(self) -> None:
        """Raises, before anything is sent, if some job could not be moved."""
        for folder in self._spool.nameless():
            raise Damaged(f"no file in {folder} names its job; take that folder out of the spool")
        for state in every_job(self._spool):
            rules.check_readable(state)
            self._check_free(state, self._catalog.records.read(key_of(state.job)))

    def _check_free(self, state: JobState, version: Version) -> None:
        job, stored = state.job, version.stored
        foreign = stored.state if stored.moved_from != self._spool.store_id else None
        if version.unreadable or (foreign and not _gives_way(foreign, state)):
            raise CheckpointError(
                f"{self._bucket.url} has a job {job} of its own; remove that with `ckpt rm` to "
                f"move the spool's, or take {self._spool.layout.job(job)} out of the spool"
            )

    def copy_jobs(self) -> Iterator[Moved]:
        for state in every_job(self._spool):
            with ExitStack() as held:
                yield self._copy(state, held)

    def _copy(self, state: JobState, held: ExitStack) -> Moved:
        job, job_key = state.job, key_of(state.job)
        earlier = self._catalog.read(job)
        uploaded: list[UploadedData] = []
        data, damaged = {}, {}
        for number, summary in state.checkpoints.items():
            if earlier.data.get(number) and earlier.state_of(job).checkpoints[number] == summary:
                data[number] = earlier.data[number]
                continue
            try:
                own = self._send_checkpoint(state, number, held)
            except Damaged as damage:
                own, damaged[number] = [], str(damage)
                state = rules.set_damage(state, number, str(damage))
            uploaded += own
            data[number] = tuple(each.data_id for each in own)

        def edit(version: Version) -> JobObject:
            self._check_free(state, version)
            if uploaded:
                self._catalog.check_present(job_key, uploaded, version)
            repeated = version.stored.moved_from == self._spool.store_id
            merged = _succeeding(version.stored.state, state, repeated)
            stored = JobObject(doomed=version.stored.doomed).with_state(merged, data)
            return evolve(stored, moved_from=self._spool.store_id)

        stored = self._catalog.records.change(job_key, edit)
        receipts.write(self._bucket, earlier, stored, data)
        self._catalog.histories.replace(job_key, self._spool.history(job))
        return Moved(job, len(data), state.stored_bytes, damaged)

    def _send_checkpoint(self, state: JobState, number: int, held: ExitStack) -> list[UploadedData]:
        job, summary = state.job, state.checkpoints[number]
        folder, uploaded = f"{self._spool.layout.job(job)}/{number_name(number)}", []
        for part in (None, *range((summary and summary.parts) or 0)):
            uploader = Uploader(self._bucket, job, part_folder(folder, part))
            self._leases.hold(data_id := uploader.uploaded.data_id)
            held.callback(self._leases.release, data_id)
            with closing(self._spool.open_checkpoint(job, number, part)) as reader:
                uploaded.append(uploader.send_all(reader))
        return uploaded

    def retire_jobs(self) -> str | None:
        """Take `jobs/` out of use. Returns where it now lies, if it held anything."""
        layout = self._spool.layout
        if not os.listdir(layout.jobs):
            return None
        os.rename(layout.jobs, target := f"{layout.root}/moved-{os.urandom(4).hex()}")
        os.mkdir(layout.jobs, 0o700)
        durable.sync_folder(layout.root)
        return target
