"""Who has a file open, and how they end. inotify tells neither, so this asks /proc."""

import fcntl
import os
import stat
import struct
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress

from ....processes import tree
from ....processes.tree import read_proc, read_stat

StatusOf = Callable[[int], int | None]
"""The status of a process that `ckpt run` itself has reaped."""

# Fields of /proc/PID/stat, counted from the one after the name.
_STATE, _PARENT, _FLAGS, _CHILD_FAULTS, _THREADS, _STARTED, _EXIT_CODE = 0, 1, 6, 8, 17, 19, 49
_PF_EXITING = 4
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("Q52xi")


def _is_exiting(fields: list[bytes]) -> bool:
    return not fields or bool(int(fields[_FLAGS]) & _PF_EXITING)


class Process:
    """As of the last `poll`."""

    def __init__(self, pid: int, name: str, fields: list[bytes], status_of: StatusOf) -> None:
        self.pid = pid
        self.name = name
        self.is_child = int(fields[_PARENT]) == os.getpid()
        self.has_written = False
        self.is_routine = False
        """Whether another of its name, which wrote no watched file, has ended just so before."""
        self.has_ended = False
        self.is_running = True
        """Neither stopped nor dying. Its files close long before a large process is a zombie."""
        self.status: int | None = None
        self.child_faults = fields[_CHILD_FAULTS]
        """This changes whenever it reaps a child."""
        self._started = fields[_STARTED]
        self._status_of = status_of
        self._pidfd: int | None = None
        with suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(pid)
            weakref.finalize(self, os.close, self._pidfd)

    def poll(self) -> None:
        if self.has_ended:
            return
        name, fields = read_stat(self.pid)
        if not fields or fields[_STARTED] != self._started:
            self.has_ended, self.is_running = True, False
            known = (self._reaped_status(), self._status_of(self.pid), self.status)
            self.status = next((each for each in known if each is not None), None)
            return
        self.name, self.child_faults = name, fields[_CHILD_FAULTS]
        is_dying = _is_exiting(fields) and self._all_threads_exit()
        self.is_running = not is_dying and fields[_STATE] != b"T"
        if is_dying:
            with suppress(ValueError, IndexError):
                self.status = os.waitstatus_to_exitcode(int(fields[_EXIT_CODE]))
            self.has_ended = fields[_STATE] in b"ZX" and int(fields[_THREADS]) <= 1

    def _all_threads_exit(self) -> bool:
        with suppress(OSError):
            threads = os.listdir(f"/proc/{self.pid}/task")
            return all(_is_exiting(read_stat(self.pid, f"task/{each}/stat")[1]) for each in threads)
        return True

    def _reaped_status(self) -> int | None:
        """Linux keeps it since 6.15."""
        if self._pidfd is not None:
            with suppress(OSError):
                asked = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
                told, code = _PIDFD_INFO.unpack(fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, asked))
                return os.waitstatus_to_exitcode(code) if told & _PIDFD_INFO_EXIT else None
        return None

    def seconds_waited(self) -> float:
        """For a processor, in all its life."""
        fields = read_proc(self.pid, "schedstat").split()
        return int(fields[1]) / 1e9 if fields else 0.0


def _written_by(pid: int, names: set[bytes]) -> Iterator[int]:
    """The inodes. A container shows other paths, and a file of another name may hang a `stat`."""
    with suppress(OSError), os.scandir(b"/proc/%d/fd" % pid) as descriptors:
        for each in descriptors:
            with suppress(OSError):
                is_named = os.path.basename(os.readlink(each.path)) in names
                if is_named and each.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                    yield each.stat().st_ino


class Roster:
    """The program's processes, and those of others' making that have written its files."""

    def __init__(self, status_of: StatusOf) -> None:
        self.members: dict[int, Process] = {}
        self._status_of = status_of
        self._endings: dict[tuple[str, int | None], bool] = {}
        self._family = {os.getpid()}
        # Whether each other process is younger than we are, as the tasks of `srun` are.
        self._strangers: dict[int, bool] = {}
        self._born = int(own[_STARTED]) if (own := read_stat(os.getpid())[1]) else 0

    def _meet_newcomers(self) -> None:
        pids: set[int] = set()
        with suppress(OSError):
            if os.readlink("/proc/self") == str(os.getpid()):  # or else it is another namespace's
                pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        self._family &= pids
        self._strangers = {pid: each for pid, each in self._strangers.items() if pid in pids}
        new = {pid: read_stat(pid) for pid in pids - self._family - self._strangers.keys()}
        new = {pid: found for pid, found in new.items() if found[1]}
        while ours := [pid for pid, (_, f) in new.items() if int(f[_PARENT]) in self._family]:
            self._family.update(ours)
            for pid in ours:
                found = new.pop(pid)
                if os.fsencode(tree.__file__) not in read_proc(pid, "cmdline"):  # that is our guard
                    self.members[pid] = Process(pid, *found, self._status_of)
        self._strangers |= {pid: int(f[_STARTED]) >= self._born for pid, (_, f) in new.items()}

    def refresh(self) -> None:
        self._meet_newcomers()
        for each in self.members.values():
            each.poll()

    @property
    def ended(self) -> list[Process]:
        """To `dismiss` once their last changes have been read."""
        return [each for each in self.members.values() if each.has_ended]

    def dismiss(self, ended: list[Process]) -> None:
        for each in ended:
            ending = each.name, each.status
            each.is_routine = self._endings.get(ending, False)
            self._endings[ending] = self._endings.get(ending, True) and not each.has_written
        self.members = {pid: each for pid, each in self.members.items() if each not in ended}

    def writers(self, files: dict[int, bytes]) -> Iterator[tuple[int, Process]]:
        """Of these names, by their inodes. Each comes with the inode that it has open."""
        self._meet_newcomers()
        names, unexplained = set(files.values()), set(files)
        for pid, each in sorted(self.members.items(), key=lambda pair: not pair[1].has_written):
            for inode in files.keys() & _written_by(pid, names):
                if pid in self._family:
                    unexplained.discard(inode)
                yield inode, each
        for pid, is_young in self._strangers.items() if unexplained else ():
            if is_young and pid not in self.members:
                for inode in files.keys() & _written_by(pid, names):
                    if pid not in self.members and (found := read_stat(pid))[1]:
                        self.members[pid] = Process(pid, *found, self._status_of)
                    if pid in self.members:
                        yield inode, self.members[pid]
