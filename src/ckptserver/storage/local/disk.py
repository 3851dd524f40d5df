"""The spool's folder, locked by one server, and the uploads that are open or kept in it."""

import os
import threading
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ...model.errors import failure
from ...model.limits import MAX_SIZE
from ...model.names import Job
from ...system.disk import folders
from ...system.disk.buffers import BufferPool
from ..interface import Space
from ..usage import NOTHING, Usage
from .ballast import Ballast
from .layout import Layout, scratch_names, short_hash
from .trash import Trash
from .upload import UploadClaim, disk_usage


class _Kept(NamedTuple):
    since: float
    owner: str | None = None
    size: Usage = NOTHING


class Inodes(NamedTuple):
    free: int
    total: int
    """Zero where the file system has no such limit."""

    @property
    def scarce(self) -> bool:
        return self.free < min(self.total // 20 + 8, 100_000) and self.total > 0

    @property
    def mostly_used(self) -> bool:
        return self.free < self.total // 4 or self.scarce


class LocalDisk:
    """All of a spool but its jobs. Either back end works on one."""

    def __init__(self, root: str, pool: BufferPool, create: bool = True) -> None:
        self.layout = Layout(root)
        self._lock_fd, self.store_id = self.layout.claim(create)
        self.ballast = Ballast(self.layout.ballast)
        self.trash = Trash(self.layout.trash)
        self._pool = pool
        self._uploads_lock = threading.Lock()
        self._open: dict[str, str] = {}
        folder = self.layout.uploads
        # A restart gives each upload its full time again, since no client could reach it.
        self._kept = {f"{folder}/{name}": _Kept(time.monotonic()) for name in scratch_names(folder)}
        self._unmeasured = [*self._kept]
        self._kept_totals: dict[str | None, Usage] = {}

    def close(self) -> None:
        os.close(self._lock_fd)

    def space(self) -> Space:
        status = os.statvfs(self.layout.root)
        if not status.f_blocks:  # ramfs and some FUSE file systems tell no size
            return Space(MAX_SIZE, MAX_SIZE)
        return Space(status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize)

    def inodes(self) -> Inodes:
        status = os.statvfs(self.layout.root)
        return Inodes(status.f_favail, status.f_files)

    def reclaim(self) -> None:
        self.trash.empty()

    def claim_folder(self, job: Job, upload_id: str) -> UploadClaim:
        # Hashed with the job, so that nobody can name another job's upload.
        folder = f"{self.layout.uploads}/{short_hash(f'{upload_id}/{job}')}"
        with self._uploads_lock:
            if folder in self._open:
                raise failure("busy", "this upload is still open on another connection")
            self._open[folder] = job.owner
            earlier = self._set_kept(folder, None)
        size = disk_usage(folder) if earlier else NOTHING
        return UploadClaim(folder, size, self._pool, partial(self._release_upload, folder))

    def _release_upload(self, folder: str, keep: bool, gone: bool) -> None:
        size = NOTHING
        try:
            if keep and not gone:
                size = disk_usage(folder)
            if not size.data and not gone:
                gone = self._discard(folder)
        finally:
            with self._uploads_lock:
                owner = self._open.pop(folder)
                if not gone:
                    since = time.monotonic() if size.data else 0.0
                    self._set_kept(folder, _Kept(since, owner, size))

    def _set_kept(self, folder: str, kept: _Kept | None) -> _Kept | None:
        """Gives what was there. The total under None is that of all owners."""
        totals, before = self._kept_totals, self._kept.pop(folder, None)
        if before:
            for owner in {None, before.owner}:
                totals[owner] = totals.get(owner, NOTHING) - before.size
        if kept:
            self._kept[folder] = kept
            for owner in {None, kept.owner}:
                totals[owner] = totals.get(owner, NOTHING) + kept.size
        return before

    def _discard(self, folder: str) -> bool:
        """Whether it is surely gone. What is left is tried again as an expired upload."""
        for remove in (self.trash.add, folders.delete):
            with suppress(OSError):
                remove(folder)
                return True
        return False

    def drop_uploads(self, older_than: float, owner: str | None = None) -> int:
        before = time.monotonic() - older_than
        with self._uploads_lock:
            doomed = [
                folder
                for folder, kept in self._kept.items()
                if (kept.since <= before or not kept.since) and owner in (None, kept.owner)
            ]
            for folder in doomed:
                if self._discard(folder):
                    self._set_kept(folder, None)
        return len(doomed)

    def kept_uploads(self, owner: str | None) -> Usage:
        # Those from before a restart have no known owner, and are measured on first need.
        with suppress(IndexError):
            while owner is None:
                size = disk_usage(folder := self._unmeasured.pop())
                with self._uploads_lock:
                    if (kept := self._kept.get(folder)) and kept.owner is None:
                        self._set_kept(folder, kept._replace(size=size))
        return self._kept_totals.get(owner, NOTHING)

    def upload_owners(self) -> list[str]:
        # Without the lock, which is held while uploads are dropped, and so on a frozen disk.
        return [owner for owner, size in self._kept_totals.copy().items() if owner and size.total]
