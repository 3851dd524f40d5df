"""A glance at a file, which is enough to tell appending from rewriting."""

import os
import stat
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from .....system.disk import durable
from .....system.writers import has_no_writer

_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_TAIL_BYTES = 256


class Growth(Enum):
    NONE = auto()
    APPENDED = auto()
    REWRITTEN = auto()


class Sample(NamedTuple):
    inode: int
    size: int
    mtime_ns: int
    tail: bytes

    def growth(self, location: bytes) -> Growth:
        """What has become of the file since."""
        with suppress(OSError), durable.opened(location, _FLAGS) as fd:
            now = os.fstat(fd)
            if now.st_ino == self.inode and _tail(fd, self.size) == self.tail:
                return Growth.APPENDED if now.st_size > self.size else Growth.NONE
        return Growth.REWRITTEN


def _tail(fd: int, size: int) -> bytes:
    return os.pread(fd, min(size, _TAIL_BYTES), max(size - _TAIL_BYTES, 0))


def sample(location: bytes) -> Sample | None:
    """None for all but a regular file."""
    with suppress(OSError):
        if stat.S_ISREG(os.lstat(location).st_mode):
            with durable.opened(location, _FLAGS) as fd:
                now = os.fstat(fd)
                return Sample(now.st_ino, now.st_size, now.st_mtime_ns, _tail(fd, now.st_size))
    return None


def is_surely_closed(location: bytes) -> bool:
    with suppress(OSError), durable.opened(location, _FLAGS) as fd:
        return has_no_writer(fd)
    return False
