"""What the program's processes are doing, as far as /proc tells."""

import os
import stat
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from ..processes.tree import read_proc, read_stat
from ..workdir.outputs import output_files

_BUSY_SHARE = 0.25  # of one core
_LEAST_SECONDS = 0.1  # starting a program takes some, and clock ticks are coarse


def _descendants() -> Iterator[tuple[int, int]]:
    """Each with its clock ticks, which include those of the children that it has waited for."""
    children = defaultdict(list)
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if fields := read_stat(pid)[1]:
            children[int(fields[1])].append((pid, sum(map(int, fields[11:15]))))
    pending = [os.getpid()]
    while pending:
        for pid, ticks in children.pop(pending.pop(), ()):
            pending.append(pid)
            yield pid, ticks


class Activity:
    """The totals at one moment."""

    def __init__(self) -> None:
        self._moment, self._ticks, self._written = time.monotonic(), 0, 0
        for pid, ticks in _descendants():
            self._ticks += ticks
            if counts := read_proc(pid, "io").split():
                self._written += int(counts[3])  # wchar

    def has_worked_since(self, before: "Activity") -> bool:
        seconds = (self._ticks - before._ticks) / os.sysconf("SC_CLK_TCK")
        busy = seconds > max(_BUSY_SHARE * (self._moment - before._moment), _LEAST_SECONDS)
        return busy or self._written != before._written


def files_being_written(since_ns: int) -> Iterator[bytes]:
    """Only those that are open at this moment, and not the job's output."""
    outputs = output_files()
    for pid, _ in _descendants():
        with suppress(OSError), os.scandir(b"/proc/%d/fd" % pid) as descriptors:
            for each in descriptors:
                if each.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                    status, path = each.stat(), os.readlink(each.path)
                    is_file = stat.S_ISREG(status.st_mode) and status.st_nlink
                    if is_file and status.st_ctime_ns > since_ns and path not in outputs:
                        yield path
