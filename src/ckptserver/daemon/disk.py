"""Looking after the spool's disk while the daemon runs."""

import math
import os
import time
from itertools import repeat

from ..model.errors import server_failure
from .opening import Opened

_TRASH_PAUSE = 0.25
_TRASH_RETRY_SECONDS = 60.0
_STUCK_SECONDS = 30.0
_ROOM_FOR_BALLAST = 4 << 20


class DiskMaintenance:
    def __init__(self, opened: Opened) -> None:
        self._opened = opened
        self._spool = opened.spool
        self._emptied_at = -math.inf
        self._watch()
        opened.tasks.start("watching the disk", repeat(1), self._watch)
        opened.tasks.start("emptying the trash", repeat(_TRASH_PAUSE), self._empty_trash)

    def trouble(self) -> str | None:
        """Why the daemon is unhealthy. A full disk is not, since restores still work."""
        if time.monotonic() - self._probed_at > _STUCK_SECONDS:
            return "the spool's disk does not answer"
        return self._fault

    def _watch(self) -> None:
        try:
            self._fault = self._probe()
        except OSError as error:
            self._fault = str(server_failure(error))
        self._probed_at = time.monotonic()
        if not self._opened.service.transfers:
            self._opened.pool.trim()

    def _probe(self) -> str | None:
        spool, metrics = self._spool, self._opened.metrics
        if not os.path.exists(spool.layout.format):
            return "the spool has gone"
        space = spool.space()
        metrics.free_bytes.set(space.free)
        metrics.size_bytes.set(space.total)
        if space.free > _ROOM_FOR_BALLAST:
            spool.ballast.refill()
        return None if os.access(spool.layout.uploads, os.W_OK) else "the spool cannot be written"

    def _empty_trash(self) -> None:
        if self._spool.trash.has_work or time.monotonic() > self._emptied_at + _TRASH_RETRY_SECONDS:
            self._emptied_at = time.monotonic()
            self._spool.reclaim()
