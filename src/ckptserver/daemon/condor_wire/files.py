"""The legacy protocol's files: what storing, finding, renaming and deleting one do to its job."""

import os
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import trio
from attrs import define, field

from ...model import job as rules
from ...model.errors import Damaged, NotFound, failure
from ...model.summary import Summary
from ...protocol.requests import Remove, Restore
from ...service.access import Caller
from ...service.coordinator import Service
from ...service.reporting.metrics import Metrics
from ...service.reporting.recorder import tolerating
from ...service.threads import Lane
from ...service.transfer.incoming import Fill, Incoming
from ...service.transfer.outgoing import Outgoing
from ...service.transfer.record import RESTORE, STORE, Ended, Transfer
from ...system.locks import KeyedLocks
from .images import order_of, read_image, store_request, transfer_of, write_image
from .marks import Marks
from .names import STAGED, File
from .packets import Status

# Long enough for the end of a stream to be noticed, whose sender has just closed it.
_STREAM_END_SECONDS = 1.0
_DELETED = "the file was deleted during its store"


@define(eq=False)
class OpenStore:
    """From its grant to its end."""

    transfer: Transfer
    file: File
    size: int | None
    order: int
    doubtful: bool
    """It has no size, and the RENAME that would vouch for it may be an earlier store's."""
    latest: bool = True
    """No later store of this file was granted."""
    displaced: bool = False
    """A later store of this file has succeeded."""
    scope: trio.CancelScope = field(factory=trio.CancelScope)
    ended: trio.Event = field(factory=trio.Event)


