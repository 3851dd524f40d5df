"""Looking after the spool's disk while the daemon runs."""

import math
import os
import time
from contextlib import suppress
from itertools import repeat

from ..model.errors import FULL_ERRNOS, SHORTAGE_ERRNOS, server_failure
from ..system.disk import durable
from ..system.stalls import Stopwatch, within
from .opening import Opened

_WRITE_PAUSE = 5.0
_CLOCK_SAVE_PAUSE = 60.0
_SAVE_SECONDS = 1.0
_TRASH_PAUSE = 0.25
_TRASH_RETRY_SECONDS = 60.0
_ROOM_FOR_BALLAST = 4 << 20


class DiskMaintenance:
    def __init__(self, opened: Opened) -> None:
        self._opened = opened
        self._spool = opened.spool
        self._emptied_at = -math.inf
        self._fault: str | None = None
        self._write_fault: str | None = None
        self._inode_fault: str | None = None
        self._stopwatch = Stopwatch()
        health, tasks = opened.metrics.health, opened.tasks
        health.time("disk", self._stopwatch, "the spool's disk does not answer")
        # A full disk is no trouble, since restores still work and the clients are told.
        health.add("disk", lambda: self._fault or self._write_fault)
        health.add("inodes", lambda: self._inode_fault)
        self._watch()
        tasks.start("watching the disk", repeat(1), self._watch)
        tasks.start("trying the disk", repeat(_WRITE_PAUSE), self._try_writing)
        tasks.start("emptying the trash", repeat(_TRASH_PAUSE), self._empty_trash)
        opened.service.clock.load(self._spool.layout.clock)
        self._save_clock()
        tasks.start("saving the clock", repeat(_CLOCK_SAVE_PAUSE), self._save_clock)

    def _save_clock(self) -> None:
        with suppress(OSError):  # an earlier save errs on the side of keeping jobs
            self._opened.service.clock.save(self._spool.layout.clock)

    def save_clock_if_quick(self) -> None:
        if not self._stopwatch.overdue(_SAVE_SECONDS):
            with suppress(TimeoutError):
                within(_SAVE_SECONDS, self._save_clock)

    def _try_writing(self) -> None:
        try:
            with self._stopwatch.timing():
                write_through(self._spool.layout.root)
            self._write_fault = None
        except OSError as error:
            passing = error.errno in FULL_ERRNOS | SHORTAGE_ERRNOS
            self._write_fault = None if passing else str(server_failure(error))

    def _watch(self) -> None:
        try:
            with self._stopwatch.timing():
                self._fault = self._probe()
        except OSError as error:
            self._fault = str(server_failure(error))
        if not self._opened.service.transfers:
            self._opened.pool.trim()

    def _probe(self) -> str | None:
        spool, metrics = self._spool, self._opened.metrics
        if not os.path.exists(spool.layout.format):
            return "the spool has gone"
        space = spool.space()
        metrics.free_bytes.set(space.free)
        metrics.size_bytes.set(space.total)
        inodes = spool.inodes()
        self._inode_fault = (
            f"the spool's disk has only {inodes.free:,} inodes left; remove old jobs with `ckpt rm`"
            if inodes.scarce
            else None
        )
        if space.free > _ROOM_FOR_BALLAST:
            spool.ballast.refill(urgent_only=inodes.scarce)
        return None if os.access(spool.layout.uploads, os.W_OK) else "the spool cannot be written"

    def _empty_trash(self) -> None:
        if self._spool.trash.has_work or time.monotonic() > self._emptied_at + _TRASH_RETRY_SECONDS:
            self._emptied_at = time.monotonic()
            self._spool.reclaim()


def write_through(folder: str) -> None:
    # The kernel answers a stat from memory, even when the disk hangs. This needs no free space.
    os.utime(folder)
    durable.sync_folder(folder)
