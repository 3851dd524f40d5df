"""The program's stdin, stdout and stderr, which an image cannot take along to another run."""

import fcntl
import os
import select
import stat
import sys
import termios
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from xxhash import xxh3_128

from ...client.net.retry import check_cancelled
from ...model.errors import CheckpointError, reason
from .engine import Note
from .host import is_readable

_CHUNK = 1 << 16
_LOOK_SECONDS = 0.1
_DOUBT_SECONDS = 0.5


def _unread(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def _wait_writable(fd: int) -> None:
    poll = select.poll()
    poll.register(fd, select.POLLOUT)
    poll.poll()


def _is_eviction(is_warned: Callable[[], bool]) -> bool:
    """Whether that is why the other end of a pipe has gone. Its process may be signalled first."""
    until = time.monotonic() + _DOUBT_SECONDS
    while not is_warned() and time.monotonic() < until:
        time.sleep(0.01)
    return is_warned()


class Output:
    """A pipe for the program, which is copied to one of our descriptors."""

    def __init__(
        self, target: int, warn: Callable[[str], None], is_warned: Callable[[], bool]
    ) -> None:
        self._source, self.fd = os.pipe()
        self._target, self._warn, self._is_warned = target, warn, is_warned
        self._busy = threading.Lock()
        self._is_open = True
        threading.Thread(target=self._copy, name="ckpt-output", daemon=True).start()

    def _copy(self) -> None:
        while self._is_open:
            if is_readable(self._source, 60):
                with self._busy:
                    data = os.read(self._source, _CHUNK)
                    self._is_open = bool(data) and self._write(data)
                    if not self._is_open:
                        os.close(self._source)

    def _write(self, data: bytes) -> bool:
        """Returns False if the reader has gone, which the program then finds out for itself.

        At an eviction that could kill it before its image is taken.
        """
        try:
            while data:
                _wait_writable(self._target)
                with suppress(BlockingIOError):
                    data = data[os.write(self._target, data) :]
        except BrokenPipeError:
            return _is_eviction(self._is_warned)
        except OSError as error:
            self._warn(f"some of the program's output is lost: {reason(error)}")
        return True

    def flush(self) -> None:
        """Wait until all that the program has written is passed on."""
        while True:
            if self._busy.acquire(timeout=_LOOK_SECONDS):
                is_done = not (self._is_open and _unread(self._source))
                self._busy.release()
                if is_done:
                    return
                time.sleep(0.001)
            check_cancelled.get()()


class _Feed:
    """Copies our stdin to a pipe, and knows how much of it the program has taken."""

    def __init__(self, earlier: Note | None, is_warned: Callable[[], bool]) -> None:
        self._is_warned, self._has_ended = is_warned, False
        self.fd, self._sink = os.pipe()
        self._kept = os.dup(self.fd)
        os.set_blocking(self._sink, False)
        self._lock = threading.Lock()
        self._digest, self._taken = xxh3_128(), 0
        self._sent = b""
        """What follows the bytes that are counted."""
        if earlier:
            self._skip(earlier["taken"])
            self._has_ended = earlier["ended"] and not self._read(1)
            if self.note() != earlier:
                raise _other_stdin(f"had read {earlier['taken']} bytes from a pipe")
        threading.Thread(target=self._copy, name="ckpt-input", daemon=True).start()

    def _read(self, most: int) -> bytes:
        with suppress(OSError):
            while not os.isatty(0):
                check_cancelled.get()()
                if is_readable(0, _LOOK_SECONDS):
                    return os.read(0, min(most, _CHUNK))
        return b""

    def _skip(self, count: int) -> None:
        while self._taken < count and (data := self._read(count - self._taken)):
            self._digest.update(data)
            self._taken += len(data)

    def _copy(self) -> None:
        while data := self._read(_CHUNK):
            while data:
                _wait_writable(self._sink)
                with self._lock, suppress(BlockingIOError):
                    count = os.write(self._sink, data)
                    self._sent, data = self._sent + data[:count], data[count:]
                self.note()
        if not _is_eviction(self._is_warned):  # the program would take a part for the whole
            self._has_ended = True
            os.close(self._sink)

    def note(self) -> Note:
        with self._lock:
            count = len(self._sent) - _unread(self._kept)
            self._digest.update(self._sent[:count])
            self._taken, self._sent = self._taken + count, self._sent[count:]
            ended = self._has_ended and not self._sent
            return {"taken": self._taken, "digest": self._digest.hexdigest(), "ended": ended}


def _other_stdin(what: str) -> CheckpointError:
    return CheckpointError(f"the program {what} on stdin, and this run's stdin is not the same")


class Input:
    """A file stays a file, since programs rewind it. Of a pipe, a later run skips what was read."""

    def __init__(self, image: Note | None, is_used: bool, is_warned: Callable[[], bool]) -> None:
        self.source: int | tuple[str, int] = (os.devnull, 0)
        self._feed: _Feed | None = None
        self._note: Note = {}
        status, earlier = os.fstat(0), image["stdin"] if image else {}
        is_file = stat.S_ISREG(status.st_mode) and os.access(_stdin_path(), os.R_OK)
        if not is_used or (not earlier if image else stat.S_ISCHR(status.st_mode)):
            return
        if "size" in earlier or (is_file and not image):
            self._note = {"size": status.st_size}
            if image and not (is_file and self._note == earlier):
                raise _other_stdin(f"had a file of {earlier['size']} bytes")
            position = image["position"] if image else os.lseek(0, 0, os.SEEK_CUR)
            self.source = (_stdin_path(), position)
        else:
            self._feed = _Feed(earlier, is_warned)
            self.source = self._feed.fd

    def note(self) -> Note:
        """With the program at a standstill."""
        return self._feed.note() if self._feed else self._note


def _stdin_path() -> str:
    return os.readlink("/proc/self/fd/0")
