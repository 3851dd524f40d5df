"""Noticing a rename onto a watched name, and taking the folder as it was just then."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from ...model import paths
from ...model.errors import CheckpointError, reason
from . import inotify
from .folder import Folder
from .patterns import Patterns
from .snapshot import Snapshot

# A temporary file may match the pattern too, and shows what it is by being renamed.
_RENAME_WITHIN = 2.0
# Each of the program's writes is an event. The kernel merges those that gather meanwhile.
_BREATHER = 0.002


class Activity(NamedTuple):
    """The last change to a file of the job's that the watcher has seen."""

    at: float
    """By `time.monotonic`."""
    path: bytes
    likely_cause: str | None
    """Why changes are not becoming checkpoints, with the cure, if the watcher can tell."""


class _Rename:
    """A watched rename, and what has happened since."""

    def __init__(self, path: bytes) -> None:
        self.path = path
        self.new: set[bytes] = set()
        self.gone: set[bytes] = set()
        self.changed: set[bytes] = set()

    def note(self, mask: int, path: bytes) -> None:
        if mask & (inotify.MOVED_FROM | inotify.DELETE):
            if path not in self.new:
                self.gone.add(path)
        elif mask & inotify.CREATE and path not in self.gone:
            self.new.add(path)
        elif mask & (inotify.CREATE | inotify.MODIFY | inotify.MOVED_TO):
            self.changed.add(path)


class Watcher:
    def __init__(self, folder: Folder, patterns: Patterns, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._patterns = patterns
        self._warn = warn
        self._latest: _Rename | None = None
        # The first half of a rename, and the name that a watched one was last moved away to.
        self._leaving: bytes | None = None
        self._retired = b""
        self._written: dict[bytes, float] = {}
        self._last_change: tuple[float, bytes] | None = None
        self._likely_cause: str | None = None
        self._has_warned_of_write = False
        self._has_warned_of_loss = False
        try:
            self._inotify = inotify.Inotify(folder.path)
        except OSError as error:
            raise CheckpointError(self._cannot_watch(error)) from None
        self._add_tree(b"")

    def fileno(self) -> int:
        return self._inotify.fd

    @property
    def due(self) -> bool:
        return self._latest is not None

    @property
    def activity(self) -> Activity | None:
        """None does not prove that nothing has changed: inotify sees only this host's writes."""
        return self._last_change and Activity(*self._last_change, self._likely_cause)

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

    def _read(self) -> int:
        """Returns how many events there were."""
        number = 0
        for mask, path in self._inotify.events():
            number += 1
            if not self._folder.leaves_alone(path):
                self._last_change = time.monotonic(), path
            if mask & inotify.OVERFLOW:
                self._latest = None
                self._add_tree(b"")
                self._warn("files changed too fast to follow, so a checkpoint may be missed")
            elif mask & inotify.MOVED_TO and self._patterns.match(path):
                self._latest, self._likely_cause = _Rename(path), None
            elif self._latest is not None:
                self._latest.note(mask, path)
            if mask & (inotify.MOVED_FROM | inotify.DELETE):
                self._written.pop(path, None)
            elif mask & inotify.CLOSE_WRITE and self._patterns.match(path):
                self._written.setdefault(path, time.monotonic())
            if mask & inotify.MOVED_TO and self._leaving and self._patterns.match(self._leaving):
                self._retired = path
            self._leaving = path if mask & inotify.MOVED_FROM else None
            arrived = mask & inotify.IS_FOLDER and mask & (inotify.CREATE | inotify.MOVED_TO)
            if arrived and not self._folder.leaves_alone(path):
                self._add_tree(path)
        return number

    def look(self, take: Callable[[int], Snapshot]) -> Snapshot | None:
        """The folder as of the latest watched rename, if there has been one since the last look."""
        had_events = self._read()
        self._warn_of_writes(time.monotonic() - _RENAME_WITHIN)
        if (rename := self._latest) is None:
            if had_events:
                time.sleep(_BREATHER)
            return None
        try:
            return self._as_of(rename, take)
        finally:
            if self._latest is rename:
                self._latest = None

    def _as_of(self, rename: _Rename, take: Callable[[int], Snapshot]) -> Snapshot | None:
        try:
            moment_ns = os.lstat(self._folder.locate(rename.path)).st_ctime_ns
        except OSError:
            return None
        snapshot = take(moment_ns)
        self._read()
        replaced = rename.path in snapshot.unsteady and rename.path not in rename.changed
        # A newer rename has overtaken this one, or is about to.
        if (
            self._latest is not rename
            or replaced
            or not rename.gone.isdisjoint(paths.lineage(rename.path))
        ):
            snapshot.close()
            return None
        # The order of events shows what a coarse clock hides, and the clock shows writes by mmap.
        snapshot.note_changes(rename.changed)
        snapshot.leave_out(lambda path: not rename.new.isdisjoint(paths.lineage(path)))
        self._warn_of_loss(rename.gone - {each.entry.path for each in snapshot.sources})
        return snapshot

    def _warn_of_loss(self, missing: set[bytes]) -> None:
        """Deleting an older checkpoint just then is usual, and no loss."""
        for path in sorted(missing):
            older = self._patterns.cover(path) or self._retired in paths.lineage(path)
            if not (older or self._folder.leaves_alone(path) or self._has_warned_of_loss):
                self._has_warned_of_loss = True
                self._warn(
                    f"{paths.shown(path)} was deleted just after the watched rename, so the "
                    "checkpoint lacks it; if a resumed run needs it, use `ckpt commit`"
                )

    def _warn_of_writes(self, before: float) -> None:
        for path in [path for path, when in self._written.items() if when <= before]:
            del self._written[path]
            self._likely_cause = (
                f"{paths.shown(path)} was written in place, and --watch sees only renames; "
                "write it under another name and rename it, or call `ckpt commit`"
            )
            if not self._has_warned_of_write:
                self._has_warned_of_write = True
                self._warn(self._likely_cause)

    def close(self) -> None:
        self._warn_of_writes(time.monotonic())
        self._inotify.close()
