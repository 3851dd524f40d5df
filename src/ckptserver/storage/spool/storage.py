"""The storage interface on a local disk.

The files are the truth, and each request looks at them. One lock per job covers reading its
state, and each update from the fence check to the last fsync: nobody sees a half-made change.
Opening a checkpoint and the history take no part in it, so a stuck update does not stop a restore.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from attrs import evolve

from ...model.errors import SHORTAGE_ERRNOS, NoSpace, NotFound, reason
from ...model.fields import Fields
from ...model.job import JobState, Record
from ...model.names import Job
from ...model.record import guess_state, record_fields
from ...model.runs.telling import Latest
from ...model.summary import checksummed
from ...system.batches import each_within
from ...system.disk import durable
from ...system.disk.buffers import BufferPool
from ...system.locks import KeyedLocks
from ...system.stalls import within
from .. import history
from ..interface import Transition, Upload
from ..latest import latest_in_files
from ..local.disk import LocalDisk
from ..local.layout import HISTORY, RECORD, component, is_component, number_name
from ..local.pending import PendingFolders
from ..local.reader import SpoolReader
from ..local.upload import SpoolUpload
from .jobfolder import StateReader, name_within
from .joblocks import READ_SECONDS, JobLocks
from .pending import SpoolGroups

_SYNCED_REMEMBERED = 10_000
_INODES_PER_JOB = 3

_Publish = Callable[[str], None]
"""Makes a new checkpoint durable under the given path."""


class Spool(LocalDisk):
    outage = None

    def __init__(self, root: str, pool: BufferPool, create: bool = True) -> None:
        super().__init__(root, pool, create)
        load = StateReader().load
        self._locks = JobLocks(lambda job, changing: load(self.layout.job(job), job, changing))
        self.stopwatch = self._locks.stopwatch
        self._history_locks = KeyedLocks(threading.Lock)
        self._synced: set[Job] = set()
        self.pending = SpoolGroups(
            lambda job: PendingFolders(self.layout.job(job), self.trash),
            self._commit_folder,
            self._discard_urgently,
            self._raise_format,
        )

    def load(self, job: Job) -> JobState:
        return self._locks.read(job)

    def update(self, job: Job, transition: Transition, upload: Upload | None = None) -> JobState:
        def publish(target: str) -> None:
            assert isinstance(upload, SpoolUpload)
            with upload.handing_over() as source:
                self._publish(source, target)

        return self._update(job, transition, publish, has_read=upload is not None)

    def _update(
        self, job: Job, transition: Transition, publish: _Publish, has_read: bool = False
    ) -> JobState:
        folder = self.layout.job(job)
        with self._locks.updating(job, has_read) as old:
            new = transition(old)
            if not new.known:
                if old.known:
                    self._forget(folder, old)
                return new
            try:
                self._apply(folder, old, new, publish)
            except BaseException:
                self._synced.discard(job)
                raise
            return new

    def _apply(self, folder: str, old: JobState, new: JobState, publish: _Publish) -> None:
        frees_space = bool(new.record.removed)
        if old.exists and not new.exists and not old.unreadable and self.inodes().mostly_used:
            # The tombstone keeps its folder and record. This inode can go, and first of all.
            self._drop_history(new.job)
            frees_space = True
        if not old.known:
            self._check_inodes(new.job.owner)
            self._synced.discard(new.job)
            self.ballast.with_room(partial(os.makedirs, folder, 0o700, exist_ok=True))
        self._sync_path_once(folder, new.job)
        record = _to_write(old, new)
        if new.record.retention.is_protective:
            self._raise_format()
        if (record, new.known, new.unreadable) != (old.record, old.known, old.unreadable):
            content = checksummed(record_fields(new.job, record))
            write = partial(durable.replace_file, f"{folder}/{RECORD}", content)
            # On a full disk, a pin must come off before its checkpoint can be removed.
            self.ballast.with_room(write, urgent=frees_space or len(new.pins) < len(old.pins))
        for number in new.checkpoints.keys() - old.checkpoints.keys():
            publish(f"{folder}/{number_name(number)}")
        # The change is durable by now, so a failure to clear up must not be called its failure.
        # The next update finds the same work again.
        with suppress(OSError):
            for number in old.checkpoints.keys() - new.checkpoints.keys() | new.record.removed:
                self._discard_urgently(f"{folder}/{number_name(number)}")
            if frees_space:
                # The record forgets a removal once the folder is gone, so it must stay gone.
                self._synced.discard(new.job)

    def _raise_format(self) -> None:
        self.ballast.with_room(self.layout.raise_format)

    def _check_inodes(self, owner: str) -> None:
        """The last inodes are for the stores of the jobs there are, and for other owners."""
        if (inodes := self.inodes()).scarce:
            jobs = len(_subfolders(self.layout.owner(owner)))
            if jobs * _INODES_PER_JOB >= inodes.free:
                raise NoSpace(
                    f"the server's disk has too few inodes left ({inodes.free:,}) for a new job "
                    f"of {owner}; remove old jobs with `ckpt rm`, or tell its admin"
                )

    def _drop_history(self, job: Job) -> None:
        with self._history_locks[job], suppress(FileNotFoundError):
            os.unlink(f"{self.layout.job(job)}/{HISTORY}")

    def _sync_path_once(self, folder: str, job: Job) -> None:
        """A killed daemon, or a failed update, can leave names that are visible but not durable."""
        if job in self._synced:
            return
        for each in (folder, os.path.dirname(folder), self.layout.jobs):
            durable.sync_folder(each)
        if len(self._synced) >= _SYNCED_REMEMBERED:
            self._synced.clear()
        self._synced.add(job)

    def _publish(self, source: str, target: str) -> None:
        os.rename(source, target)
        with self.trash.on_failure(target):
            durable.sync_folder(os.path.dirname(target))

    def _forget(self, folder: str, state: JobState) -> None:
        self._synced.discard(state.job)
        for number in state.record.removed:
            self.trash.add(f"{folder}/{number_name(number)}")
        self._drop_history(state.job)
        # Anything that outlived the record would read as a damaged job.
        durable.sync_folder(folder)
        os.unlink(f"{folder}/{RECORD}")
        with suppress(OSError):  # someone's own files may be in it
            os.rmdir(folder)

    def takes_turn(self, chore: str, seconds: float) -> bool:
        return True

    def owners(self) -> list[str]:
        owners = set()
        for name in _subfolders(self.layout.jobs):
            if "~" not in name:
                owners.add(name)
                continue
            folder = f"{self.layout.jobs}/{name}"
            jobs = (self._name(f"{folder}/{each}", Job(name, each)) for each in _subfolders(folder))
            if job := next((job for job in jobs if job and component(job.owner) == name), None):
                owners.add(job.owner)
        return sorted(owners)

    def jobs(self, owner: str, wanted: Callable[[str], bool] = bool) -> Iterator[JobState]:
        folder = self.layout.owner(owner)

        def read(name: str) -> JobState | None:
            as_shown = Job(owner, name)
            job = self._name(f"{folder}/{name}", as_shown) if "~" in name else as_shown
            if "~" in name and job is as_shown:
                return stuck(name)
            if job is None or not wanted(job.name) or component(job.name) != name:
                return None
            return self._load_or_guess(Job(owner, job.name))

        def stuck(name: str) -> JobState:
            return guess_state(Job(owner, name), {}, [], f"{folder}/{name}: it does not answer")

        names = [name for name in _subfolders(folder) if "~" in name or wanted(name)]
        states = each_within(READ_SECONDS, read, names, stuck)
        yield from (state for state in states if state and state.known)

    def _name(self, folder: str, as_shown: Job) -> Job | None:
        """Whose folder this is. If it does not answer, all that is known is how it is shown."""

        def read() -> Job | None:
            with self._locks.holding(as_shown):
                return name_within(folder)

        with suppress(TimeoutError):
            if self.stopwatch.seconds(as_shown) < READ_SECONDS:
                return within(READ_SECONDS, read)
        return as_shown

    def _load_or_guess(self, job: Job) -> JobState:
        """One job's bad folder must not end a walk over all the others."""
        try:
            return self.load(job)
        except OSError as error:
            if error.errno in SHORTAGE_ERRNOS:
                raise
            where = error.filename or self.layout.job(job)
            return guess_state(job, {}, [], f"{where}: {reason(error)}")

    def nameless(self) -> Iterator[str]:
        """The job folders that `jobs` cannot show, since nothing in them is readable."""
        for owner in _subfolders(self.layout.jobs):
            for name in _subfolders(f"{self.layout.jobs}/{owner}"):
                folder = f"{self.layout.jobs}/{owner}/{name}"
                if "~" in owner + name and os.listdir(folder) and name_within(folder) is None:
                    yield folder

    def claim_upload(self, job: Job, upload_id: str) -> SpoolUpload:
        return SpoolUpload(self.claim_folder(job, upload_id))

    def open_checkpoint(self, job: Job, number: int, part: int | None = None) -> SpoolReader:
        folder = f"{self.layout.job(job)}/{number_name(number)}"
        with ExitStack() as on_failure, suppress(FileNotFoundError):
            try:
                reader = SpoolReader(folder, part, self.trash)
                on_failure.callback(reader.close)
            finally:
                # Still in its place now, it was not in the trash before the reader held it.
                os.lstat(folder)
            on_failure.pop_all()
            return reader
        raise NotFound(f"{job} no longer has checkpoint {number}")

    def _commit_folder(self, job: Job, transition: Transition, folder: str) -> JobState:
        return self._update(job, transition, partial(self._publish, folder))

    def _discard_urgently(self, folder: str) -> None:
        self.ballast.with_room(partial(self.trash.add, folder), urgent=True)

    def append_history(self, job: Job, event: Fields) -> None:
        folder = self.layout.job(job)
        path = f"{folder}/{HISTORY}"
        with self._history_locks[job]:
            if os.path.exists(path):
                return history.append(path, event)
        # A tombstone that has given up its history gets no new one.
        with self._locks.updating(job) as state, self._history_locks[job]:
            if state.exists and os.path.exists(f"{folder}/{RECORD}"):
                history.append(path, event)
        return None

    def history(self, job: Job) -> list[Fields]:
        return within(READ_SECONDS, partial(history.read, f"{self.layout.job(job)}/{HISTORY}"))

    def latest_events(self, jobs: Sequence[Job]) -> list[Latest | None]:
        return latest_in_files([f"{self.layout.job(job)}/{HISTORY}" for job in jobs])


def _to_write(old: JobState, new: JobState) -> Record:
    """A commit's pins are staged, so they take effect by the same rename as its checkpoint.

    What a failed commit has staged is dropped here, before its number can be given again.
    """
    before, after = old.record.retention, new.record.retention
    if after != before and new.checkpoints.keys() - old.checkpoints.keys():
        return evolve(new.record, retention=before, staged=(max(new.checkpoints), after))
    return evolve(new.record, staged=None)


def _subfolders(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return sorted(e.name for e in entries if is_component(e.name) and e.is_dir())
    except FileNotFoundError:
        return []
