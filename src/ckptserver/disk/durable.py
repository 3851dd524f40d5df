"""Making files and folders survive a power cut.

A file's content is durable after its fsync, and its name after the fsync of its folder. A failed
fsync is never repeated: Linux may have dropped the data, and would then report success.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..model.blocks import Buffer

Path = str | bytes

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY
_BATCH_FILES = 128


@contextmanager
def opened(path: Path, flags: int, mode: int = 0o600, dir_fd: int | None = None) -> Iterator[int]:
    fd = os.open(path, flags, mode, dir_fd=dir_fd)
    try:
        yield fd
    finally:
        os.close(fd)


def read_file(path: Path, dir_fd: int | None = None) -> bytes:
    with opened(path, os.O_RDONLY, dir_fd=dir_fd) as fd:
        return b"".join(iter(lambda: os.read(fd, 1 << 16), b""))


def write_all(fd: int, data: Buffer) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def sync_folder(path: Path, dir_fd: int | None = None) -> None:
    with opened(path, FOLDER_FLAGS, dir_fd=dir_fd) as fd:
        os.fsync(fd)


def make_folders(path: str, mode: int = 0o777) -> None:
    """Like `mkdir -p`, and each new name is durable."""
    if os.path.isdir(path):
        return
    parent = os.path.dirname(os.path.abspath(path))
    make_folders(parent)
    try:
        os.mkdir(path, mode)
    except FileExistsError:
        if not os.path.isdir(path):
            raise
    sync_folder(parent)


def replace_file(path: str, content: bytes, like: os.stat_result | None = None) -> None:
    """Afterwards, or after any crash, `path` holds the old content or the new, whole.

    It takes the owner and the mode of `like`, and is otherwise private.
    """
    temporary = path + ".new"
    try:
        with opened(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW) as fd:
            if like is not None:
                os.fchown(fd, like.st_uid, like.st_gid)
                os.fchmod(fd, like.st_mode & 0o777)
            write_all(fd, content)
            os.fsync(fd)
        os.rename(temporary, path)
    except OSError:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    sync_folder(os.path.dirname(path) or ".")


def start_writeback(fd: int, offset: int = 0, length: int = 0) -> None:
    # On Linux this advice starts writing the dirty pages, and does not wait for them.
    os.posix_fadvise(fd, offset, length, os.POSIX_FADV_DONTNEED)


class SyncBatch:
    """Syncs files many at a time, so that they share the disk's and the journal's round trips.

    Each stays open until its fsync, because a later descriptor might not hear of a write error.
    """

    def __init__(self) -> None:
        self._fds: list[int] = []

    def add(self, fd: int) -> None:
        """Takes over the descriptor, even when it raises."""
        self._fds.append(fd)
        start_writeback(fd)
        if len(self._fds) >= _BATCH_FILES:
            self.sync()

    def sync(self) -> None:
        while self._fds:
            fd = self._fds.pop()
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def abandon(self) -> None:
        while self._fds:
            with suppress(OSError):
                os.close(self._fds.pop())
