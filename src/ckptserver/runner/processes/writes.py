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
    """Logs are left out, since a log is whole at any length."""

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
        """The files that each process had open for writing at the last look."""
        self.has_open = False

    def look(self, processes: list[Process]) -> None:
        files, now = self._measure(), time.monotonic()
        before, self.has_looked = self._files if self.has_looked else files, True
        changed = [path for path, facts in files.items() if before.get(path) != facts]
        self._changed_at |= dict.fromkeys(changed, now)
        self._files = files
        self.held |= {each.pid: self._held_by(each.pid) for each in processes}
        self.has_open = any(self.held[each.pid] for each in processes)
        if not all(map(self._is_log, changed)) or any(each.busy for each in processes):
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
        opened: set[bytes] = set()
        with suppress(OSError):
            for fd in sorted(map(int, os.listdir(f"/proc/{pid}/fd"))):
                with suppress(OSError):
                    target = os.readlink(b"/proc/%d/fd/%d" % (pid, fd))
                    path = target.removeprefix(self._folder.locate(b""))
                    if path in self._files and self._is_for_writing(pid, fd, path):
                        (self._stderrs if fd == 2 else opened).add(path)
        return {path for path in opened if not self._is_log(path)}

    def _is_for_writing(self, pid: int, fd: int, path: bytes) -> bool:
        """A mere lock file is not."""
        info = read_proc(pid, f"fdinfo/{fd}")
        flags = int(found[1], 8) if (found := re.search(rb"flags:\s*(\d+)", info)) else 0
        is_lock = b"\nlock:" in info and self._files[path][0] <= _LOCK_FILE_BYTES
        return bool(flags & os.O_ACCMODE) and not is_lock


def reads_a_pipe(process: Process) -> bool:
    """Whether it is a later stage of a pipeline, and so ends by itself with the earlier ones."""
    with suppress(OSError):
        source = os.readlink(f"/proc/{process.pid}/fd/0")
        return source.startswith("pipe:") and source != os.readlink("/proc/self/fd/0")
    return False
