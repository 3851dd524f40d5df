"""What must be remembered of old files even when their job, or the daemon, has gone."""

import os
from contextlib import suppress

from ...storage.local.layout import short_hash
from ...system.disk import durable

Key = tuple[object, ...]


class Marks:
    """A set, with one empty file for each key. Its methods block, and their changes are durable."""

    def __init__(self, spool: str, name: str) -> None:
        self._folder = os.path.join(spool, name)
        os.makedirs(self._folder, 0o700, exist_ok=True)
        durable.sync_folder(spool)

    def _path(self, key: Key) -> str:
        return os.path.join(self._folder, short_hash("/".join(map(str, key))))

    def __contains__(self, key: Key) -> bool:
        try:
            os.stat(self._path(key))
        except FileNotFoundError:
            return False
        return True

    def add(self, key: Key) -> None:
        with durable.opened(self._path(key), os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
            durable.sync_folder(self._folder)

    def discard(self, key: Key) -> None:
        try:
            os.unlink(self._path(key))
        except FileNotFoundError:
            return
        durable.sync_folder(self._folder)

    def expire(self, before: float) -> None:
        with os.scandir(self._folder) as marks:
            for mark in marks:
                with suppress(FileNotFoundError):
                    if mark.stat().st_mtime < before:
                        os.unlink(mark)
