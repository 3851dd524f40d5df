"""Quotas and free space. An upload reserves its room before its bytes travel."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from attrs import define, field

from ..config.settings import Settings
from ..config.units import format_size
from ..model import job as rules
from ..model.errors import CheckpointError, NoSpace
from ..model.job import JobState
from ..model.names import Job
from ..storage.interface import Space, Storage
from .transfer.record import Transfer

_DEFAULT_MIN_FREE = 1 << 30
# A stream of unknown size reserves as much again as it has, up to this, where there is room.
_LONGEST_STEP = 64 << 20
# Other servers change a bucket too, so what was read of an owner's use goes out of date.
_SHARED_USAGE_SECONDS = 60.0


@define(eq=False)
class Reservation:
    transfer: Transfer
    prunes: bool = True
    size: int = 0
    earlier: int = 0
    """The part of `size` that an earlier connection has already written."""

    @property
    def job(self) -> Job:
        return self.transfer.job

    @property
    def written(self) -> int:
        return max(self.earlier, self.transfer.stored)


class _Usage(NamedTuple):
    reading: int = -1
    """Of two readings of a job, the one that began later counts."""
    stored: int = 0
    credit: int = 0
    """What the job's next commit will free by pruning."""


@define
class SpaceAccounts:
    """Its methods block. An owner's usage is read on first need, and then follows updates."""

    _storage: Storage
    _settings: Settings
    _pending_bytes: Callable[[Job], int]
    _lock: threading.Lock = field(factory=threading.Lock)
    _reservations: set[Reservation] = field(factory=set)
    _readings: Iterator[int] = field(factory=lambda: itertools.count(1))
    _usage: dict[Job, _Usage] = field(factory=dict)
    _totals: Counter[str] = field(factory=Counter)
    _scanned: dict[str, float] = field(factory=dict)

    @property
    def outstanding(self) -> int:
        return sum(max(each.size - each.written, 0) for each in list(self._reservations))

    def refresh(self, job: Job) -> None:
        """Call after each update. It reads the job itself, since callers may come in any order."""
        if self._settings.quota is not None:
            reading = next(self._readings)
            # The update stands, and the job's next store reads again.
            with suppress(OSError, CheckpointError):
                self._note(self._storage.load(job), reading)

    def _note(self, state: JobState, reading: int) -> None:
        # Damage is the server's fault, and must not keep a job from storing again.
        doomed = {*rules.surplus(state, self._settings.keep - 1), *state.record.damaged}
        credit = sum(each.stored_bytes for n, each in state.summaries.items() if n in doomed)
        stored = state.stored_bytes + (0 if state.unreadable else self._pending_bytes(state.job))
        with self._lock:
            before = self._usage.get(state.job, _Usage())
            if reading > before.reading:
                self._totals[state.job.owner] += stored - before.stored
                self._usage[state.job] = _Usage(reading, stored, credit)

    def reserve(self, reservation: Reservation, size: int, earlier: int = 0) -> None:
        reservation.earlier = earlier
        self._scan(reservation.job.owner, _SHARED_USAGE_SECONDS)
        self.refresh(reservation.job)
        self._resize(reservation, max(size, earlier))

    def grow(self, reservation: Reservation, size: int) -> int:
        """Gives the new size, which may be more than was asked for."""
        if self._try_resize(reservation, size + min(size, _LONGEST_STEP)):
            self._resize(reservation, size)
        return reservation.size

    def release(self, reservation: Reservation) -> None:
        with self._lock:
            self._reservations.discard(reservation)

    def _try_resize(self, reservation: Reservation, size: int) -> NoSpace | None:
        with self._lock:
            kept = self._storage.kept_upload_bytes(reservation.job.owner)
            shortage = self._over_quota(reservation, size, kept)
            shortage = shortage or self._over_disk(reservation, size)
            if shortage is None:
                reservation.size = size
                self._reservations.add(reservation)
            return shortage

    def _resize(self, reservation: Reservation, size: int) -> None:
        """A live store is worth more than broken uploads, but they go only if that may help."""
        if self._try_resize(reservation, size) is None:
            return
        self._scan(reservation.job.owner, 0)
        if not (shortage := self._try_resize(reservation, size)):
            return
        with self._lock:
            hopeless = self._over_quota(reservation, size, 0) or size > self._storage.space().total
        if hopeless:
            raise shortage
        for make_room in (
            lambda: None,  # emptying the trash may be enough
            lambda: self._storage.drop_uploads(0, reservation.job.owner),
            lambda: self._others_stand_in_the_way(size) and self._storage.drop_uploads(0),
        ):
            make_room()
            with suppress(OSError):
                self._storage.reclaim()
            if not (shortage := self._try_resize(reservation, size)):
                return
        raise shortage

    def _others_stand_in_the_way(self, size: int) -> bool:
        space = self._storage.space()
        return size <= space.free - self.min_free(space) + self._storage.kept_upload_bytes(None)

    def _scan(self, owner: str, max_age: float) -> None:
        scanned, now = self._scanned.get(owner), time.monotonic()
        due = scanned is None or (self._settings.remote and now - scanned >= max_age)
        if self._settings.quota is not None and due:
            if scanned is not None:
                self._scanned[owner] = now  # other stores need not wait for it, or repeat it
            reading = next(self._readings)
            # Those that the storage has forgotten since count as empty.
            unseen = {job for job in list(self._usage) if job.owner == owner} if scanned else set()
            for state in self._storage.jobs(owner):
                self._note(state, reading)
                unseen.discard(state.job)
            for job in unseen:
                self._note(JobState(job), reading)
            self._scanned[owner] = now

    def _over_quota(self, reservation: Reservation, size: int, kept: int) -> NoSpace | None:
        quota, own = self._settings.quota, reservation.job
        if quota is None:
            return None
        others = [r for r in self._reservations if r.job.owner == own.owner and r != reservation]
        growth = Counter({own: size})
        for each in others:
            growth[each.job] += each.size
        # A job's next prune is credited once, however many uploads it has.
        for job in {each.job for each in (*others, reservation) if each.prunes}:
            growth[job] -= self._usage.get(job, _Usage()).credit
        # Another job's upload may yet fail, so what it would free beyond its size is not ours.
        used = self._totals[own.owner] + kept
        used += sum(max(more, 0) for job, more in growth.items() if job != own)
        if used + growth[own] <= quota:
            return None
        return NoSpace(
            f"{own.owner}'s quota of {format_size(quota)} has no room for {format_size(size)} more "
            f"({format_size(used)} in use); remove old jobs or checkpoints with `ckpt rm`"
        )

    def min_free(self, space: Space) -> int:
        chosen = self._settings.min_free
        return min(_DEFAULT_MIN_FREE, space.total // 100) if chosen is None else chosen

    def _over_disk(self, reservation: Reservation, size: int) -> NoSpace | None:
        space = self._storage.space()
        promised = self.outstanding - max(reservation.size - reservation.written, 0)
        room = space.free - promised - self.min_free(space)
        if size - reservation.written <= room:
            return None
        return NoSpace(
            f"the server's disk has no room for {format_size(size)} ({format_size(max(room, 0))} "
            "is free beyond its --min-free); remove old jobs with `ckpt rm`, or tell its admin"
        )
