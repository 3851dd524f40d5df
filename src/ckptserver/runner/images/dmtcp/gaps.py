"""What DMTCP would leave out of an image without a word."""

import ctypes
import fcntl
import os
import re
import select
import stat
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ...processes.tree import read_proc, read_stat

OWN_DESCRIPTORS = range(821, 842)
_PIDFD_GETFD = 438
_INTERPRETER = 3
_MAPPED_FILE = re.compile(rb"^(\w+)-(\w+) \S+ \S+ \S+ [1-9]\d* ", re.MULTILINE)
_MEMORY = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s*(\d+) kB", re.MULTILINE)

_libc = ctypes.CDLL(None)


class Member(NamedTuple):
    pid: int
    name: str
    status: int | None
    """How it has ended, if it has and its parent has not yet asked."""


def out_of_reach(executable: str | bytes, is_interpreter: bool = False) -> str | None:
    """Why Linux would not load DMTCP into this program."""
    with suppress(OSError, struct.error), open(executable, "rb") as file:
        head = file.read(256)
        if not is_interpreter and (script := re.match(rb"#![ \t]*([^\s\0]+)", head)):
            why = out_of_reach(script[1], is_interpreter=True)
            return why and f"is run by {os.fsdecode(script[1])}, which {why}"
        if not head.startswith(b"\x7fELF"):
            return None
        if os.fstat(file.fileno()).st_mode & (stat.S_ISUID | stat.S_ISGID):
            return "is setuid or setgid"
        if head[4] != 2:
            return "is not a 64-bit program"
        start, size, count = struct.unpack_from("=32xQ14xHH", head)
        table = os.pread(file.fileno(), size * count, start)
        if all(struct.unpack_from("=I", table, size * n)[0] != _INTERPRETER for n in range(count)):
            return "is linked statically"
    return None


def members() -> list[Member]:
    """All that descend from this process."""
    children: dict[int, list[Member]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        name, fields = read_stat(pid)
        if fields:
            has_ended = fields[0] in b"ZX" and int(fields[17]) <= 1
            status = int(fields[49]) if has_ended else None
            member = Member(pid, name, status)
            children.setdefault(int(fields[1]), []).append(member)
    found = children.pop(os.getpid(), [])
    for each in found:
        found += children.pop(each.pid, [])
    return found


def is_busy(pid: int) -> bool:
    """Whether one of its threads computes, or waits for a disk."""
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            if read_stat(pid, f"task/{thread}/stat")[1][:1] in ([b"R"], [b"D"]):
                return True
    return False


def has_dmtcp(pid: int) -> bool:
    return b"/libdmtcp.so" in read_proc(pid, "maps")


def image_size(pid: int) -> int:
    """Nearly: the memory that it has touched, and all the files that it maps."""
    mapped = _MAPPED_FILE.findall(read_proc(pid, "maps"))
    touched = sum(map(int, _MEMORY.findall(read_proc(pid, "status")))) << 10
    return touched + sum(int(end, 16) - int(start, 16) for start, end in mapped)


def descriptors(pid: int) -> dict[int, str]:
    """The program's own, with what each leads to."""
    found = {}
    with suppress(OSError):
        for fd in map(int, os.listdir(f"/proc/{pid}/fd")):
            with suppress(OSError):
                if fd not in OWN_DESCRIPTORS:
                    found[fd] = os.readlink(f"/proc/{pid}/fd/{fd}")
    return found


def open_twice(pid: int, streams: set[str]) -> str | None:
    counts = Counter(descriptors(pid).values())
    return next((each for each in counts.keys() - streams if counts[each] > 1), None)


def overlooked(pid: int, streams: set[str]) -> Iterator[str]:
    """While the process is held. DMTCP has then set an owner on each open file that it knows."""
    with suppress(OSError), open(os.pidfd_open(pid), "rb", buffering=0) as process:
        for fd, target in descriptors(pid).items():
            if target in streams or target.startswith("/dev/pts/"):
                continue
            # This fails before Linux 5.6, and where tracing is forbidden.
            if (copy := _libc.syscall(_PIDFD_GETFD, process.fileno(), fd, 0)) >= 0:
                try:
                    with suppress(OSError):
                        if not (fcntl.fcntl(copy, fcntl.F_GETOWN) or _has_hung_up(copy)):
                            yield target
                finally:
                    os.close(copy)


def _has_hung_up(fd: int) -> bool:
    """DMTCP replaces such a socket after it has set the owner."""
    poll = select.poll()
    poll.register(fd, select.POLLHUP)
    return bool(poll.poll(0))
