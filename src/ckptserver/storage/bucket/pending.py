"""Pending uploads. They wait on this server's disk, with their data sent ahead."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from ...model.job import JobState
from ...model.names import Job
from ...system.disk import durable
from ..interface import Upload
from ..local.disk import LocalDisk
from ..local.layout import MANIFEST, part_folder, short_hash
from ..local.pending import PendingFolders, require
from ..local.reader import SpoolReader, read_summary
from .bucket import Bucket
from .data.cache import Cache
from .data.upload import BucketUpload
from .data.uploader import UploadedData, Uploader
from .jobs.catalog import Collected
from .leases import Leases

Commit = Callable[[Sequence[UploadedData]], tuple[JobState, bool]]


class PendingGroups(PendingFolders):
    """A member whose data is not known to be in the bucket, as after a restart, is sent again."""

    def __init__(self, disk: LocalDisk, bucket: Bucket, cache: Cache, leases: Leases) -> None:
        super().__init__(lambda job: f"{disk.layout.pending}/{short_hash(str(job))}", disk.trash)
        self._bucket = bucket
        self._cache = cache
        self._leases = leases
        self._ahead: dict[str, dict[int | None, UploadedData]] = {}

    def add(self, job: Job, group: str, part: int | None, upload: Upload) -> None:
        assert isinstance(upload, BucketUpload)
        durable.make_folders(self._job_folder(job))
        self._forget(folder := self.folder(job, group), part)
        super().add(job, group, part, upload)
        self._remember(folder, part, upload.uploaded)

    def open(self, job: Job, group: str, part: int | None = None) -> SpoolReader:
        require(job, part_folder(self.folder(job, group), part))
        return super().open(job, group, part)

    def commit(self, job: Job, group: str, manifest: bytes | None, commit: Commit) -> JobState:
        require(job, folder := self.folder(job, group))
        members: list[int | None] = [None]
        if manifest is not None:
            self._forget(folder, None)
            durable.replace_file(f"{folder}/{MANIFEST}", manifest)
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
        folder = self.folder(job, group)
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
            uploader = Uploader(self._bucket, job, part_folder(folder, part))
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
