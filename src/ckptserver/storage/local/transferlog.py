"""The file `TransferLog`."""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from ...system.disk import durable
from ...system.stalls import within
from .ballast import Ballast

_RECENT_BYTES = 16 << 20
_CHUNK_BYTES = 256 << 10
_READ_SECONDS = 2.0


class TransferLog:
    """Opened for each line, so logrotate may move, copy or truncate it with no signal."""

    def __init__(self, path: str, ballast: Ballast) -> None:
        self.path = path
        self._ballast = ballast

    def append(self, line: str) -> None:
        """For one thread at a time."""
        self._ballast.with_room(lambda: self._append(line.encode() + b"\n"))

    def _append(self, line: bytes) -> None:
        with durable.opened(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640) as fd:
            if (written := os.write(fd, line)) < len(line):
                # Half a line would spoil the next one too.
                os.ftruncate(fd, os.fstat(fd).st_size - written)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def recent(self) -> Iterator[str]:
        """The latest lines, newest first. They go on into the file that logrotate has moved."""
        room = _RECENT_BYTES
        for path in (self.path, f"{self.path}.1"):
            with suppress(FileNotFoundError, TimeoutError):
                for line in _backwards(path, room):
                    room -= len(line) + 1
                    yield line.decode(errors="replace")


def _read(path: str, start: int, end: int) -> bytes:
    """It opens the file for each chunk, so that an abandoned iterator holds no descriptor."""
    with durable.opened(path, os.O_RDONLY) as fd:
        return os.pread(fd, end - start, start)


def _backwards(path: str, most: int) -> Iterator[bytes]:
    end, rest = within(_READ_SECONDS, partial(os.stat, path)).st_size, b""
    first = max(end - most, 0)
    while end > first:
        start = max(end - _CHUNK_BYTES, first)
        chunk = within(_READ_SECONDS, partial(_read, path, start, end))
        rest, *lines = (chunk + rest).split(b"\n")
        yield from reversed(lines)
        end = start
    if not first:
        yield rest
