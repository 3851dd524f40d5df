"""The folder that a restore fills, on whatever file system and with whoever's rights."""

import errno
import os
import stat
import time
from collections.abc import Callable
from functools import partial

from ...model.errors import reason
from ...model.tree import LINK, Entry
from ...system.disk import durable

# Neither setuid nor setgid.
SAFE_MODE_BITS = 0o1777
_REFUSED = (errno.EPERM, errno.EACCES, *durable.UNSUPPORTED)


class EntryError(OSError):
    """Its `filename` is a path of the checkpoint."""


class naming:  # a class, since a generator would cost more than a small file's write
    """Turns an OSError into an EntryError."""

    def __init__(self, path: bytes) -> None:
        self._path = path

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError) and not isinstance(error, EntryError):
            raise EntryError(error.errno, reason(error), self._path) from None


def is_folder(path: bytes, dir_fd: int) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(path, dir_fd=dir_fd).st_mode)
    except FileNotFoundError:
        return False


def has_metadata(status: os.stat_result, entry: Entry) -> bool:
    same_mode = entry.kind == LINK or stat.S_IMODE(status.st_mode) == entry.mode & SAFE_MODE_BITS
    return same_mode and status.st_mtime_ns == entry.mtime_ns


class Target:
    def __init__(self, name: str, fd: int, warn: Callable[[str], object]) -> None:
        self.name = name
        self.fd = fd
        self._warn = warn
        self._refused: set[str] = set()

    def locate(self, path: bytes) -> bytes:
        return os.path.join(os.fsencode(self.name), path)

    def note_refusal(self, action: str, path: bytes, error: OSError) -> None:
        if action not in self._refused:
            self._refused.add(action)
            self._warn(
                f"cannot {action} {os.fsdecode(self.locate(path))}, nor perhaps of others: "
                f"{reason(error)}; the restore goes on without that"
            )

    def _if_allowed(self, action: str, path: bytes, call: Callable[[], None]) -> None:
        try:
            call()
        except OSError as error:
            if error.errno not in _REFUSED:
                raise
            self.note_refusal(action, path, error)

    def set_metadata(self, fd: int, entry: Entry) -> None:
        """Of a file or a folder, where it is not right already."""
        status = os.fstat(fd)
        # A setgid bit that a folder has inherited is how a site shares files.
        mode = entry.mode & SAFE_MODE_BITS | status.st_mode & stat.S_ISGID
        if stat.S_IMODE(status.st_mode) != mode:
            self._if_allowed("set the mode of", entry.path, partial(os.fchmod, fd, mode))
        if status.st_mtime_ns != entry.mtime_ns:
            self._if_allowed(
                "set the mtime of", entry.path, partial(os.utime, fd, ns=_times(entry))
            )

    def make_link(self, entry: Entry, name: bytes, folder: int) -> None:
        os.symlink(entry.target, name, dir_fd=folder)
        touch = partial(os.utime, name, ns=_times(entry), dir_fd=folder, follow_symlinks=False)
        self._if_allowed("set the mtime of", entry.path, touch)

    def sync_folder(self, fd: int) -> None:
        self._if_allowed("sync the folders of", b"", partial(os.fsync, fd))


def _times(entry: Entry) -> tuple[int, int]:
    # Scratch file systems purge by the access time.
    return time.time_ns(), entry.mtime_ns


def creation_mode(entry: Entry, needed: int) -> int:
    """As near to the stored mode as the restore can work with, in case chmod is refused."""
    return entry.mode & 0o777 | needed
