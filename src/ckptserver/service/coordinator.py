"""What a front door calls."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import trio

from .._version import __version__
from ..model.errors import CheckpointError, Superseded
from ..model.fields import Fields
from ..model.names import Job
from ..model.parts import Part
from .access import Caller
from .context import Context
from .jobs import Jobs
from .pending import group_of
from .recent import Recent
from .transfer.incoming import Incoming, StoreRequest
from .transfer.outgoing import Outgoing, RestoreRequest
from .transfer.record import OK, RESTORE, STORE, Ended, Transfer


class _Writer(NamedTuple):
    scope: trio.CancelScope
    ended: trio.Event
    displaced_by: set[str]
    """The ids of the uploads that want its place."""


class Service:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.jobs = Jobs(context)
        self._started = time.monotonic()
        self._writers: dict[tuple[Job, str], _Writer] = {}
        # A client may not have heard which run it is in, and its retry must stay in that.
        self._broken_runs: Recent[tuple[Job, str], int | None] = Recent(16384)

    @asynccontextmanager
    async def store(self, transfer: Transfer, request: StoreRequest) -> AsyncIterator[Incoming]:
        """However the block ends, the transfer is on record and nothing is held."""
        incoming = Incoming(self.context, transfer, request)
        key = upload = transfer.job, request.upload
        writer = _Writer(trio.CancelScope(), trio.Event(), set())
        try:
            async with self._recording(incoming):
                if request.part is not None:
                    key = transfer.job, await self._place_of(transfer.job, request, request.part)
                # One writer at a time: a retry displaces the connection that it gave up on.
                while earlier := self._writers.get(key):
                    earlier.displaced_by.add(request.upload)
                    earlier.scope.cancel()
                    await earlier.ended.wait()
                self._writers[key] = writer
                if transfer.run is None:
                    transfer.run = self._broken_runs.get(upload)
                with writer.scope:
                    yield incoming
                if writer.scope.cancelled_caught:
                    if request.upload in writer.displaced_by:
                        raise Ended("displaced")
                    # Its client may be alive, and must not take the place back by retrying.
                    raise Superseded(f"a newer store of part {transfer.part} has replaced this one")
        finally:
            if self._writers.get(key) is writer:
                del self._writers[key]
                if transfer.outcome != OK and request.run is None:
                    self._broken_runs.put(upload, transfer.run)
            writer.ended.set()

    async def _place_of(self, job: Job, request: StoreRequest, part: Part) -> str:
        if (run := request.run) is None:
            run = (await self.context.control.run(self.context.storage.load, job)).record.run
        return f"{group_of(run, request.label, part.of)}/{part.rank}"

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
