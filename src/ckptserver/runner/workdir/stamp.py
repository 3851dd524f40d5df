"""The mark on a folder that says which job ran there last, and from when to when."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ...model.blocks import digest_of
from ...model.errors import reason
from ...system.disk import durable
from .folder import STAMP_FILE, Folder

_ATTRIBUTE = "user.ckpt-run"
_REFRESH_SECONDS = 30
# CLOCK_REALTIME_COARSE, which is never ahead of the time that Linux gives to a file.
_FILE_CLOCK = 5


class Span(NamedTuple):
    """When a run used the folder, in nanoseconds."""

    first: int
    """When the job's first run there began."""
    began: int
    seen: int
    """When it was last known to run."""
    over: int
    """When it had certainly ended. This differs from `seen` only if it was killed."""


class Stamp:
    def __init__(self, folder: Folder, job: str) -> None:
        self._folder = folder
        self._job = digest_of(job.encode()).hex().encode()
        self._began = time.clock_gettime_ns(_FILE_CLOCK)
        times = self._read()
        self.is_own = times is not None
        """Whether this job was the last to run here."""
        self.last_run: Span | None = None
        with suppress(ValueError, TypeError):  # earlier releases wrote no times
            self.last_run = Span(*map(int, (times or b"").split()))
        self._first = self.last_run.first if self.last_run else self._began

    def _first_line(self) -> bytes:
        # With the inode, a copy of the folder does not pass for it.
        return b"%s %d\n" % (self._job, os.stat(self._folder.path).st_ino)

    def _read(self) -> bytes | None:
        """What follows the first line, if that is ours."""
        with suppress(OSError):
            try:
                stamp = os.getxattr(self._folder.path, _ATTRIBUTE)
            except OSError:
                stamp = durable.read_file(self._folder.locate(STAMP_FILE))
            if stamp.startswith(first := self._first_line()):
                return stamp.removeprefix(first)
        return None

    def _write(self, may_go_on: float) -> None:
        """An attribute where the file system has them, since a program may mind a new file."""
        now = time.time_ns()
        span = Span(self._first, self._began, now, now + int(may_go_on * 1e9))
        stamp = self._first_line() + b"%d %d %d %d\n" % span
        try:
            os.setxattr(self._folder.path, _ATTRIBUTE, stamp)
        except OSError:
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
            with durable.opened(self._folder.locate(STAMP_FILE), flags, 0o666) as fd:
                durable.write_all(fd, stamp)
                os.ftruncate(fd, len(stamp))
                os.fsync(fd)

    def _refresh(self, may_go_on: float) -> None:
        with suppress(OSError):
            ours = b"%d %d " % (self._first, self._began)
            if (self._read() or b"").startswith(ours):  # no other run has come since
                self._write(may_go_on)

    @contextmanager
    def running(self, warn: Callable[[str], None]) -> Iterator[None]:
        """A run that is killed cannot say when it ended, so it says now and then that it lives."""
        ended = threading.Event()

        def refresh() -> None:
            while not ended.wait(_REFRESH_SECONDS):
                self._refresh(2 * _REFRESH_SECONDS)

        try:
            self._write(2 * _REFRESH_SECONDS)
            with durable.if_supported():
                durable.sync_folder(self._folder.path)
        except OSError as error:
            warn(
                f"cannot mark {self._folder.name} as this job's: {reason(error)}; a resume there "
                "may leave files that are newer than its checkpoint"
            )
        (thread := threading.Thread(target=refresh, name="ckpt-stamp", daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            self._refresh(0)
