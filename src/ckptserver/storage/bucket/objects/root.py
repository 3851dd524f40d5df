"""The way into a shared folder, which may be unmounted or hang at any moment."""

import errno
import os
from collections.abc import Callable
from typing import TypeVar

import structlog

from ....model.errors import FULL_ERRNOS, SHORTAGE_ERRNOS, reason
from ....system.disk import durable
from ....system.stalls import Stopwatch, within
from ...local.ballast import Ballast
from ..backend import Fault, Full, Transient
from .faults import Broken, Missing, Unsafe
from .tree import Tree

log = structlog.get_logger()

T = TypeVar("T")

OWN = ".ckptserver"
"""The folder of what is no object. A bare mount point lacks it."""
RESERVE = f"{OWN}/reserve"
HUNG_SECONDS = 30.0
_SILENT = "the file system does not answer"
# ENOENT comes of a resent call, or of a temporary file that another server took for abandoned.
_PASSING = {errno.ENOENT, errno.ESTALE, errno.EIO, errno.EAGAIN, errno.EBUSY, *SHORTAGE_ERRNOS}


class Root:
    """Nothing stays open between calls, so the admin can unmount and mount again."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.cached = False
        self.found = False
        """Whether it has ever been there."""
        self.reserve = Ballast(f"{path}/{RESERVE}")
        self._stopwatch = Stopwatch()
        self._unsafe: str | None = None

    def call(self, timeout: float, work: Callable[[Tree], T]) -> T:
        """A call that hangs is left behind on its thread, and no more are piled on top of it."""
        if self._unsafe is not None:
            raise Fault(self._unsafe)
        if self._stopwatch.overdue(HUNG_SECONDS):
            raise Fault(_SILENT)
        try:
            return within(timeout, lambda: self._enter(work))
        except Broken as fault:
            if isinstance(fault, Unsafe):
                self._unsafe = f"{fault.what}, so this server has stopped using it; see its log"
            event = "folder-unsafe" if isinstance(fault, Unsafe) else "object-unreadable"
            log.error(event, key=fault.path, error=fault.what)
            raise
        except TimeoutError:
            raise Fault(_SILENT) from None
        except OSError as error:
            kind = Transient if error.errno in _PASSING else Fault
            raise (Full if error.errno in FULL_ERRNOS else kind)(reason(error)) from None

    def _enter(self, work: Callable[[Tree], T]) -> T:
        with self._stopwatch.timing():
            fd = None
            try:
                try:
                    fd = os.open(self.path, durable.FOLDER_FLAGS)
                    os.stat(OWN, dir_fd=fd)
                except (FileNotFoundError, NotADirectoryError):
                    raise Missing from None
                self.found = True
                return work(Tree(fd, self.cached))
            finally:
                durable.let_go(fd)
