"""The decisions of a store, in their order: check, reserve, wait, open, and at the end commit."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, nullcontext
from functools import partial

import trio
from attrs import define, field

from ..config.settings import Settings
from ..model import job as rules
from ..model.errors import Damaged, NotFound, Unavailable
from ..model.job import JobState
from ..model.manifest import too_many_entries
from ..model.names import Job
from ..model.summary import Summary
from ..protocol.requests import Store
from ..storage.interface import Reader, Storage, Upload
from ..storage.usage import NOTHING, Usage
from ..system.disk.buffers import BufferPool
from ..system.locks import KeyedLocks
from .active import ActiveTransfers
from .admission import Turn
from .pending import StoreResult
from .recent import Recent
from .reporting.recorder import Recorder
from .retries import Retries
from .space import SpaceAccounts
from .states import JobStates
from .threads import Lane, Lanes
from .transfer.incoming import SMALL_BYTES, Coordinator, Incoming, StoreGrant, least_usage
from .transfer.record import Ended, Transfer
from .transfer.reservations import Reservation

Receive = Callable[[Incoming], Awaitable[None]]
"""A front door's part: it gives the Incoming every entry and block."""
AtOnce = Callable[[Incoming], None]
"""The start of that part, for a small store. It runs on a thread, and waits only for a moment."""

# Offering a smaller checkpoint's blocks takes longer than receiving them again.
_WORTH_A_DELTA = 64 << 10
# A store that has waited longer is checked again, to spare it work that its commit would refuse.
_FRESH_SECONDS = 0.001
_THREADS_FOR_A_JOBS_PARTS = 8


@define
class _Repeated(Exception):
    first_answer: StoreResult


@define
class _Store:
    """What has been decided of one store so far."""

    transfer: Transfer
    request: Store
    group: str | None
    held: ExitStack
    turn: Turn
    loop: trio.lowlevel.TrioToken = field(factory=trio.lowlevel.current_trio_token)
    state: JobState = field(init=False)
    upload: Upload = field(init=False)
    reservation: Reservation = field(init=False)
    is_small: bool = False
    is_open: bool = False
    base_number: int = 0
    base: Reader | None = None
    incoming: Incoming | None = None


def _check_wanted(transfer: Transfer, upload: str, highest: int, state: JobState) -> None:
    """The last word before a commit."""
    # While a server is frozen, its client may store this elsewhere, and later steps after it.
    if state.highest > highest and state.number_of(upload) is None and transfer.is_abandoned():
        raise Ended("peer-reset", "its client has gone, and the job has a newer checkpoint")
    transfer.begin_commit()


def _expected_size(request: Store, state: JobState) -> int | None:
    """A stream that tells no size is taken to be like the job's last checkpoint."""
    if request.size is None and state.good:
        newest = state.summaries[state.good[-1]]
        return newest.bytes // (newest.parts or 1)
    return request.size


