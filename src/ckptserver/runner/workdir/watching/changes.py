"""What happens anywhere below the job's folder, from inotify's events for each folder."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from ....model import paths
from ....model.errors import CheckpointError, reason
from ..folder import Folder
from . import inotify


class Kind(Enum):
    CREATED = auto()
    WRITTEN = auto()
    CLOSED = auto()
    RENAMED = auto()
    GONE = auto()
    FOUND = auto()
    """It came, in some way, while its folder was not being watched."""
    OVERFLOW = auto()


class Change(NamedTuple):
    kind: Kind
    path: bytes
    origin: bytes | None = None
    """The name before a rename, unless that was outside the folder."""
    replaces: bool = False
    contents: tuple[bytes, ...] = ()
    """Of a folder that was renamed."""


class Changes:
    def __init__(self, folder: Folder, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        self._names: dict[bytes, set[bytes]] = {}
        self._leaving: bytes | None = None  # the first half of a rename
        try:
            self._inotify = inotify.Inotify(folder.path)
        except OSError as error:
            raise CheckpointError(self._cannot_watch(error)) from None
        self.at_start = self._watch_tree(b"")

    def fileno(self) -> int:
        return self._inotify.fd

    def _cannot_watch(self, error: OSError) -> str:
        return (
            f"cannot watch all of {self._folder.name} ({reason(error)}); have the limits in "
            "/proc/sys/fs/inotify raised, --exclude some folders, or use `ckpt commit`"
        )

    def _watch(self, folder: bytes) -> None:
        self._names[folder] = set()
        try:
            self._inotify.add(folder)
        except (FileNotFoundError, NotADirectoryError):
            pass  # it was renamed or deleted, and the event for that will follow
        except OSError as error:
            self._warn(self._cannot_watch(error))

    def _watch_tree(self, top: bytes) -> list[bytes]:
        """Returns its contents. Each folder is listed after its watch is added, to miss nothing."""
        found = []
        self._watch(top)
        try:
            for path, is_folder in self._folder.walk(top):
                found.append(path)
                self._names.setdefault(paths.parent(path), set()).add(path)
                if is_folder:
                    self._watch(path)
        except OSError as error:
            self._warn(self._cannot_watch(error))
        return found

    def read(self) -> Iterator[Change]:
        """All so far, but for those of what the job leaves alone."""
        for mask, path in self._inotify.events():
            origin, self._leaving = self._leaving, path if mask & inotify.MOVED_FROM else None
            if mask & inotify.OVERFLOW:
                yield Change(Kind.OVERFLOW, b"")
                yield from (Change(Kind.FOUND, each) for each in self._watch_tree(b""))
            elif not self._folder.leaves_alone(path):
                yield from self._changes(mask, path, origin)

    def _changes(self, mask: int, path: bytes, origin: bytes | None) -> Iterator[Change]:
        names = self._names.setdefault(paths.parent(path), set())
        if mask & (inotify.MOVED_FROM | inotify.DELETE):
            names.discard(path)
            yield Change(Kind.GONE, path, contents=tuple(self._forget(path)))
        elif mask & (inotify.CREATE | inotify.MOVED_TO):
            replaces = path in names
            names.add(path)
            contents = self._watch_tree(path) if mask & inotify.IS_FOLDER else []
            if mask & inotify.MOVED_TO:
                yield Change(Kind.RENAMED, path, origin, replaces, tuple(contents))
            else:
                yield Change(Kind.CREATED, path)
                yield from (Change(Kind.FOUND, each) for each in contents)
        else:
            yield Change(Kind.WRITTEN if mask & inotify.MODIFY else Kind.CLOSED, path)

    def _forget(self, folder: bytes) -> Iterator[bytes]:
        for path in self._names.pop(folder, ()):
            yield path
            yield from self._forget(path)

    def close(self) -> None:
        self._inotify.close()
