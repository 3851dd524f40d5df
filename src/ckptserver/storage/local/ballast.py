"""Room that is held back, so that removals and logs still work on a full disk."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ...model.errors import FULL_ERRNOS
from ...system.disk import durable

T = TypeVar("T")

# Separate files, so that each one given up frees an inode as well.
_PIECES = 16
_PIECE_BYTES = 64 << 10


class Ballast:
    def __init__(self, folder: str) -> None:
        self._pieces = [f"{folder}/{index}" for index in range(_PIECES)]
        self._folder = folder
        self._lock = threading.Lock()
        self._whole = False

    def refill(self, urgent_only: bool = False) -> None:
        pieces = self._pieces[_PIECES // 2 if urgent_only else 0 :]
        with self._lock, suppress(OSError):
            for piece in () if self._whole else pieces:
                with durable.opened(piece, os.O_WRONLY | os.O_CREAT) as fd:
                    if os.fstat(fd).st_size < _PIECE_BYTES:
                        os.posix_fallocate(fd, 0, _PIECE_BYTES)
            self._whole = self._whole or not urgent_only

    def with_room(self, write: Callable[[], T], urgent: bool = False) -> T:
        """Repeat `write` from its start while the disk is full and a piece can be given up.

        Half of the pieces are for urgent writes: those that will free more than they take.
        """
        while True:
            try:
                return write()
            except OSError as error:
                if error.errno not in FULL_ERRNOS or not self._give_up_one(urgent):
                    raise

    def _give_up_one(self, urgent: bool) -> bool:
        with self._lock:
            self._whole = False
            for piece in self._pieces[: None if urgent else _PIECES // 2]:
                with suppress(FileNotFoundError):
                    os.unlink(piece)
                    # A journal lends freed blocks again only after its next commit.
                    durable.sync_folder(self._folder)
                    return True
            return False
