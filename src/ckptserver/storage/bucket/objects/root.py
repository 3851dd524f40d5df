"""The way into a shared folder, which may be unmounted or hang at any moment."""

import errno
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import nullcontext
from threading import Thread
from typing import TypeVar

import structlog

from ....model.errors import FULL_ERRNOS, SHORTAGE_ERRNOS, reason
from ....system.disk import durable
from ....system.stalls import Stopwatch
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
_SLOW_SECONDS = 5.0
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
        self._calls, self._probes = Stopwatch(), Stopwatch()
        self._unsafe: str | None = None

    @property
    def is_slow(self) -> bool:
        return bool(self._calls.overdue(_SLOW_SECONDS))

    def call(self, timeout: float, work: Callable[[Tree], T], probing: bool = False) -> T:
        """A call that hangs is left behind on its thread.

        Once a probe hangs, every call fails at once. Any other call may only be slow, as when
        all nodes write together.
        """
        if self._unsafe is not None:
            raise Fault(self._unsafe)
        try:
            return self._wait(timeout, lambda: self._enter(work, probing))
        except Broken as fault:
            if isinstance(fault, Unsafe):
                self._unsafe = f"{fault.what}, so this server has stopped using it; see its log"
            event = "folder-unsafe" if isinstance(fault, Unsafe) else "object-unreadable"
            log.error(event, key=fault.path, error=fault.what)
            raise
        except OSError as error:
            kind = Transient if error.errno in _PASSING else Fault
            raise (Full if error.errno in FULL_ERRNOS else kind)(reason(error)) from None

    def _wait(self, timeout: float, work: Callable[[], T]) -> T:
        done: Future[T] = Future()

        def run() -> None:
            try:
                done.set_result(work())
            except BaseException as error:
                done.set_exception(error)

        until = time.monotonic() + timeout
        if not self._probes.overdue(HUNG_SECONDS):
            try:
                Thread(target=run, name="ckpt-folder", daemon=True).start()
            except RuntimeError:
                raise Transient("no thread can be started") from None
            while not wait([done], 1).done:
                if self._probes.overdue(HUNG_SECONDS) or time.monotonic() > until:
                    break
        if not done.done():
            raise Fault("the file system does not answer")
        return done.result()

    def _enter(self, work: Callable[[Tree], T], probing: bool) -> T:
        with self._calls.timing(), self._probes.timing() if probing else nullcontext():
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
