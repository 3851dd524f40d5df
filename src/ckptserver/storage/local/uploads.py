"""The folder `uploads/`: which uploads are open, and which are kept for a later connection."""

import threading
import time
from contextlib import suppress
from typing import NamedTuple

from ...model.errors import failure
from ...model.names import Job
from ...system.disk import folders
from ...system.disk.buffers import BufferPool
from .layout import scratch_names, short_hash
from .trash import Trash
from .upload import SpoolUpload, disk_bytes


class _Kept(NamedTuple):
    since: float
    owner: str | None = None
    size: int = 0


class Uploads:
    def __init__(self, folder: str, trash: Trash, pool: BufferPool) -> None:
        self._folder = folder
        self._trash = trash
        self._pool = pool
        self._lock = threading.Lock()
        self._open: dict[str, str] = {}
        # A restart gives each upload its full time again, since no client could reach it.
        self._kept = {f"{folder}/{name}": _Kept(time.monotonic()) for name in scratch_names(folder)}

    def open(self, job: Job, upload_id: str) -> SpoolUpload:
        # Hashed with the job, so that nobody can name another job's upload.
        folder = f"{self._folder}/{short_hash(f'{upload_id}/{job}')}"
        with self._lock:
            if folder in self._open:
                raise failure("busy", "this upload is still open on another connection")
            self._open[folder] = job.owner
            self._kept.pop(folder, None)
        upload = SpoolUpload(folder, self._pool, self._closed)
        try:
            upload.create()
        except BaseException:
            upload.close(keep=False)
            raise
        return upload

    def _closed(self, upload: SpoolUpload, keep: bool) -> None:
        folder, size, gone = upload.folder, 0, upload.committed
        try:
            if keep and not gone:
                size = disk_bytes(folder)
            if not size and not gone:
                gone = self._discard(folder)
        finally:
            with self._lock:
                owner = self._open.pop(folder)
                if not gone:
                    self._kept[folder] = _Kept(time.monotonic() if size else 0.0, owner, size)

    def _discard(self, folder: str) -> bool:
        """Whether it is surely gone. What is left is tried again as an expired upload."""
        for remove in (self._trash.add, folders.delete):
            with suppress(OSError):
                remove(folder)
                return True
        return False

    def drop(self, older_than: float, owner: str | None) -> int:
        before = time.monotonic() - older_than
        with self._lock:
            doomed = [
                folder
                for folder, kept in self._kept.items()
                if (kept.since <= before or not kept.since) and owner in (None, kept.owner)
            ]
            for folder in doomed:
                if self._discard(folder):
                    del self._kept[folder]
        return len(doomed)

    def kept_bytes(self, owner: str | None) -> int:
        with self._lock:
            chosen = [item for item in self._kept.items() if owner in (None, item[1].owner)]
        # Those from before a restart have not been measured.
        return sum(kept.size or disk_bytes(folder) for folder, kept in chosen)
