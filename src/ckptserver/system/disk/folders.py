"""Walking and deleting trees, without following links and without recursion."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from .durable import FOLDER_FLAGS, let_go, opened

_NOT_EMPTY = (errno.ENOTEMPTY, errno.EEXIST)


def names_in(folder: bytes, dir_fd: int | None = None) -> list[bytes]:
    with opened(folder, FOLDER_FLAGS | os.O_NOFOLLOW, dir_fd=dir_fd) as fd:
        return [os.fsencode(name) for name in os.listdir(fd)]


def walk(root_fd: int) -> Iterator[tuple[bytes, os.stat_result]]:
    """Everything below a folder, each folder before its contents."""
    folders = [b""]
    while folders:
        prefix = folders.pop()
        for name in names_in(prefix or b".", root_fd):
            status = os.lstat(prefix + name, dir_fd=root_fd)
            yield prefix + name, status
            if stat.S_ISDIR(status.st_mode):
                folders.append(prefix + name + b"/")


def delete(path: str | bytes, dir_fd: int | None = None) -> None:
    """Like `rm -rf`, read-only folders too.

    It never enters a mount point: it deletes all else, and then raises EBUSY.
    """
    busy: list[OSError] = []
    # Each level: its parent's descriptor, its name, its own descriptor, the names left in it.
    levels: list[tuple[int | None, str | bytes, int, list[str]]] = []

    def unlink_or_enter(name: str | bytes, parent: int | None) -> None:
        try:
            try:
                os.unlink(name, dir_fd=parent)
            except IsADirectoryError:
                # Unlike st_dev, its answer also shows a bind mount.
                os.rmdir(name, dir_fd=parent)
        except FileNotFoundError:
            pass
        except OSError as error:
            if error.errno == errno.EBUSY:
                return busy.append(error)
            if error.errno not in _NOT_EMPTY:
                raise
            fd = open_writable_folder(name, parent)
            levels.append((parent, name, fd, names := []))
            names += os.listdir(fd)

    try:
        unlink_or_enter(path, dir_fd)
        while levels:
            parent, name, fd, names = levels[-1]
            if names:
                unlink_or_enter(names.pop(), fd)
            else:
                levels.pop()
                os.close(fd)
                try:
                    os.rmdir(name, dir_fd=parent)
                except OSError as error:
                    if not busy or error.errno not in _NOT_EMPTY:
                        raise
    finally:
        let_go(*(fd for _, _, fd, _ in levels))
    if busy:
        raise busy[0]


def open_writable_folder(name: str | bytes, dir_fd: int | None) -> int:
    """Open a real folder, never a link to one, and give its owner all rights to it."""
    try:
        fd = os.open(name, FOLDER_FLAGS | os.O_NOFOLLOW, dir_fd=dir_fd)
    except PermissionError:
        # By way of a descriptor, since chmod would follow a link that took the folder's place.
        with opened(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=dir_fd) as handle:
            os.chmod(f"/proc/self/fd/{handle}", stat.S_IRWXU)
            return os.open(".", FOLDER_FLAGS, dir_fd=handle)
    with suppress(OSError):  # someone else's folder may be writable all the same
        mode = stat.S_IMODE(os.fstat(fd).st_mode)
        if mode & stat.S_IRWXU != stat.S_IRWXU:
            os.fchmod(fd, mode | stat.S_IRWXU)
    return fd
