"""Making files and folders survive a power cut.

A file's content is durable after its fsync, and its name after the fsync of its folder. A failed
fsync is never repeated: Linux may have dropped the data, and would then report success.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from ...model.blocks import Buffer

Path = str | bytes

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)
"""What file systems answer to a call that they lack."""


@contextmanager
def if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


class _Descriptor(int):
    def __enter__(self) -> int:
        return int(self)

    def __exit__(self, *_: object) -> None:
        os.close(self)


def opened(
    path: Path, flags: int, mode: int = 0o600, dir_fd: int | None = None
) -> "AbstractContextManager[int, None]":
    return _Descriptor(os.open(path, flags, mode, dir_fd=dir_fd))


def let_go(*fds: int | None) -> None:
    """Close descriptors whose data no longer matters. Linux frees each, whatever it reports."""
    for fd in fds:
        if fd is not None:
            with suppress(OSError):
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


def make_folders(path: str) -> None:
    """Like `mkdir -p`, and each new name is durable."""
    if os.path.isdir(path):
        return
    make_folders(os.path.dirname(path.rstrip("/")) or ".")
    try:
        os.mkdir(path)
    except FileExistsError:
        if not os.path.isdir(path):
            raise
    _sync_name(path)


def sync_path(path: str) -> None:
    """Make durable each name on the way to a folder, whoever made it."""
    path = os.path.realpath(path)
    while not os.path.ismount(path):
        _sync_name(path)
        path = os.path.dirname(path)


def _sync_name(path: str) -> None:
    with (
        if_supported(),
        suppress(PermissionError),
    ):  # a folder that may not be read cannot be synced
        sync_folder(os.path.dirname(os.path.abspath(path)))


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
    with if_supported():
        os.posix_fadvise(fd, offset, length, os.POSIX_FADV_DONTNEED)
