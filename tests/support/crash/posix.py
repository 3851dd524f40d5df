"""What a power cut may leave of a folder, if the file system promises no more than POSIX.

A file's content is durable as of its last fsync. A name is durable as of its folder's last
fsync; any later change of a name may or may not have reached the disk, in any order. The one
further assumption is that a synced rename has also taken the old name away. Linux's `syncfs`
counts as an fsync of everything.
"""

import errno
import os
import stat
import threading
from contextlib import contextmanager

from tests.support.crash.calls import (
    CHANGING,
    NAMING,
    SYNCING,
    changes_disk,
    intercepted,
    os_error,
)

FOLDER = None
"""In an image a path stands for this, for a file's bytes, or for a link's text."""


class Disk:
    """Watches the real calls. After each, `images` gains what a cut at that moment could leave.

    The images are: none of the unsynced names, all of them, each alone, and all but each.
    """

    def __init__(self, root, matters, moment):
        self.images = {}
        """For each image, the values that `moment` had while it was possible."""
        self.syncs_left = None
        """When it runs out, every change fails, as if the process had been killed."""
        self._matters, self._moment = matters, moment
        self._handles, self._kinds, self._synced = {}, {}, {}
        self._lock = threading.RLock()
        self._path = os.path.realpath(root)
        self._root = self._hold(self._path)
        self._sync_all(self._root)

    @contextmanager
    def watching(self):
        try:
            with intercepted(CHANGING, self._hook):
                yield self
        finally:
            for handle in self._handles.values():
                os.close(handle)

    def _hook(self, name, call):
        if not changes_disk(name, call) or (name == "write" and not self._inside(call.args[0])):
            return call()
        with self._lock:
            syncs = name in SYNCING and self._inside(call.args[0])
            if self.syncs_left is not None:
                self.syncs_left -= syncs
                if self.syncs_left < 0:
                    raise os_error(errno.EIO)
            result = call()
            if syncs and name == "syncfs":
                self._sync_all(self._root)
            elif syncs:
                self._sync(self._hold(f"/proc/self/fd/{call.args[0]}", follow=True))
            if syncs or name in NAMING:
                self.look()
            return result

    def _inside(self, fd):
        return (os.readlink(f"/proc/self/fd/{fd}") + "/").startswith(self._path + "/")

    def _hold(self, path, follow=False):
        """An open handle keeps the inode readable, and its number from being used again."""
        handle = os.open(path, os.O_PATH | (0 if follow else os.O_NOFOLLOW))
        status = os.fstat(handle)
        if self._handles.setdefault(status.st_ino, handle) != handle:
            os.close(handle)
        self._kinds[status.st_ino] = stat.S_IFMT(status.st_mode)
        return status.st_ino

    def _now(self, inode):
        path = f"/proc/self/fd/{self._handles[inode]}"
        if self._kinds[inode] == stat.S_IFREG:
            with open(path, "rb") as file:
                return file.read()
        return {name: self._hold(f"{path}/{name}") for name in os.listdir(path)}

    def _sync(self, inode):
        state = self._now(inode)
        if isinstance(state, dict):
            arrived = {*state.values()}
            for other, names in self._synced.items():
                if isinstance(names, dict):
                    self._synced[other] = {n: i for n, i in names.items() if i not in arrived}
        self._synced[inode] = state

    def _sync_all(self, inode):
        if self._kinds[inode] != stat.S_IFLNK:
            self._sync(inode)
        if self._kinds[inode] == stat.S_IFDIR:
            for child in self._synced[inode].values():
                self._sync_all(child)

    def look(self):
        with self._lock:
            folders = {}
            self._survey(self._root, "", folders)
            unsynced = {
                (inode, name)
                for inode, names in folders.items()
                for name, (old, new) in names.items()
                if old != new
            }
            singles = [{each} for each in unsynced]
            for reached in (set(), unsynced, *singles, *(unsynced - each for each in singles)):
                image = frozenset(self._image(self._root, "", folders, reached))
                self.images.setdefault(image, set()).add(self._moment())

    def _survey(self, inode, prefix, folders):
        old, new = self._synced.get(inode, {}), self._now(inode)
        names = [name for name in old | new if self._matters(prefix + name)]
        folders[inode] = {name: (old.get(name), new.get(name)) for name in names}
        for name, children in folders[inode].items():
            for child in {*children} - {None}:
                if self._kinds[child] == stat.S_IFDIR:
                    self._survey(child, f"{prefix}{name}/", folders)

    def _image(self, inode, prefix, folders, reached):
        for name, (old, new) in folders[inode].items():
            child = new if (inode, name) in reached else old
            kind = self._kinds.get(child)
            if kind == stat.S_IFDIR:
                yield prefix + name, FOLDER
                yield from self._image(child, f"{prefix}{name}/", folders, reached)
            elif kind == stat.S_IFLNK:
                yield prefix + name, os.readlink("", dir_fd=self._handles[child])
            elif kind == stat.S_IFREG:
                yield prefix + name, self._synced.get(child, b"")


def materialize(image, root):
    root.mkdir()
    for path, content in sorted(image, key=lambda each: each[0]):
        if content is FOLDER:
            (root / path).mkdir()
        elif isinstance(content, str):
            (root / path).symlink_to(content)
        else:
            (root / path).write_bytes(content)
    return root


def never_offered(path):
    return path.partition("spool/")[2] in ("uploads", "trash", "ballast", "lock", "TransferLog")
