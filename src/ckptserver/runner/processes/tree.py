"""Finding every process of the program. Run as a script, this is the guard that kills them.

When `ckpt run` is killed, nothing in the process tree shows any more where an orphan came from. So
the program gets a mark: a random value for the limit on file locks, which Linux ignores. Unlike a
variable, it survives `env -i` and does not travel to the jobs that the program submits.
"""

import os
import resource
import signal
import sys
from contextlib import suppress
from typing import NamedTuple

_RLIMIT_LOCKS = 10
_MOST_PASSES = 10


class Process(NamedTuple):
    pid: int
    name: str
    parent: int
    group: int
    busy: bool
    handled: int
    """A bit for each signal below 32 that it catches."""

    def handles(self, number: int) -> bool:
        if number >= 32:
            return self._has_now(b"SigCgt", number)
        return bool(self.handled >> (number - 1) & 1)

    def blocks(self, number: int) -> bool:
        return self._has_now(b"SigBlk", number)

    def has_pending(self, number: int) -> bool:
        return self._has_now(b"ShdPnd", number)

    def _has_now(self, mask: bytes, number: int) -> bool:
        bits = read_proc(self.pid, "status").partition(b"\n%s:" % mask)[2].split(None, 1)
        return bool(bits and int(bits[0], 16) >> (number - 1) & 1)

    def awaits_signals(self) -> bool:
        """As in `sigwait`, which hides the mask meanwhile."""
        return b"sigtimedwait" in read_proc(self.pid, "wchan")

    def send(self, number: int) -> None:
        with suppress(OSError):
            os.kill(self.pid, number)


def new_mark() -> int:
    return 1 << 62 | int.from_bytes(os.urandom(7))


def take_mark(mark: int) -> None:
    with suppress(ValueError, OSError):  # a site may have set a hard limit
        resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))


def read_proc(pid: int, name: str) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def read_stat(pid: int, name: str = "stat") -> tuple[str, list[bytes]]:
    """Its name, and the fields after that, of which there are none once it has gone."""
    head, _, tail = read_proc(pid, name).rpartition(b")")
    return os.fsdecode(head.partition(b"(")[2]), tail.split()


def _describe(pid: int) -> Process | None:
    """None once it has ended. A zombie may still have other threads."""
    name, fields = read_stat(pid)
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    return Process(pid, name, int(fields[1]), int(fields[2]), fields[0] in b"RD", int(fields[31]))


def _all_processes() -> list[Process]:
    found: dict[int, Process | None] = {}
    with suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):  # or else it is another namespace's
            for _ in range(_MOST_PASSES):  # one that forks and exits meanwhile is not missed
                new = {int(name) for name in os.listdir("/proc") if name.isdigit()} - found.keys()
                if not new:
                    break
                found |= {pid: _describe(pid) for pid in new}
    return list(filter(None, found.values()))


def members(mark: int, guard: int) -> list[Process]:
    """Those with the mark, those in the guard's group, and all that descend from either."""
    others = [each for each in _all_processes() if each.pid != guard]
    found = {
        each.pid
        for each in others
        if each.group == guard or b" %d " % mark in read_proc(each.pid, "limits")
    }
    while more := {each.pid for each in others if each.parent in found} - found:
        found |= more
    return [each for each in others if each.pid in found]


def kill_all(mark: int, guard: int) -> None:
    """They are stopped first, so that none forks, or acts on the death of another."""
    stopped: dict[int, Process] = {}
    for _ in range(_MOST_PASSES):
        new = {each.pid: each for each in members(mark, guard) if each.pid not in stopped}
        if not new:
            break
        for each in new.values():
            each.send(signal.SIGSTOP)
        stopped |= new
    for each in stopped.values():
        each.send(signal.SIGKILL)
    with suppress(ProcessLookupError):
        os.killpg(guard, signal.SIGKILL)


def _guard(mark: int) -> None:
    """Leads the program's group, with all signals blocked, and says whether one has reached it.

    Its input ends however `ckpt run` dies.
    """
    try:
        while asked := os.read(0, 1):
            os.write(1, bytes([asked[0] in signal.sigpending()]))
    finally:
        kill_all(mark, os.getpid())


if __name__ == "__main__":
    _guard(int(sys.argv[1]))
