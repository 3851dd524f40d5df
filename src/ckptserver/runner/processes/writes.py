"""What the program's processes are writing in its folder."""

import os
import re
import time
from contextlib import suppress

from ..workdir.folder import Folder
from ..workdir.patterns import Patterns
from .tree import Process, read_proc

_LOCK_FILE_BYTES = 16  # room for a pid


class Writes:
    """Logs count as activity, but are never torn: a log is whole at any length."""

    def __init__(self, folder: Folder, append_only: Patterns) -> None:
        self._folder = folder
        self._append_only = append_only
        self._stderrs: set[bytes] = set()
        self._files: dict[bytes, tuple[int, int]] = {}
        self.has_looked = False
        self._changed_at: dict[bytes, float] = {}
        self.active_at = time.monotonic()
        """When a file last changed or a process last ran."""
        self.held: dict[int, set[bytes]] = {}
        """The files that each process had open at the last look, other than for its output."""
        self.has_open = False

    def look(self, processes: list[Process]) -> None:
        files, now = self._measure(), time.monotonic()
        before, self.has_looked = self._files if self.has_looked else files, True
        changed = [path for path, facts in files.items() if before.get(path) != facts]
        self._changed_at |= dict.fromkeys(changed, now)
        self._files, self.has_open = files, False
        self.held |= {each.pid: self._held_by(each.pid) for each in processes}
        if changed or any(each.busy for each in processes):
            self.active_at = now

    def changed_within(self, seconds: float) -> set[bytes]:
        since = time.monotonic() - seconds
        recent = (path for path, moment in self._changed_at.items() if moment > since)
        return {path for path in recent if path in self._files and not self._is_log(path)}

    def _is_log(self, path: bytes) -> bool:
        return path in self._stderrs or path.endswith(b".log") or self._append_only.cover(path)

    def _measure(self) -> dict[bytes, tuple[int, int]]:
        files = {}
        with suppress(OSError):  # the store will report it
            for path, is_folder in self._folder.walk():
                with suppress(OSError):
                    if not is_folder:
                        status = os.lstat(self._folder.locate(path))
                        files[path] = status.st_size, status.st_ctime_ns
        return files

    def _held_by(self, pid: int) -> set[bytes]:
        opened = {}
        with suppress(OSError):
            for fd in sorted(map(int, os.listdir(f"/proc/{pid}/fd"))):
                with suppress(OSError):
                    target = os.readlink(b"/proc/%d/fd/%d" % (pid, fd))
                    path = target.removeprefix(self._folder.locate(b""))
                    if path not in self._files or not (flags := self._write_flags(pid, fd, path)):
                        continue
                    if fd == 2:
                        self._stderrs.add(path)
                    elif not self._is_log(path):
                        opened[path] = fd > 2 and not flags & os.O_APPEND
        self.has_open |= bool(opened.keys() - self._stderrs)
        return {path for path, in_place in opened.items() if in_place}

    def _write_flags(self, pid: int, fd: int, path: bytes) -> int:
        """0 unless it is open for writing, and is more than a lock file."""
        info = read_proc(pid, f"fdinfo/{fd}")
        flags = int(found[1], 8) if (found := re.search(rb"flags:\s*(\d+)", info)) else 0
        is_lock = b"\nlock:" in info and self._files[path][0] <= _LOCK_FILE_BYTES
        return flags if flags & os.O_ACCMODE and not is_lock else 0


def reads_a_pipe(process: Process) -> bool:
    """Whether it is a later stage of a pipeline, and so ends by itself with the earlier ones."""
    with suppress(OSError):
        source = os.readlink(f"/proc/{process.pid}/fd/0")
        return source.startswith("pipe:") and source != os.readlink("/proc/self/fd/0")
    return False
