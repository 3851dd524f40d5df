"""The files whose latest store has not succeeded.

A job that compresses never learns how its store ended, and a RENAME follows regardless. Without
a mark that outlives the daemon, that RENAME would be answered, or commit an earlier upload.
"""

import os
import time
from contextlib import suppress

from ...disk import durable
from ...spool.layout import short_hash
from .names import File


class Unfinished:
    """One empty file for each. Its methods block, and their changes are durable."""

    def __init__(self, spool: str) -> None:
        self._folder = os.path.join(spool, "condor-unfinished")
        os.makedirs(self._folder, 0o700, exist_ok=True)
        durable.sync_folder(spool)

    def _path(self, file: File) -> str:
        return f"{self._folder}/{short_hash(f'{file.job}/{file.group}')}"

    def __contains__(self, file: File) -> bool:
        try:
            os.stat(self._path(file))
        except FileNotFoundError:
            return False
        return True

    def add(self, file: File) -> None:
        with durable.opened(self._path(file), os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
            durable.sync_folder(self._folder)

    def discard(self, file: File) -> None:
        try:
            os.unlink(self._path(file))
        except FileNotFoundError:
            return
        durable.sync_folder(self._folder)

    def expire(self, age: float) -> None:
        with os.scandir(self._folder) as marks:
            for mark in marks:
                with suppress(FileNotFoundError):
                    if mark.stat().st_mtime < time.time() - age:
                        os.unlink(mark)
