"""Looking after the spool's disk while the daemon runs."""

import os

import trio

from ..model.errors import CheckpointError
from ..service.context import Context
from ..service.threads import Lane
from ..storage.spool.storage import Spool

_PAUSE_SECONDS = 0.25
_ROUNDS_PER_RETRY = 240
_STUCK_SECONDS = 30.0
_ROOM_FOR_BALLAST = 4 << 20


class DiskMaintenance:
    def __init__(self, context: Context, spool: Spool) -> None:
        self._context = context
        self._spool = spool
        self._lane = Lane(2)
        self._fault: str | None = None
        self._probed_at = trio.current_time()

    def trouble(self) -> str | None:
        """Why the daemon is unhealthy. A full disk is not, since restores still work."""
        if trio.current_time() - self._probed_at > _STUCK_SECONDS:
            return "the spool's disk does not answer"
        return self._fault

    async def probe(self) -> None:
        try:
            self._fault = await self._lane.run(self._probe)
        except CheckpointError as error:
            self._fault = str(error)
        self._probed_at = trio.current_time()

    def _probe(self) -> str | None:
        spool, metrics = self._spool, self._context.metrics
        if not os.path.exists(spool.layout.format):
            return "the spool has gone"
        space = spool.space()
        metrics.free_bytes.set(space.free)
        metrics.size_bytes.set(space.total)
        if space.free > _ROOM_FOR_BALLAST:
            spool.ballast.refill()
        return None if os.access(spool.layout.uploads, os.W_OK) else "the spool cannot be written"

    async def watch_disk(self) -> None:
        while True:
            await trio.sleep(1)
            await self.probe()
            if not self._context.transfers:
                self._context.pool.trim()

    async def empty_trash(self) -> None:
        while True:
            for round_ in range(_ROUNDS_PER_RETRY):
                if self._spool.trash.has_work or round_ == 0:
                    with self._context.recorder.tolerating("emptying the trash"):
                        await self._lane.run(self._spool.reclaim)
                await trio.sleep(_PAUSE_SECONDS)
