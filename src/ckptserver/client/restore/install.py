"""Moving staged files into place.

Every step goes through descriptors of real folders, opened one name at a time without following
links. So nothing that the target holds can lead a write outside it.
"""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import closing, suppress

from ...model import paths
from ...model.errors import CheckpointError
from ...model.tree import FOLDER, LINK, Entry
from ...system.disk import durable, folders
from .marker import EVERYTHING, clear_marker, set_marker
from .staging import SAFE_MODE_BITS, Staging

OnStray = Callable[[int, bytes, bytes], None]
"""Deals with something that the checkpoint lacks, given its folder, its name and its path."""


def delete_stray(folder: int, name: bytes, path: bytes) -> None:
    try:
        folders.delete(name, folder)
    except OSError as error:
        if error.errno != errno.EBUSY:  # a mount point, or what NFS keeps of an open file
            raise


class _Cursor:
    """The descriptors on the way to one folder."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._way: list[tuple[bytes, int]] = []
        self._at = b""

    def enter(self, path: bytes) -> int:
        if path != self._at:
            self._at = b"/"
            names = path.split(b"/") if path else []
            while [name for name, _ in self._way] != names[: len(self._way)]:
                os.close(self._way.pop()[1])
            for name in names[len(self._way) :]:
                self._way.append((name, folders.open_writable_folder(name, self._fd)))
            self._at = path
        return self._fd

    @property
    def _fd(self) -> int:
        return self._way[-1][1] if self._way else self._root

    def close(self) -> None:
        self.enter(b"")


def _is_folder(path: bytes, dir_fd: int) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(path, dir_fd=dir_fd).st_mode)
    except FileNotFoundError:
        return False


def check_fits(root: int, entries: list[Entry], target: str) -> None:
    """Refuse, before anything changes, to delete a folder's contents for a file of its name."""
    real = {b""}
    for entry in entries:
        with suppress(PermissionError):
            if paths.parent(entry.path) in real and _is_folder(entry.path, root):
                if entry.kind == FOLDER:
                    real.add(entry.path)
                elif folders.names_in(entry.path, root):
                    raise CheckpointError(
                        f"{os.path.join(target, paths.shown(entry.path))} is a folder with files "
                        f"in it, and the checkpoint has a {entry.kind} of that name; move it away, "
                        "or restore with --exact",
                        "local-io",
                    )


def install(
    root: int, key: bytes, staging: Staging, entries: list[Entry], on_stray: OnStray | None
) -> None:
    """With no `on_stray`, other files stay."""
    tops = [entry.path for entry in entries if b"/" not in entry.path]
    set_marker(root, key, [*tops, EVERYTHING] if on_stray else tops)
    subfolders = [entry for entry in entries if entry.kind == FOLDER]
    with closing(_Cursor(root)) as cursor:
        for entry in entries:
            parent, _, name = entry.path.rpartition(b"/")
            _place(cursor.enter(parent), name, entry, staging, on_stray)
        if on_stray is not None:
            _clear_strays(cursor, entries, on_stray)
        # Last, and the deepest first: filling a folder changes its mtime and needs its rights.
        for entry in sorted(subfolders, key=lambda each: each.path.split(b"/"), reverse=True):
            _settle_folder(cursor.enter(entry.path), entry)
    os.fsync(root)
    clear_marker(root, key)
    os.fsync(root)


def _place(
    folder: int, name: bytes, entry: Entry, staging: Staging, on_stray: OnStray | None
) -> None:
    if entry.kind == FOLDER:
        if not _is_folder(name, folder):
            # Another rank may make it at any moment.
            with suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(name, dir_fd=folder)
            with suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=folder)
        return
    try:
        _move(staging, entry, folder, name)
    except IsADirectoryError:
        if on_stray is not None:
            on_stray(folder, name, entry.path)
        with suppress(FileNotFoundError):
            os.rmdir(name, dir_fd=folder)
        _move(staging, entry, folder, name)


def _move(staging: Staging, entry: Entry, folder: int, name: bytes) -> None:
    staged = staging.name_of(entry)
    try:
        os.rename(staged, name, src_dir_fd=staging.fd, dst_dir_fd=folder)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # Another file system is mounted inside the target.
        folders.delete(staging.name, folder)
        try:
            _copy(staging, entry, folder, staging.name)
            os.rename(staging.name, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(staging.name, dir_fd=folder)
            raise


def _copy(staging: Staging, entry: Entry, folder: int, name: bytes) -> None:
    staged, times = staging.name_of(entry), (entry.mtime_ns, entry.mtime_ns)
    if entry.kind == LINK:
        os.symlink(entry.target, name, dir_fd=folder)
        return os.utime(name, ns=times, dir_fd=folder, follow_symlinks=False)
    os.chmod(staged, 0o600, dir_fd=staging.fd)
    with (
        durable.opened(staged, os.O_RDONLY, dir_fd=staging.fd) as source,
        durable.opened(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder) as copy,
    ):
        while os.sendfile(copy, source, None, 1 << 30):
            pass
        os.fchmod(copy, entry.mode & SAFE_MODE_BITS)
        os.utime(copy, ns=times)
        return os.fsync(copy)


def _clear_strays(cursor: _Cursor, entries: list[Entry], on_stray: OnStray) -> None:
    wanted = {entry.path for entry in entries}
    for parent in (b"", *(entry.path for entry in entries if entry.kind == FOLDER)):
        folder = cursor.enter(parent)
        for name in map(os.fsencode, os.listdir(folder)):
            path = parent + b"/" + name if parent else name
            if path not in wanted and not paths.is_reserved(path):
                on_stray(folder, name, path)


def _settle_folder(folder: int, entry: Entry) -> None:
    status = os.fstat(folder)
    # Only a folder's owner may set these, and someone else's folder is as they want it.
    if os.geteuid() in (0, status.st_uid):
        os.utime(folder, ns=(entry.mtime_ns, entry.mtime_ns))
        # A setgid bit that the folder has inherited is how a site shares files.
        os.fchmod(folder, entry.mode & SAFE_MODE_BITS | status.st_mode & stat.S_ISGID)
    os.fsync(folder)
