"""Linux's inotify, which the standard library lacks."""

import ctypes
import fcntl
import os
import struct
import termios
from collections.abc import Iterator

MODIFY, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x8, 0x40, 0x80, 0x100, 0x200
OVERFLOW, IGNORED, IS_FOLDER = 0x4000, 0x8000, 0x40000000
_ONLY_FOLDER, _DONT_FOLLOW, _NOT_DELETED = 0x1000000, 0x2000000, 0x4000000
_EVENTS = MODIFY | CLOSE_WRITE | MOVED_FROM | MOVED_TO | CREATE | DELETE
_WANTED = _EVENTS | _ONLY_FOLDER | _DONT_FOLLOW | _NOT_DELETED
_HEADER = struct.Struct("iIII")


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Inotify:
    def __init__(self, root: bytes) -> None:
        self._root = root
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._folders: dict[int, bytes] = {}
        self.fd = _checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))

    def add(self, folder: bytes) -> None:
        """Adding a folder again after a rename gives its events the new path."""
        location = os.path.join(self._root, folder)
        self._folders[_checked(self._libc.inotify_add_watch(self.fd, location, _WANTED))] = folder

    def events(self) -> Iterator[tuple[int, bytes]]:
        """The mask and the path of each event so far."""
        (queued,) = struct.unpack("i", fcntl.ioctl(self.fd, termios.FIONREAD, bytes(4)))
        data, offset = os.read(self.fd, queued) if queued else b"", 0
        while offset < len(data):
            watch, mask, _, size = _HEADER.unpack_from(data, offset)
            offset += _HEADER.size + size
            name = data[offset - size : offset].rstrip(b"\0")
            if mask & IGNORED:
                self._folders.pop(watch, None)
            elif mask & OVERFLOW or watch in self._folders:
                yield mask, os.path.join(self._folders.get(watch, b""), name)

    def close(self) -> None:
        os.close(self.fd)
