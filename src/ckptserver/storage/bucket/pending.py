"""Pending uploads. They wait on this server's disk, with their data sent ahead."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from ...model.job import JobState
from ...model.names import Job
from ...system.disk import durable
from ..interface import Pending
from ..local import pending
from ..local.disk import LocalDisk
from ..local.layout import part_folder, short_hash
from ..local.reader import SpoolReader, read_summary
from .data.cache import Cache
from .data.upload import BucketUpload
from .data.uploader import UploadedData, Uploader
from .jobs.catalog import Collected
from .leases import Leases

NewUploader = Callable[[Job, str], Uploader]
Commit = Callable[[Sequence[UploadedData]], tuple[JobState, bool]]


class PendingGroups:
    """A member whose data is not known to be in the bucket, as after a restart, is sent again."""

    def __init__(
        self, disk: LocalDisk, cache: Cache, leases: Leases, uploader: NewUploader
    ) -> None:
        self._root = disk.layout.pending
        self._trash = disk.trash
        self._cache = cache
        self._leases = leases
        self._uploader = uploader
        self._ahead: dict[str, dict[int | None, UploadedData]] = {}

    def _job_folder(self, job: Job) -> str:
        return f"{self._root}/{short_hash(str(job))}"

    def _folder(self, job: Job, group: str) -> str:
        return pending.group_folder(self._job_folder(job), group)

    def put(self, job: Job, group: str, part: int | None, upload: BucketUpload) -> None:
        folder = self._folder(job, group)
        durable.make_folders(self._job_folder(job))
        self._forget(folder, part)
        pending.put(upload, folder, part, self._trash)
        self._remember(folder, part, upload.uploaded)

    def members(self, job: Job) -> list[Pending]:
        return pending.members(self._job_folder(job), self._trash)

    def open(self, job: Job, group: str, part: int | None) -> SpoolReader:
        folder = self._folder(job, group)
        pending.require(job, part_folder(folder, part))
        return SpoolReader(folder, part, self._trash)

    def commit(self, job: Job, group: str, manifest: bytes | None, commit: Commit) -> JobState:
        pending.require(job, folder := self._folder(job, group))
        members: list[int | None] = [None]
        if manifest is not None:
            self._forget(folder, None)
            pending.write_manifest(folder, manifest)
            members += range(read_summary(folder).parts or 0)
        try:
            state, taken = commit(data := [self._uploaded(job, folder, each) for each in members])
        except Collected as collected:
            for part, uploaded in zip(members, data, strict=True):
                if uploaded.data_id in collected.data_ids:
                    self._forget(folder, part)
            state, taken = commit(data := [self._uploaded(job, folder, each) for each in members])
        if taken:
            with suppress(OSError):  # the commit stands, and a restore then reads the bucket
                # One rename ends the group, so that no crash leaves a piece of it waiting.
                left = self._cache.take_over(folder)
                for part, uploaded in reversed(list(zip(members, data, strict=True))):
                    self._cache.adopt(part_folder(left, part), uploaded.data_id)
            with suppress(OSError):
                self.drop(job, group)
        return state

    def drop(self, job: Job, group: str) -> bool:
        """Whether it had data in the bucket."""
        folder = self._folder(job, group)
        ahead = self._ahead.pop(folder, {})
        for each in ahead.values():
            self._leases.release(each.data_id)
        with suppress(FileNotFoundError):
            self._trash.add(folder)
        with suppress(OSError):  # other groups may be in it
            durable.sync_folder(self._job_folder(job))
            os.rmdir(self._job_folder(job))
        return bool(ahead)

    def _uploaded(self, job: Job, folder: str, part: int | None) -> UploadedData:
        if part not in self._ahead.get(folder, ()):
            uploader = self._uploader(job, part_folder(folder, part))
            self._remember(folder, part, uploader.uploaded)
            try:
                with closing(SpoolReader(folder, part, self._trash)) as reader:
                    uploader.send_all(reader)
            except BaseException:
                self._forget(folder, part)
                raise
        return self._ahead[folder][part]

    def _remember(self, folder: str, part: int | None, uploaded: UploadedData) -> None:
        self._leases.hold(uploaded.data_id)
        self._ahead.setdefault(folder, {})[part] = uploaded

    def _forget(self, folder: str, part: int | None) -> None:
        if ahead := self._ahead.get(folder, {}).pop(part, None):
            self._leases.release(ahead.data_id)
