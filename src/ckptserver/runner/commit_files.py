"""Commits by way of the folder, for a process that cannot reach the socket, as in a container.

The caller writes its request as a line into a new file. `ckpt run` appends an empty line when it
has read that, and later the answer. Each side shows that it is alive by a lock on one byte of the
folder itself. The kernel keeps such locks for any file system, and no other host sees them.
"""

import fcntl
import json
import os
import re
import stat
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from ..model.errors import failure, local_failure
from ..model.paths import COMMITS
from ..system.disk import durable

REQUEST_BYTES = 1 << 20
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")
_PAUSE = 0.02
_PICK_UP_SECONDS = 120
_MOST_TRIES = 20


class Caller(NamedTuple):
    """A process that waits for an answer."""

    request: Any
    is_waiting: Callable[[], bool]
    reply: Callable[[bytes], None]
    """Once, and that ends the call."""


def _lock(folder: int, byte: int) -> None:
    fcntl.fcntl(folder, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, byte, 1, 0))


def _is_locked(folder: int, byte: int) -> bool:
    found = fcntl.fcntl(folder, _F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


def _lines(fd: int) -> list[bytes]:
    """Those that are complete."""
    return os.pread(fd, REQUEST_BYTES, 0).split(b"\n")[:-1]


def _places(hint: bytes) -> Iterator[bytes]:
    yield hint
    yield from (b"./" + b"../" * up for up in range(os.getcwdb().count(b"/")))
    for mount in reversed(durable.read_file("/proc/self/mounts").splitlines()):
        yield re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), mount.split(b" ")[1])


def is_named_after(folder: os.stat_result, socket_name: str) -> bool:
    return f"-{folder.st_dev}-{folder.st_ino}-" in socket_name + "-"


def find_folder(hint: bytes, socket_name: str, run: int) -> bytes | None:
    """Where this process sees the folder of a live run. A container may have it anywhere."""
    with suppress(OSError):
        for place in _places(hint):
            with suppress(OSError), durable.opened(place, durable.FOLDER_FLAGS) as folder:
                if is_named_after(os.fstat(folder), socket_name):
                    return place if _is_locked(folder, run) else None
    return None


def call_through(place: bytes, run: int, request: bytes) -> bytes:
    ticket, box = 1 << 61 | int.from_bytes(os.urandom(7)), os.path.join(place, COMMITS)
    path = b"%s/%d" % (box, ticket)
    with durable.opened(place, durable.FOLDER_FLAGS) as folder, ExitStack() as stack:
        _lock(folder, ticket)
        stack.callback(_clear_away, path)
        try:
            fd = _create(path, os.fstat(folder).st_uid)
            stack.callback(durable.let_go, fd)
            durable.write_all(fd, request + b"\n")
        except OSError as error:
            raise local_failure("ask `ckpt run` for a commit through", box, error) from None
        return _await_answer(fd, path, partial(_is_locked, folder, run))


def _await_answer(fd: int, path: bytes, is_alive: Callable[[], bool]) -> bytes:
    until = time.monotonic() + _PICK_UP_SECONDS
    while True:
        # In this order, since it may answer and then exit.
        was_alive, was_there, lines = is_alive(), os.path.exists(path), _lines(fd)
        if len(lines) > 2 and lines[2]:
            return lines[2]
        if not (was_alive and 0 < len(lines) <= 2):
            raise ConnectionResetError("it hung up")
        if len(lines) == 1 and not was_there:
            why = "only the job's own user can commit"
            raise failure("denied", f"the request {os.fsdecode(path)} was removed; {why}")
        if len(lines) == 1 and time.monotonic() > until:
            raise TimeoutError(f"it has not read {os.fsdecode(path)}")
        time.sleep(_PAUSE)


def _create(path: bytes, owner: int) -> int:
    box, flags = os.path.dirname(path), os.O_RDWR | os.O_CREAT | os.O_EXCL
    for _ in range(_MOST_TRIES):  # another caller removes the box when it has its answer
        with suppress(FileNotFoundError):
            with suppress(FileExistsError):
                os.mkdir(box)
            with durable.opened(box, durable.FOLDER_FLAGS | os.O_NOFOLLOW) as parent:
                fd = os.open(os.path.basename(path), flags, 0o600, dir_fd=parent)
                if os.geteuid() == 0:  # a container's root, whose files `ckpt run` could not open
                    with suppress(OSError):
                        os.fchown(parent, owner, -1)
                        os.fchown(fd, owner, -1)
                return fd
    return os.open(path, flags, 0o600)


def _clear_away(path: bytes) -> None:
    with suppress(OSError):
        os.unlink(path)
    with suppress(OSError):
        os.rmdir(os.path.dirname(path))


class CommitFiles:
    """The side of `ckpt run`. It puts nothing into the folder, where a program might mind it."""

    def __init__(self, place: bytes, run: int) -> None:
        self._folder = os.open(place, durable.FOLDER_FLAGS)
        self._taken: set[str] = set()
        self.is_used = False
        with suppress(OSError):  # then the socket is the only way
            _lock(self._folder, run)

    def callers(self) -> list[Caller]:
        found: list[Caller | None] = []
        flags = durable.FOLDER_FLAGS | os.O_NOFOLLOW
        with suppress(OSError), durable.opened(COMMITS, flags, dir_fd=self._folder) as box:
            names = {name for name in os.listdir(box) if re.fullmatch("[0-8][0-9]{18}", name)}
            self._taken &= names
            for name in names - self._taken:
                with suppress(OSError):
                    found.append(self._take(box, name))
        return list(filter(None, found))

    def _take(self, box: int, name: str) -> Caller | None:
        self.is_used = True
        is_waiting = partial(_is_locked, self._folder, int(name))
        status = os.lstat(name, dir_fd=box)
        if not (is_waiting() and stat.S_ISREG(status.st_mode) and _is_ours(status)):
            os.unlink(name, dir_fd=box)
            return None
        flags = os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
        with durable.opened(os.fsencode(name), flags, dir_fd=box) as fd:
            if not (_is_ours(os.fstat(fd)) and (lines := _lines(fd))):
                return None
            durable.write_all(fd, b"\n")
            self._taken.add(name)
            return Caller(parse_request(lines[0]), is_waiting, partial(_append, os.dup(fd)))


def _is_ours(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid())


def _append(fd: int, answer: bytes) -> None:
    try:
        durable.write_all(fd, answer + b"\n")
    except OSError:
        with suppress(OSError):  # even on a full disk, the caller must not wait for ever
            os.ftruncate(fd, 0)
    durable.let_go(fd)


def parse_request(text: bytes) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return None
