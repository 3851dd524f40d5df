"""What a front door calls."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from ..model.errors import CheckpointError
from ..model.fields import Fields
from ..model.names import Job
from ..model.version import __version__
from .access import Caller
from .context import Context
from .incoming import Incoming, StoreRequest
from .jobs import Jobs
from .outgoing import Outgoing, RestoreRequest
from .transfer import RESTORE, STORE, Ended, Transfer


class Service:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.jobs = Jobs(context)
        self._started = time.monotonic()
        self._writers: dict[tuple[Job, str], tuple[trio.CancelScope, trio.Event]] = {}

    @asynccontextmanager
    async def store(self, transfer: Transfer, request: StoreRequest) -> AsyncIterator[Incoming]:
        """However the block ends, the transfer is on record and nothing is held."""
        incoming = Incoming(self.context, transfer, request)
        key = transfer.job, request.upload
        scope, ended = trio.CancelScope(), trio.Event()
        try:
            async with self._recording(incoming):
                # One writer at a time: a retry displaces the connection that it gave up on.
                while earlier := self._writers.get(key):
                    earlier[0].cancel()
                    await earlier[1].wait()
                self._writers[key] = scope, ended
                with scope:
                    yield incoming
                if scope.cancelled_caught:
                    raise Ended("displaced")
        finally:
            if self._writers.get(key) == (scope, ended):
                del self._writers[key]
            ended.set()

    @asynccontextmanager
    async def restore(self, transfer: Transfer, request: RestoreRequest) -> AsyncIterator[Outgoing]:
        """However the block ends, the transfer is on record and nothing is held."""
        outgoing = Outgoing(self.context, transfer, request)
        async with self._recording(outgoing):
            yield outgoing

    @asynccontextmanager
    async def _recording(self, side: Incoming | Outgoing) -> AsyncIterator[None]:
        transfer = side.transfer
        ending: BaseException = Ended("aborted")
        try:
            transfer.caller.identity.check(transfer.job)
            self.context.transfers.add(transfer)
            yield
        except BaseException as error:
            ending = error
            raise
        finally:
            if side.turn is not None:
                side.turn.leave()
            if not side.closed:
                await self.context.bulk.run_surely(side.close, ending)
            self.context.transfers.discard(transfer)

    async def record_refusal(self, transfer: Transfer, error: CheckpointError) -> None:
        """For a store or a restore that was turned away before it reached the service."""
        transfer.end(error)
        await self.context.control.run_surely(self.context.recorder.transfer, transfer)

    async def status(self, caller: Caller) -> Fields:
        context = self.context
        space = await context.control.run(context.storage.space)
        stores, restores = context.admission[STORE], context.admission[RESTORE]
        return {
            "version": __version__,
            "store": context.storage.store_id,
            "time": time.time(),
            "uptime": time.monotonic() - self._started,
            "owner": caller.identity.owner,
            "admin": caller.identity.admin,
            "free_bytes": space.free,
            "total_bytes": space.total,
            "keep": context.settings.keep,
            "quota": context.settings.quota,
            "stores_active": len(stores.running) + len(stores.slow),
            "stores_queued": len(stores.queued),
            "restores_active": len(restores.running) + len(restores.slow),
            "restores_queued": len(restores.queued),
        }
