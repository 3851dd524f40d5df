"""Making many files durable with one `syncfs`, where that is both safe and quick."""

import errno
import os
import re
from collections.abc import Sequence
from contextlib import suppress

from .durable import UNSUPPORTED, read_file
from .filesystem import EXT4, XFS, kind_of, libc

# `syncfs` also waits for every other program's unwritten data.
_LITTLE_KIB = 16 << 10
_UNWRITTEN = re.compile(rb"^(?:Dirty|Writeback): +(\d+) kB", re.MULTILINE)
_SYNC_FILE_RANGE_WAIT_AFTER = 4


def suits(fd: int) -> bool:
    """On FUSE and some network file systems, `syncfs` succeeds without syncing anything."""
    with suppress(OSError):
        unwritten = _UNWRITTEN.findall(read_file("/proc/meminfo"))
        return sum(map(int, unwritten)) <= _LITTLE_KIB and kind_of(fd) in (EXT4, XFS)
    return False


def sync_all(fds: Sequence[int]) -> bool:
    """As good as an fsync of each, on one file system. False if a sandbox forbids the calls."""
    try:
        _sync_file_system(fds[0])
        # Before Linux 5.8 it hides write errors, and since then those from before its descriptor.
        for fd in fds:
            _raise_write_error(fd)
    except OSError as error:
        if error.errno in (*UNSUPPORTED, errno.EPERM):
            return False
        raise
    # ext4 without a journal writes its metadata after the flush that `syncfs` asks for.
    os.fsync(fds[0])
    return True


def _sync_file_system(fd: int) -> None:
    _check(libc().syncfs(fd))


def _raise_write_error(fd: int) -> None:
    _check(libc().sync_file_range(fd, 0, 0, _SYNC_FILE_RANGE_WAIT_AFTER))


def _check(result: int) -> None:
    if result:
        import ctypes

        raise OSError(number := ctypes.get_errno(), os.strerror(number))
