"""Deleting is a rename into `trash/`. The files go when the last reader has left."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...system.disk import durable, folders
from ...system.holds import Holds
from .layout import scratch_names


class Trash:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._readers = Holds[int]()
        self._came_from: dict[str, str] = {}
        self._lock = threading.Lock()
        self._emptying = threading.Lock()
        self.has_work = True

    def add(self, path: str) -> None:
        name = os.urandom(16).hex()
        with self._lock:
            self._came_from[name] = os.path.dirname(path)
        try:
            os.rename(path, f"{self._folder}/{name}")
        except OSError:
            with self._lock:
                del self._came_from[name]
            raise
        self.has_work = True

    @contextmanager
    def on_failure(self, path: str) -> Iterator[None]:
        """For the syncs after a rename: a name that is not durable must not stay."""
        try:
            yield
        except OSError:
            with suppress(OSError):
                self.add(path)
            raise

    def hold(self, inode: int) -> None:
        self._readers.hold(inode)

    def release(self, inode: int) -> None:
        self._readers.release(inode)
        self.has_work = True

    def empty(self) -> None:
        """Delete all that nobody reads. Raises the first error after trying the rest."""
        with self._emptying:
            self.has_work = False
            names = [name for name in scratch_names(self._folder) if not self._is_held(name)]
            with self._lock:
                sources = {self._came_from.get(name, self._folder) for name in names}
            # Otherwise a power cut could bring back a checkpoint's name without its files.
            for source in sources:
                with suppress(FileNotFoundError):
                    durable.sync_folder(source)
            errors = []
            for name in names:
                try:
                    folders.delete(f"{self._folder}/{name}")
                except OSError as error:
                    errors.append(error)
                with self._lock:
                    self._came_from.pop(name, None)
            if errors:
                raise errors[0]

    def _is_held(self, name: str) -> bool:
        return os.lstat(f"{self._folder}/{name}").st_ino in self._readers
