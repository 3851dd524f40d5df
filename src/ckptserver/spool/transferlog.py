"""The file `TransferLog`."""

import errno
import os
import threading

from ..disk import durable
from .ballast import Ballast


class TransferLog:
    """Opened for each line, so logrotate may move, copy or truncate it with no signal."""

    def __init__(self, path: str, ballast: Ballast) -> None:
        self.path = path
        self._ballast = ballast
        self._lock = threading.Lock()

    def append(self, line: str) -> None:
        with self._lock:
            self._ballast.with_room(lambda: self._append(line.encode() + b"\n"))

    def _append(self, line: bytes) -> None:
        with durable.opened(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640) as fd:
            if (written := os.write(fd, line)) < len(line):
                # Half a line would spoil the next one too.
                os.ftruncate(fd, os.fstat(fd).st_size - written)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
