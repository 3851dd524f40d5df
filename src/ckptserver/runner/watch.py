"""Noticing a rename onto a watched name, and taking the folder as it was just then."""

import os
import time
from collections.abc import Callable

from ..model import paths
from ..model.errors import CheckpointError, reason
from . import inotify
from .folder import Folder
from .patterns import Patterns, lineage
from .snapshot import Snapshot

# A temporary file may match the pattern too, and shows what it is by being renamed.
_RENAME_WITHIN = 2.0


class Watcher:
    def __init__(self, folder: Folder, patterns: Patterns, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._patterns = patterns
        self._warn = warn
        self._renamed: bytes | None = None
        # Since the latest watched rename: the names that are new, and those that were taken away.
        self._new: set[bytes] = set()
        self._gone: set[bytes] = set()
        self._written: dict[bytes, float] = {}
        self._has_warned = False
        self._taking = False
        try:
            self._inotify = inotify.Inotify(folder.path)
        except OSError as error:
            raise CheckpointError(self._cannot_watch(error)) from None
        self._add_tree(b"")

    def fileno(self) -> int:
        return self._inotify.fd

    @property
    def due(self) -> bool:
        return self._renamed is not None

    def _cannot_watch(self, error: OSError) -> str:
        return (
            f"cannot watch all of {self._folder.name} ({reason(error)}); have the limits in "
            "/proc/sys/fs/inotify raised, --exclude some folders, or use `ckpt commit`"
        )

    def _add_tree(self, top: bytes) -> None:
        try:
            self._inotify.add(top)
            for path, is_folder in self._folder.walk(top):
                if is_folder:
                    self._inotify.add(path)
        except (FileNotFoundError, NotADirectoryError):
            pass  # it was renamed, and the event for that will follow
        except OSError as error:
            self._warn(self._cannot_watch(error))

    def _read(self) -> None:
        for mask, path in self._inotify.events():
            if mask & inotify.OVERFLOW:
                self._renamed = None
                self._add_tree(b"")
                self._warn("files changed too fast to follow, so a checkpoint may be missed")
            elif mask & inotify.MOVED_TO and self._patterns.match(path):
                self._renamed = path
                self._new.clear()
                self._gone.clear()
            elif mask & (inotify.MOVED_FROM | inotify.DELETE):
                self._written.pop(path, None)
                if self._tracking and path not in self._new:
                    self._gone.add(path)
            elif mask & inotify.CREATE and self._tracking and path not in self._gone:
                self._new.add(path)
            elif mask & inotify.CLOSE_WRITE and self._patterns.match(path):
                self._written.setdefault(path, time.monotonic())
            arrived = mask & inotify.IS_FOLDER and mask & (inotify.CREATE | inotify.MOVED_TO)
            if arrived and not self._folder.leaves_alone(path):
                self._add_tree(path)

    @property
    def _tracking(self) -> bool:
        return self._taking or self.due

    def look(self, take: Callable[[int], Snapshot]) -> Snapshot | None:
        """The folder as of the latest watched rename, if there has been one since the last look."""
        self._read()
        self._warn_of_writes(time.monotonic() - _RENAME_WITHIN)
        renamed, self._renamed = self._renamed, None
        if renamed is None:
            return None
        try:
            moment_ns = os.lstat(self._folder.locate(renamed)).st_ctime_ns
        except OSError:
            return None
        snapshot = take(moment_ns)
        self._taking = True
        self._read()
        self._taking = False
        # A newer rename has overtaken this one, or is about to.
        if self.due or renamed in snapshot.unsteady or not self._gone.isdisjoint(lineage(renamed)):
            snapshot.close()
            return None
        snapshot.leave_out(lambda path: not self._new.isdisjoint(lineage(path)))
        return snapshot

    def _warn_of_writes(self, before: float) -> None:
        for path in [path for path, when in self._written.items() if when <= before]:
            del self._written[path]
            if not self._has_warned:
                self._has_warned = True
                self._warn(
                    f"{paths.shown(path)} was written in place, and --watch sees only renames; "
                    "write it under another name and rename it, or call `ckpt commit`"
                )

    def close(self) -> None:
        self._warn_of_writes(time.monotonic())
        self._inotify.close()
