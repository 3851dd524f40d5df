"""A rename onto a watched name, and what has happened since."""

import os
import stat
from contextlib import suppress

from ....model import paths
from ....system.disk import durable
from ....system.writers import has_no_writer
from ..folder import Folder
from ..snapshot import Snapshot
from .changes import Change, Kind


def status_of(folder: Folder, path: bytes) -> os.stat_result | None:
    with suppress(OSError):
        return os.lstat(folder.locate(path))
    return None


def looks_renamed(folder: Folder, path: bytes, status: os.stat_result) -> bool:
    """For what came unobserved. A rename dates its folder, and what is renamed, after the writes.

    All that may fall into one tick of the clock, but then at least nobody may still be writing.
    """
    parent = status_of(folder, paths.parent(path))
    if parent is None or parent.st_mtime_ns < status.st_mtime_ns:
        return False
    if stat.S_ISREG(status.st_mode) and status.st_ctime_ns == status.st_mtime_ns:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with suppress(OSError), durable.opened(folder.locate(path), flags) as fd:
            return has_no_writer(fd)
    return status.st_ctime_ns > status.st_mtime_ns


class Save:
    def __init__(
        self, folder: Folder, path: bytes, watched: bytes, moment_ns: int, observed: bool
    ) -> None:
        self.path = path
        self.watched = watched
        """The path that matches, which may lie in a folder that was renamed."""
        self.moment_ns = moment_ns
        self.snapshot: Snapshot | None = None
        self.care = 0
        self.in_order = observed
        """Whether the changes that are being read came after it. If not, the clock must tell."""
        self.is_spent = False
        """Whether the folder can no longer be had as it was."""
        self.gone: set[bytes] = set()
        self._folder = folder
        self._new: set[bytes] = set()
        self._changed: set[bytes] = set()

    def is_new(self, path: bytes) -> bool:
        return bool(self._new) and not self._new.isdisjoint(paths.lineage(path))

    def has_changed(self, path: bytes) -> bool:
        return bool(self._changed) and not self._changed.isdisjoint(paths.lineage(path))

    def note(self, change: Change) -> None:
        kind, path, origin = change.kind, change.path, change.origin
        if kind is Kind.OVERFLOW:
            self.is_spent = True
        elif kind in (Kind.CLOSED, Kind.FOUND) or self.is_new(path):
            return
        elif kind is Kind.GONE:
            parent = None if self.in_order else status_of(self._folder, paths.parent(path))
            if parent is None or parent.st_mtime_ns > self.moment_ns:
                self.gone.update(each for each in (path, *change.contents) if not self.is_new(each))
        elif not self.in_order:
            status = status_of(self._folder, path)
            if status and status.st_ctime_ns > self.moment_ns:
                is_new = kind is Kind.CREATED and stat.S_ISDIR(status.st_mode)
                if not (is_new and path in paths.lineage(self.path)):
                    (self._new if is_new else self._changed).add(path)
        elif kind is Kind.WRITTEN or change.replaces or path in self.gone:
            self._changed.add(path)
        elif origin is None or self.is_new(origin) or origin in (self.snapshot or ()):
            self._new.add(path)
        else:  # the checkpoint needs it under its old name
            self._changed.add(path)

    def close(self) -> None:
        if self.snapshot is not None:
            self.snapshot.close()
