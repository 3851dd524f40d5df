"""Syncing many files, beside the work that writes them."""

import os
import resource
import threading
from collections import deque

from . import syncfs
from .durable import let_go, start_writeback

_BATCH_FILES = 128
_BATCHES_AT_ONCE = 3
_WORTH_A_SYNCFS = 16


class SyncBatch:
    """Full batches go to threads, so that their syncs share the disk's and the journal's flushes.

    The files must be on one file system.
    Each stays open until it is synced, because a later descriptor might not hear of an error.
    After one has failed, `add` or `sync` raises its error.
    """

    def __init__(self) -> None:
        self._fds: list[int] = []
        self._threads: deque[threading.Thread] = deque()
        self._error: BaseException | None = None
        # Linux hands out the lowest free number, so all batches together stay in the lower half.
        self._highest_fd = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2

    def add(self, fd: int) -> None:
        """Takes over the descriptor, even when it raises."""
        self._fds.append(fd)
        if fd >= self._highest_fd:
            self.sync()
        if len(self._fds) < _BATCH_FILES:
            return
        self._join(_BATCHES_AT_ONCE - 1)
        self._check()
        fds, self._fds = self._fds, []
        thread = threading.Thread(target=self._sync, args=(fds,), name="ckpt-sync", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            self._sync(fds)
        else:
            self._threads.append(thread)

    def sync(self) -> None:
        """Returns when everything that was added is durable."""
        fds, self._fds = self._fds, []
        self._sync(fds)
        self._join(0)
        self._check()

    def abandon(self) -> bool:
        """Returns whether no fsync has failed."""
        self._join(0)
        let_go(*self._fds)
        self._fds = []
        return self._error is None

    def _sync(self, fds: list[int]) -> None:
        try:
            if len(fds) < _WORTH_A_SYNCFS or not syncfs.suits(fds[0]) or not syncfs.sync_all(fds):
                for fd in fds:
                    start_writeback(fd)
                for fd in reversed(fds):
                    os.fsync(fd)
            while fds:
                os.close(fds.pop())
        except BaseException as error:
            self._error = self._error or error
            let_go(*fds)

    def _join(self, leaving: int) -> None:
        while len(self._threads) > leaving:
            self._threads.popleft().join()

    def _check(self) -> None:
        if self._error is not None:
            raise self._error
