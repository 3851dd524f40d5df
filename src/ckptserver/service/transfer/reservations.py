"""The room that jobs take and that uploads were promised, as running totals."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from attrs import define, evolve, field

from ...model.blocks import BLOCK_SIZE
from ...model.names import Job
from ...model.parts import Group
from ...storage.usage import NOTHING, Usage, job_overhead
from .record import Transfer

T = TypeVar("T")

IDLE_SECONDS = 15.0


@define(eq=False)
class Reservation:
    transfer: Transfer
    prunes: bool = True
    size: Usage = NOTHING
    written: Usage = NOTHING
    """The part of `size` that is on the disk, from this connection or from an earlier one."""
    blocks: int = -1
    """How far the transfer had come when it was last seen to move."""

    @property
    def job(self) -> Job:
        return self.transfer.job


class Holdings(NamedTuple):
    """What a job has on the disk, apart from its uploads."""

    stored: Usage = NOTHING
    pending: Usage = NOTHING
    credit: Usage = NOTHING
    """What its next commit will free by pruning."""
    exists: bool = False
    steps: tuple[tuple[Group, Usage], ...] = ()
    """What each step in parts has of `pending`."""
    pinned: int = 0
    """The data in `stored` that pins hold."""


@define
class Account:
    holdings: Holdings = field(factory=Holdings)
    reading: int = -1
    """Of two readings of a job, the one that began later counts."""
    uploads: int = 0
    pruning: int = 0
    reserved: Usage = NOTHING
    written: Usage = NOTHING

    @property
    def growth(self) -> Usage:
        """A job's next prune is credited once, however many uploads it has."""
        new_job = job_overhead() if self.uploads and not self.holdings.exists else NOTHING
        return self.reserved + new_job - (self.holdings.credit if self.pruning else NOTHING)

    @property
    def settled(self) -> Usage:
        return self.holdings.stored + self.holdings.pending

    @property
    def used(self) -> Usage:
        """An upload may yet fail, so what it would free beyond its size is not yet free."""
        return self.settled + self.growth.at_least(NOTHING)


@define
class _Owner:
    jobs: dict[Job, Account] = field(factory=dict)
    used: Usage = NOTHING
    """The sum over its jobs of `counted`."""
    counted: dict[Job, Usage] = field(factory=dict)
    changed: set[Job] = field(factory=set)
    """The jobs that are yet to be counted again. Only a quota needs that."""

    def recount(self) -> Usage:
        while self.changed:
            job = self.changed.pop()
            self.used -= self.counted.pop(job, NOTHING)
            if account := self.jobs.get(job):
                self.counted[job] = used = account.used
                self.used += used
        return self.used


class Standing(NamedTuple):
    """How things would stand if a reservation had the size that it asks for."""

    used: Usage
    """What the owner uses without this reservation."""
    others: Usage
    """What the owner's other jobs use."""
    account: Account


class Ledger:
    """No method waits for a disk, and none that a store calls walks the other reservations."""

    def __init__(self) -> None:
        self.promised = NOTHING
        self._lock = threading.Lock()
        self._owners: dict[str, _Owner] = {}
        self._held: set[Reservation] = set()
        # Those that have begun, the longest idle first.
        self._moved_at: OrderedDict[Reservation, float] = OrderedDict()

    def _changing(self, job: Job) -> Account:
        if (owner := self._owners.get(job.owner)) is None:
            owner = self._owners[job.owner] = _Owner()
        if (account := owner.jobs.get(job)) is None:
            account = owner.jobs[job] = Account()
        owner.changed.add(job)
        return account

    def _forget(self, job: Job) -> None:
        owner = self._owners[job.owner]
        del owner.jobs[job]
        if job not in owner.counted:
            owner.changed.discard(job)
        if not owner.jobs:
            del self._owners[job.owner]

    def note(self, job: Job, holdings: Holdings, reading: int) -> None:
        with self._lock:
            if reading > (account := self._changing(job)).reading:
                account.holdings, account.reading = holdings, reading

    def account(self, job: Job) -> Account:
        with self._lock:
            return evolve(self._owners.get(job.owner, _Owner()).jobs.get(job, Account()))

    def jobs(self, owner: str) -> set[Job]:
        with self._lock:
            return {*self._owners.get(owner, _Owner()).jobs}

    def used(self, owner: str) -> Usage:
        with self._lock:
            return self._owners.get(owner, _Owner()).recount()

    def uploading(self) -> dict[Job, Account]:
        with self._lock:
            jobs = {held.job for held in self._held}
        return {job: self.account(job) for job in jobs}

    def resize(
        self,
        held: Reservation,
        size: Usage,
        objection: Callable[[Usage, Callable[[], Standing]], T | None],
    ) -> T | None:
        """Gives the objection instead, if there is one.

        That is told what all other reservations have yet to write, and can ask for the standing.
        """
        with self._lock:
            promised = self.promised
            if held in self._held:
                promised -= held.size - held.written
            if (refusal := objection(promised, partial(self._standing, held, size))) is None:
                self._set(held, size)
            return refusal

    def _standing(self, held: Reservation, size: Usage) -> Standing:
        owner = self._owners.get(held.job.owner, _Owner())
        account = evolve(owner.jobs.get(held.job, Account()))
        others = owner.recount() - account.used
        if held in self._held:
            _enter(account, held, -1)
        used = others + account.used
        _enter(account, evolve(held, size=size), 1)
        return Standing(used, others, account)

    def release(self, held: Reservation) -> None:
        with self._lock:
            self._moved_at.pop(held, None)
            self._set(held, None)

    def _set(self, held: Reservation, size: Usage | None) -> None:
        account = self._changing(job := held.job)
        if held in self._held:
            self._held.remove(held)
            self.promised -= held.size - held.written
            _enter(account, held, -1)
        if size is not None:
            held.size = size
            self._held.add(held)
            self.promised += held.size - held.written
            _enter(account, held, 1)
        elif not account.uploads and account.reading < 0:
            self._forget(job)

    def use(self, held: Reservation, written: Usage) -> bool:
        """Note that so much is being written in all, if the reservation covers it."""
        with self._lock:
            if written.data > held.size.data or written.overhead > held.size.overhead:
                return False
            if written.data > held.written.data or written.overhead > held.written.overhead:
                more = written.at_least(held.written) - held.written
                held.written += more
                self.promised -= more
                self._owners[held.job.owner].jobs[held.job].written += more
            if held.blocks < (blocks := held.transfer.activity // BLOCK_SIZE):
                held.blocks = blocks
                self._moved_at[held] = time.monotonic()
                self._moved_at.move_to_end(held)
            return True

    def lapse_idle(self) -> list[Reservation]:
        """Take back what was promised to clients that send next to nothing.

        Their uploads go on, and ask for room as a stream does.
        """
        lapsed, now = [], time.monotonic()
        with self._lock:
            while self._moved_at and next(iter(self._moved_at.values())) < now - IDLE_SECONDS:
                held, _ = self._moved_at.popitem(last=False)
                if held.transfer.waiting_for_peer():
                    held.blocks = -1
                    lapsed.append(held)
                    self._set(held, held.written)
                else:
                    self._moved_at[held] = now
        return lapsed


def _enter(account: Account, held: Reservation, sign: int) -> None:
    account.uploads += sign
    account.pruning += sign * held.prunes
    apply = Usage.__add__ if sign > 0 else Usage.__sub__
    account.reserved = apply(account.reserved, held.size)
    account.written = apply(account.written, held.written)
