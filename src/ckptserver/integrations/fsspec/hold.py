"""Keeping one checkpoint open on its server for as long as it is being read."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ...client.operations import Operations
from ...client.restore.ranges import RangeReader
from ...model.errors import CheckpointError, NotFound
from ...protocol.requests import Restore

# Long enough to bridge the pause between two files. What is held takes room on the server.
_LINGER_SECONDS = 10.0


class Pruned(CheckpointError):
    """Not FileNotFoundError, since the file was there, and a newer checkpoint has it too."""

    code = "pruned"


class Hold:
    """It opens the checkpoint on demand, and lets go when nobody has used it for a while."""

    def __init__(self, ops: Operations, request: Restore) -> None:
        self._ops = ops
        self._request = request
        self._begin()

    def _begin(self) -> None:
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._reader: RangeReader | None = None
        self._users, self._used_at = 0, 0.0
        self._released = threading.Event()

    @contextmanager
    def reader(self) -> Iterator[RangeReader]:
        if self._pid != os.getpid():  # after a fork, the connection is the parent's
            self._begin()
        with self._lock:
            reader = self._reader or self._open()
            self._users += 1
        try:
            yield reader
        finally:
            with self._lock:
                self._users -= reader is self._reader
                self._used_at = time.monotonic()

    def _open(self) -> RangeReader:
        request, ops = self._request, self._ops
        try:
            self._reader = RangeReader(ops.opener(request, ops.policy())).__enter__()
        except NotFound:
            raise Pruned(
                f"checkpoint {request.number} of {request.job} was pruned or removed between two "
                "reads; call invalidate_cache() to go on with another, or pin what you read"
            ) from None
        self._released = released = threading.Event()

        def linger() -> None:
            while not released.wait(_LINGER_SECONDS / 4):
                self.release(_LINGER_SECONDS)

        threading.Thread(target=linger, name="ckpt-linger", daemon=True).start()
        return self._reader

    def release(self, idle: float = 0, force: bool = False) -> None:
        """Unless a file is open, or one was within `idle` seconds."""
        if self._pid != os.getpid():
            return
        with self._lock:
            unused = not self._users and time.monotonic() - self._used_at >= idle
            if (reader := self._reader) is None or not (unused or force):
                return
            self._reader, self._users = None, 0
            self._released.set()
        reader.__exit__(None, None, None)