class Files:
    def __init__(self, service: Service, spool: str, metrics: Metrics) -> None:
        self._service = service
        self._jobs = service.jobs
        self._run = Lane(16).run
        self._counting = Lane(2)
        self._tolerating = partial(tolerating, metrics)
        # A job that compresses never learns how its store ended, and a RENAME follows regardless.
        self._unfinished = Marks(spool, "condor-unfinished")
        self._unrenamed = Marks(spool, "condor-unrenamed")
        self._locks = KeyedLocks(trio.Lock)
        self._stores: list[OpenStore] = []
        self._rename_targets: dict[trio.Event, File] = {}

    def expire_marks(self, age: float) -> None:
        """Blocking."""
        for marks in (self._unfinished, self._unrenamed):
            marks.expire(self._service.clock.ago(age))

    @asynccontextmanager
    async def _locked(self, *files: File) -> AsyncIterator[None]:
        async with AsyncExitStack() as locks:
            for job in sorted({file.job for file in files}):
                await locks.enter_async_context(self._locks[job])
            yield

    def _open_stores(self, *files: File) -> list[OpenStore]:
        return [store for store in self._stores if store.file in files]

    def _find(self, caller: Caller, file: File) -> Summary | None:
        """Blocking. Raises if there may be one that cannot be used."""
        if file.group is not None:
            return self._jobs.find_pending(caller, file.job, file.group)
        state = self._jobs.state(caller, file.job)
        with suppress(NotFound):
            return state.summaries[rules.choose(state)]
        return None

    def _orders(self, caller: Caller, files: Iterable[File]) -> list[int]:
        orders = []
        for file in files:
            with suppress(Damaged):  # which must not keep a good checkpoint from replacing it
                if summary := self._find(caller, file):
                    orders.append(order_of(summary))
        return orders

    async def exists(self, caller: Caller, file: File) -> bool:
        if await self._is_stored(caller, file):
            return True
        # "None" restarts the job from zero, so whatever is about to arrive is waited for.
        for ended in [ended for ended, target in self._rename_targets.items() if target == file]:
            await ended.wait()
        with trio.move_on_after(_STREAM_END_SECONDS):
            for store in self._open_stores(file):
                if store.size is None:
                    await store.ended.wait()
        return await self._is_stored(caller, file)

    async def _is_stored(self, caller: Caller, file: File) -> bool:
        async with self._locked(file):
            return await self._run(self._find, caller, file) is not None

    async def count(self, caller: Caller) -> int:
        def count() -> int:
            return sum(
                bool(state.checkpoints) + bool(self._find(caller, File(state.job, STAGED)))
                for state in self._jobs.visible(caller.identity)
            )

        return await self._counting.run(count)

    @asynccontextmanager
    async def storing(
        self, transfer: Transfer, file: File, size: int | None
    ) -> AsyncIterator[OpenStore]:
        """Raises at once if the store could not succeed. It holds no room and no slot yet."""
        both, transfer.expected = _both(file), size
        async with self._locked(file):
            transfer.run = await self._run(self._jobs.check_storable, transfer, size or 0)
            orders = await self._run(self._orders, transfer.caller, both)
            orders += [store.order for store in self._open_stores(*both)]
            awaited = await self._run(self._note_grant, file)
            order = max(time.time_ns(), max(orders, default=0) + 1)
            store = OpenStore(transfer, file, size, order, doubtful=awaited and size is None)
            for earlier in self._open_stores(file):
                earlier.latest = False
            self._stores.append(store)
        try:
            async with self._service.transfers.tracking(transfer):
                with store.scope:
                    yield store
                if store.scope.cancelled_caught:
                    raise Ended("aborted", _DELETED)
        finally:
            self._end(store)

    def _note_grant(self, file: File) -> bool:
        """Blocking. Says whether the RENAME of an earlier store may still come."""
        awaited = file in self._unrenamed
        self._unfinished.add(file)
        if file.group is not None:
            self._unrenamed.add(file)
        return awaited

    async def _expect_no_rename(self, file: File) -> None:
        if not any(store.latest for store in self._open_stores(file)):
            with self._tolerating("noting that no RENAME is to come"):
                await self._run(self._unrenamed.discard, file)

    def _end(self, store: OpenStore) -> None:
        if not store.ended.is_set():
            self._stores.remove(store)
            store.ended.set()

    async def receive(self, store: OpenStore, fill: Fill) -> int:
        """Receive the file and commit it. Gives its size."""
        transfer, file = store.transfer, store.file

        async def receive(incoming: Incoming) -> None:
            await write_image(store.size, fill, incoming)
            self._service.transfers.release_slot(transfer)  # the lock may take a while
            await locks.enter_async_context(self._locked(file))
            if store.displaced:
                raise Ended("displaced", "a store that was granted later has replaced the file")

        async with AsyncExitStack() as locks:
            request = store_request(file, store.size, store.order, transfer.run)
            result = await self._service.store(transfer, request, receive, file.group)
            await self._replaced(file, store.order, finished=store.latest and not store.doubtful)
            self._end(store)
        return result.summary.bytes

    async def _replaced(self, file: File, order: int, finished: bool) -> None:
        for store in self._open_stores(file):
            store.displaced |= store.order < order
        if finished:
            with self._tolerating("noting that a store has finished"):
                await self._run(self._unfinished.discard, file)

    async def rename(self, caller: Caller, source: File, target: File) -> Status:
        """Raises unless the shadow may take the answer for a success, as it takes every one."""
        self._rename_targets[ended := trio.Event()] = target
        try:
            for store in self._open_stores(source):
                if store.latest:
                    await store.ended.wait()
            async with self._locked(source, target):
                try:
                    return await self._rename(caller, source, target)
                finally:
                    await self._expect_no_rename(source)
        finally:
            del self._rename_targets[ended]
            ended.set()

    async def _rename(self, caller: Caller, source: File, target: File) -> Status:
        if await self._run(self._unfinished.__contains__, source):
            raise failure("bad-size", "the store before this RENAME is not known to be whole")
        if (summary := await self._run(self._find, caller, source)) is None:
            if await self._run(self._unrenamed.__contains__, source):
                await self._run(self._unfinished.add, source)  # for a repeat of this RENAME
                raise NotFound("the upload was damaged, expired or removed before its RENAME")
            return Status.NO_SUCH_FILE
        if source == target:
            return Status.OK
        order = order_of(summary)
        if any(other > order for other in await self._run(self._orders, caller, [target])):
            return Status.TARGET_IS_NEWER
        if source.group is not None and source.job == target.job:
            async with self.reading(transfer_of(RESTORE, source, caller), source) as outgoing:
                await read_image(outgoing)  # only to see that it can be read
            await self._run(self._jobs.commit_pending, caller, source.job, source.group)
        else:
            if source.group is None:
                state = await self._run(self._jobs.state, caller, source.job)
                rules.check_unpinned(state, state.checkpoints)
            await self._copy(caller, source, target, order)
            await self._remove(caller, source)
        await self._replaced(target, order, finished=not self._open_stores(target))
        return Status.OK

    def reading(self, transfer: Transfer, file: File) -> AbstractAsyncContextManager[Outgoing]:
        return self._service.restore(transfer, Restore(job=str(file.job)), file.group)

    async def _copy(self, caller: Caller, source: File, target: File, order: int) -> None:
        async with self.reading(transfer_of(RESTORE, source, caller), source) as outgoing:
            size, blocks = await read_image(outgoing)

            async def fill(block: memoryview) -> int:
                block[:] = (await anext(blocks))[0]
                return len(block)

            writing = transfer_of(STORE, target, caller)
            request = store_request(target, size, order)
            await self._service.store(
                writing, request, partial(write_image, size, fill), target.group
            )

    async def delete(self, caller: Caller, file: File) -> Status:
        async with self._locked(file):
            stores = self._open_stores(file)
            for store in stores:
                store.transfer.end(Ended("aborted", _DELETED))
                store.scope.cancel()
            for store in stores:
                await store.ended.wait()
            removed = await self._remove(caller, file)
            await self._expect_no_rename(file)
        return Status.OK if removed or stores else Status.NO_SUCH_FILE

    async def _remove(self, caller: Caller, file: File) -> bool:
        return await self._run(self._drop, caller, file, bool(self._open_stores(*_both(file))))

    def _drop(self, caller: Caller, file: File, job_in_use: bool) -> bool:
        """Blocking. The job goes with the last of its two files."""
        jobs, job = self._jobs, file.job
        state = self._jobs.state(caller, job)
        if file.group is not None:
            found = jobs.drop_pending(caller, job, file.group)
            numbers, other_stays = [], bool(state.checkpoints or state.unreadable)
        else:
            found = bool(state.checkpoints or state.unreadable)
            numbers = list(state.checkpoints)  # oldest first, so that a crash rolls nothing back
            rules.check_unpinned(state, numbers)
            other_stays = self._find(caller, File(job, STAGED)) is not None
        if other_stays or job_in_use:
            for number in numbers:
                jobs.remove(caller, Remove(job=str(job), number=number, key=os.urandom(16).hex()))
        elif state.exists:
            jobs.remove(caller, Remove(job=str(job), key=os.urandom(16).hex()))
        return found


def _both(file: File) -> tuple[File, File]:
    return File(file.job, None), File(file.job, STAGED)
