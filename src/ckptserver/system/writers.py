"""Whether a process on this host may still write to a file."""

import fcntl
import os
import re
import signal
import time
from contextlib import suppress
from functools import lru_cache

from .disk import durable

_WRITABLE_MAPPING = re.compile(rb"^\S+ .w.s \S+ \S+ (\d+)", re.MULTILINE)


def has_no_writer(fd: int) -> bool:
    """Linux refuses a read lease on a file that is open for writing, and where it cannot tell."""
    try:
        # A writer who comes just now would otherwise send us SIGIO, which is fatal.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return False
    return True


def is_mapped(fd: int) -> bool:
    """For writing. Writes to a page that is already dirty then change no time of the file's."""
    if has_no_writer(fd):
        return False
    # NFS refuses most leases, so the mappings are listed once for all files that are not new.
    status, second = os.fstat(fd), int(time.time())
    is_new = abs(status.st_mtime - second) < 2
    return status.st_ino in (_mapped_inodes() if is_new else _mapped_inodes_in(second))


@lru_cache(maxsize=1)
def _mapped_inodes_in(second: int) -> set[int]:
    return _mapped_inodes()


def _mapped_inodes() -> set[int]:
    """Without their devices, since Btrfs and overlays show other ones here."""
    found: set[int] = set()
    with suppress(OSError):
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                maps = durable.read_file(f"/proc/{pid}/maps")
                found.update(map(int, _WRITABLE_MAPPING.findall(maps)))
    return found
