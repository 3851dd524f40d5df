"""The spool's `cache/`: copies of the bucket's data, of which the least recently used go first.

Data never changes under its id, so a copy cannot be out of date.
"""

import os
import threading
from collections import OrderedDict
from concurrent.futures import Future
from functools import partial

from attrs import define, field

from ....model.errors import Damaged
from ....model.summary import Summary
from ....system.stalls import Outlet
from ...local.disk import LocalDisk
from ...local.reader import read_summary
from ..layout import is_id, new_id
from .packs import PackMap

_TEMPORARY = ".tmp"
_FILE_COST = 4096
_DELETE_SECONDS = 2.0


@define(eq=False)
class Copy:
    """A folder that is laid out as a checkpoint."""

    data_id: str
    folder: str
    size: int = 0
    whole: bool = False
    """Stored through this server, and synced. Any other copy is filled a pack at a time."""
    has_manifest: bool = False
    has_folders: bool = False
    packs: dict[int, Future[None]] = field(factory=dict)
    pack_map: PackMap | None = None
    readers: int = 0
    lock: threading.RLock = field(factory=threading.RLock)


def _cost(summary: Summary) -> int:
    return summary.stored_bytes + summary.entries_bytes + (summary.files + 2) * _FILE_COST


class Cache:
    """Copies that are being read stay, even beyond the limit."""

    def __init__(self, disk: LocalDisk, limit: int | None) -> None:
        self.size = 0
        self.trash = disk.trash
        self._folder = folder = disk.layout.cache
        self._space = disk.space
        self._limit = disk.space().total // 2 if limit is None else limit
        self._lock = threading.Lock()
        self._deleting = Outlet(_DELETE_SECONDS)
        self._copies: OrderedDict[str, Copy] = OrderedDict()
        os.makedirs(folder, 0o700, exist_ok=True)
        with os.scandir(folder) as entries:
            found = sorted(entries, key=lambda entry: entry.stat().st_mtime)
        for entry in found:
            if is_id(entry.name):
                self._take_in(entry.name)
            elif entry.name.endswith(_TEMPORARY):  # nothing says how much of it is there
                self.trash.add(entry.path)

    def adopt(self, folder: str, data_id: str) -> None:
        """Take a synced folder whose data is in the bucket."""
        os.rename(folder, f"{self._folder}/{data_id}")
        self._take_in(data_id)

    def _take_in(self, data_id: str) -> None:
        folder = f"{self._folder}/{data_id}"
        try:
            copy = Copy(data_id, folder, _cost(read_summary(folder)), whole=True, has_manifest=True)
        except Damaged:
            return self.trash.add(folder)
        with self._lock:
            self._forget(self._copies.get(data_id))
            self._copies[data_id] = copy
            self.size += copy.size
            return self._shrink_to(self._limit)

    def hold(self, data_id: str) -> Copy:
        """The copy that there is, or an empty one."""
        with self._lock:
            if (copy := self._copies.get(data_id)) is None:
                copy = Copy(data_id, f"{self._folder}/{data_id}-{new_id()}{_TEMPORARY}")
                self._copies[data_id] = copy
            self._copies.move_to_end(data_id)
            copy.readers += 1
            return copy

    def release(self, copy: Copy) -> None:
        with self._lock:
            copy.readers -= 1
            if not copy.readers:
                copy.pack_map = None
                if not copy.has_manifest:
                    self._forget(copy)
                if not self._has(copy):
                    self._delete(copy)
                self._shrink_to(self._limit)

    def grow(self, copy: Copy, size: int, files: int) -> None:
        """Call before writing to a copy."""
        cost = size + files * _FILE_COST
        short = max(2 * cost - self._space().free, 0)
        with self._lock:
            if self._has(copy):
                copy.size += cost
                self.size += cost
            self._shrink_to(min(self._limit, self.size - short))
        if short:
            self.trash.empty()

    def drop(self, data_id: str, only: Copy | None = None) -> None:
        """Its present readers keep it."""
        with self._lock:
            self._forget(only or self._copies.get(data_id))

    def clear(self) -> None:
        with self._lock:
            self._shrink_to(0)

    def _shrink_to(self, limit: int) -> None:
        excess, doomed = self.size - limit, []
        for copy in self._copies.values():
            if excess <= 0:
                break
            if not copy.readers:
                doomed.append(copy)
                excess -= copy.size
        for copy in doomed:
            self._forget(copy)

    def _has(self, copy: Copy) -> bool:
        return self._copies.get(copy.data_id) is copy

    def _forget(self, copy: Copy | None) -> None:
        if copy is not None and self._has(copy):
            del self._copies[copy.data_id]
            self.size -= copy.size
            if not copy.readers:
                self._delete(copy)

    def _delete(self, copy: Copy) -> None:
        # Callers hold the lock, which every restore needs. The next start finds what fails here.
        self._deleting.submit(partial(self.trash.add, copy.folder))
