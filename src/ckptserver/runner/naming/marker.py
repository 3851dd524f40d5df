"""A file on this host that says which work has had a name since the scheduler started the job.

The server learns of the work only with a checkpoint, and not at all when a finished job is met
again. Where /tmp cannot be used, names are chosen by the checkpoints alone.
"""

import fcntl
import os
import stat
import time
from contextlib import suppress
from functools import cache
from glob import glob
from itertools import count

from ...model.blocks import digest_of
from ...system.disk import durable
from .work import Work

# Not TMPDIR, which may be DIR, and may differ between calls.
_ROOT = "/tmp"
_KEPT_SECONDS = 7 * 24 * 3600


def _is_private(path: str) -> bool:
    with suppress(OSError):
        status = os.lstat(path)
        is_own = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
        return is_own and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return False


@cache
def _private_folder(usual: str) -> str:
    """Anyone may have taken the usual name, so it gets a number then. One in use is kept."""
    for path in sorted(glob(f"{usual}-*")):
        if _is_private(path):
            return path
    path, numbers = usual, count(2)
    while not _is_private(path):
        if os.path.lexists(path):
            if not _is_private(path):  # another call may have made it just now
                path = f"{usual}-{next(numbers)}"
            continue
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
            if not _is_private(path):  # this file system keeps no owners or modes
                os.rmdir(path)
                raise PermissionError
    return path


def _prune(folder: str) -> None:
    """Removes the old markers that no process holds."""
    for name in os.listdir(folder):
        path = f"{folder}/{name}"
        with suppress(OSError):
            if os.lstat(path).st_mtime < time.time() - _KEPT_SECONDS:
                with durable.opened(path, os.O_WRONLY | os.O_NONBLOCK) as fd:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.unlink(path)


class Marker:
    def __init__(self, *facts: object) -> None:
        self._name = digest_of(ascii(facts).encode()).hex()[:32]

    def _checked_path(self) -> str:
        return f"{_private_folder(f'{_ROOT}/ckpt-run-{os.geteuid()}')}/{self._name}"

    def read(self) -> Work | None:
        with suppress(OSError):
            return Work.parse(durable.read_file(self._checked_path()))
        return None

    def hold(self, work: Work) -> bool:
        """Until this process ends. False if another holds it."""
        with suppress(OSError):
            path = self._checked_path()
            fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(fd)
                return False
            os.ftruncate(fd, 0)
            durable.write_all(fd, work.text().encode())
            _prune(os.path.dirname(path))
        return True