@define
class Stores:
    _settings: Settings
    _storage: Storage
    _states: JobStates
    _space: SpaceAccounts
    _retries: Retries
    _active: ActiveTransfers
    _recorder: Recorder
    _lanes: Lanes
    _pool: BufferPool
    _unreachable_bases: Recent[tuple[Job, int], bool] = field(factory=lambda: Recent(4096))
    """They are not offered for a delta again, so the client's next try sends every block."""
    _gates: KeyedLocks[trio.CapacityLimiter] = field(
        factory=lambda: KeyedLocks(partial(trio.CapacityLimiter, _THREADS_FOR_A_JOBS_PARTS))
    )

    async def store(
        self,
        transfer: Transfer,
        request: Store,
        receive: Receive,
        group: str | None = None,
        at_once: AtOnce | None = None,
    ) -> StoreResult:
        """Returns when it is durable and on record. With a `group`, it is left pending there."""
        transfer.describe(request)
        transfer.caller.identity.check(transfer.job)
        with self._states.joining(transfer):
            return await self._store(transfer, request, receive, group, at_once)

    async def _store(
        self,
        transfer: Transfer,
        request: Store,
        receive: Receive,
        group: str | None,
        at_once: AtOnce | None,
    ) -> StoreResult:
        control, bulk, active = self._lanes.control, self._lanes.bulk, self._active
        async with (
            self._retries.sole_writer(transfer, request) as writer,
            active.tracking(transfer) as held,
        ):
            with writer.until_displaced():
                store = _Store(transfer, request, group, held, active.enter(transfer))
                try:
                    if at_once is not None and request.part is None and bulk.has_room:
                        if result := await bulk.run(self._begin, store, at_once):
                            return result
                    else:
                        async with self._gate(transfer, control):
                            await control.run(self._admit, store)
                        # In a crowd, slots bound the threads and files of small stores too.
                        store.is_small &= bulk.has_room
                    if not store.is_small:
                        await self._wait_and_open(store)
                except _Repeated as repeated:
                    transfer.on_record = False  # the first try was the transfer
                    return repeated.first_answer
                await receive(incoming := store.incoming or self._grant(store))
                # The link is free from here on, so the next store need not wait for our fsyncs.
                active.release_slot(transfer)
                sealed = None if request.part is None else await bulk.run(incoming.seal)
                async with self._gate(transfer, bulk):
                    return await bulk.run(self._commit, store, incoming, sealed)

    def _begin(self, store: _Store, at_once: AtOnce) -> StoreResult | None:
        """A small store whose sender is quick is over in this one trip to a thread."""
        self._admit(store)
        if not store.is_small:
            return None
        at_once(incoming := self._grant(store))
        return self._commit(store, incoming) if incoming.ended else None

    async def _wait_and_open(self, store: _Store) -> None:
        transfer, control = store.transfer, self._lanes.control
        await self._active.wait_for_turn(transfer)
        if transfer.waited > _FRESH_SECONDS:
            async with self._gate(transfer, control):
                store.state = await control.run(self._check, transfer, store.request)
        store.base_number = self._base_of(store.request, store.state)
        # With no blocks to offer, it is opened by its first write.
        if store.base_number or store.upload.earlier.data:
            await control.run(self._open, store)

    def _grant(self, store: _Store) -> Incoming:
        transfer = store.transfer
        grant = StoreGrant(store.request, self._settings.max_files, store.is_open, store.is_small)
        coordinator = Coordinator(
            store.turn,
            partial(self._active.wait_for_turn, transfer),
            partial(self._take_room, store.reservation),
            partial(self._note_fault, transfer.job, store.base_number),
            partial(store.loop.run_sync_soon, transfer.notify),
        )
        store.incoming = incoming = Incoming(
            grant, transfer, store.upload, store.base, self._pool, self._lanes.bulk, coordinator
        )
        store.held.callback(incoming.close)
        self._space.ledger.use(store.reservation, NOTHING)  # from now on it can lapse
        return incoming

    def _gate(self, transfer: Transfer, lane: Lane) -> AbstractAsyncContextManager[object]:
        """A job's parts wait for each other's commit, and must not take every thread to do so."""
        return nullcontext() if transfer.part is None else self._gates[transfer.job, lane]

    def _check(self, transfer: Transfer, request: Store) -> JobState:
        if (request.entries or 0) > self._settings.max_files:
            raise too_many_entries(self._settings.max_files)
        state = self._states.load(transfer.job)
        rules.check_readable(state)
        if result := self._retries.first_answer(state, transfer.run, request):
            raise _Repeated(result)
        transfer.run = rules.writing_run(state, transfer.run)
        self._settings.check_keep(request.keep)
        rules.check_room_for_pins(state, request.pins)
        return state

    def _admit(self, store: _Store) -> None:
        """It opens nothing, or thousands of queued stores would use up the descriptors."""
        transfer, request, held = store.transfer, store.request, store.held
        store.state = state = self._check(transfer, request)
        if state.good:
            transfer.likely_size = state.summaries[state.good[-1]].bytes
        store.reservation = reservation = Reservation(transfer, prunes=not request.retain)
        held.callback(self._space.release, reservation)
        store.upload = upload = self._storage.claim_upload(transfer.job, request.upload)
        held.callback(self._let_go, lambda: upload.close(keep=transfer.may_resume))
        size = _expected_size(request, state)
        if size is not None and size <= SMALL_BYTES:
            store.is_small = not upload.earlier.data and not self._base_of(request, state)
        likely = size if size and store.is_small and request.size is None else 0
        with self._space.expecting(transfer, request, state.highest):
            self._space.reserve(reservation, least_usage(request), upload.earlier, likely)

    def _base_of(self, request: Store, state: JobState) -> int:
        """The number of the checkpoint that a delta can be made against, or 0."""
        for number in state.good[-1:] if request.delta else ():
            summary, part = state.summaries[number], request.part
            alike = summary.parts is None if part is None else part < (summary.parts or 0)
            worthwhile = alike and summary.stored_bytes > _WORTH_A_DELTA
            if worthwhile and not self._unreachable_bases.get((state.job, number)):
                return number
        return 0

    def _open(self, store: _Store) -> None:
        store.upload.open()
        store.is_open, job, number = True, store.transfer.job, store.base_number
        if number:
            try:
                store.base = self._storage.open_checkpoint(job, number, store.request.part)
                store.held.callback(self._let_go, store.base.close)
            except Unavailable as error:
                self._note_fault(job, number, error)
            except (NotFound, Damaged):
                pass  # a store must not depend on its predecessor

    def _take_room(self, reservation: Reservation, size: Usage) -> None:
        while not self._space.ledger.use(reservation, size):
            self._space.grow(reservation, size)

    def _commit(
        self, store: _Store, incoming: Incoming, sealed: Summary | None = None
    ) -> StoreResult:
        transfer, reservation, group = store.transfer, store.reservation, store.group
        summary = sealed or incoming.seal()
        check = partial(_check_wanted, transfer, summary.upload, store.state.highest)
        if not summary.bytes:
            self._space.check_empty(reservation)
        if transfer.part is not None:
            # Or its room would count twice against the other ranks, once it is pending.
            self._space.release(reservation)
        result = self._states.commit(
            transfer.job, summary, incoming.upload, transfer.part, group, check
        )
        if summary.parts is None and group is None:
            self._retries.remember(transfer.job, result)
        transfer.number, transfer.expected = result.number, summary.bytes
        transfer.step = dict(result.step)
        transfer.end(None)
        store.held.close()
        return result

    def _note_fault(self, job: Job, base_number: int, fault: Damaged | Unavailable) -> None:
        if isinstance(fault, Unavailable):
            self._unreachable_bases.put((job, base_number), True)
        else:
            # Not `found_damage`: if the mark cannot be written either, the disk is at fault, and
            # may recover with the checkpoint whole.
            with self._recorder.tolerating("marking a checkpoint as damaged"):
                self._states.set_damage(job, base_number, str(fault))

    def _let_go(self, close: Callable[[], None]) -> None:
        with self._recorder.tolerating("closing an upload"):
            close()
