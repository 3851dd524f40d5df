"""Quotas and free space. An upload reserves its room before its bytes travel."""

import threading
from collections import Counter
from contextlib import suppress

from attrs import define

from ..model import job as rules
from ..model.errors import NoSpace
from ..model.job import JobState
from ..model.names import Job
from ..model.settings import Settings
from ..model.storage import Storage
from ..model.units import format_size

_DEFAULT_MIN_FREE = 1 << 30
# A stream of unknown size reserves this much ahead, where there is room.
_STEP = 64 << 20


@define(eq=False)
class Reservation:
    job: Job
    credit: int
    """What the commit will free by pruning."""
    size: int = 0
    written: int = 0


class Ledger:
    """Its methods block. An owner's usage is read on first need, and then follows updates."""

    def __init__(self, storage: Storage, settings: Settings) -> None:
        self._storage = storage
        self._settings = settings
        self._lock = threading.Lock()
        self._reservations: set[Reservation] = set()
        self._stored: dict[str, dict[str, int]] = {}
        self._totals: Counter[str] = Counter()
        self._scanned: set[str] = set()

    @property
    def outstanding(self) -> int:
        return sum(max(each.size - each.written, 0) for each in list(self._reservations))

    def note(self, state: JobState, unless_known: bool = False) -> None:
        if self._settings.quota is None:
            return
        owner, name = state.job
        with self._lock:
            jobs = self._stored.setdefault(owner, {})
            if name not in jobs or not unless_known:
                self._totals[owner] += state.stored_bytes - jobs.get(name, 0)
                jobs[name] = state.stored_bytes

    def reserve(self, state: JobState, size: int, on_disk: int, retain: bool) -> Reservation:
        """`on_disk` is the part of `size` that an earlier connection has already written."""
        doomed = [] if retain else rules.surplus(state, self._settings.keep - 1)
        credit = sum(state.summaries[n].stored_bytes for n in doomed if state.checkpoints[n])
        reservation = Reservation(state.job, credit, written=on_disk)
        self.note(state)
        self._resize(reservation, size)
        return reservation

    def grow(self, reservation: Reservation, size: int) -> None:
        with self._lock:
            if self._shortage(reservation, size + _STEP) is None:
                reservation.size = size + _STEP
                return
        self._resize(reservation, size)

    def release(self, reservation: Reservation) -> None:
        with self._lock:
            self._reservations.discard(reservation)

    def _resize(self, reservation: Reservation, size: int) -> None:
        owner = reservation.job.owner
        self._scan(owner)
        for last_try in (False, True):
            with self._lock:
                shortage = self._shortage(reservation, size)
                if shortage is None:
                    reservation.size = size
                    self._reservations.add(reservation)
                    return
                over_quota = self._over_quota(reservation, size) is not None
            if last_try:
                raise shortage
            # A live store is worth more than broken uploads that nobody may come back for.
            if over_quota or size <= self._storage.space().total:
                self._storage.drop_uploads(0, owner if over_quota else None)
                with suppress(OSError):
                    self._storage.reclaim()

    def _scan(self, owner: str) -> None:
        if self._settings.quota is not None and owner not in self._scanned:
            for state in self._storage.jobs(owner):
                self.note(state, unless_known=True)
            self._scanned.add(owner)

    def _shortage(self, reservation: Reservation, size: int) -> NoSpace | None:
        return self._over_quota(reservation, size) or self._over_disk(reservation, size)

    def _over_quota(self, reservation: Reservation, size: int) -> NoSpace | None:
        quota, owner = self._settings.quota, reservation.job.owner
        if quota is None:
            return None
        others = [r for r in self._reservations if r.job.owner == owner and r is not reservation]
        used = self._totals[owner] + self._storage.kept_upload_bytes(owner)
        used += sum(each.size for each in others)
        # A job's next prune is credited once, however many uploads it has.
        credit = sum({each.job: each.credit for each in (*others, reservation)}.values())
        if used - credit + size <= quota:
            return None
        return NoSpace(
            f"{owner}'s quota of {format_size(quota)} has no room for {format_size(size)} more "
            f"({format_size(used)} in use); remove old jobs with `ckpt rm`"
        )

    def _over_disk(self, reservation: Reservation, size: int) -> NoSpace | None:
        space = self._storage.space()
        min_free = self._settings.min_free
        if min_free is None:
            min_free = min(_DEFAULT_MIN_FREE, space.total // 100)
        promised = self.outstanding - max(reservation.size - reservation.written, 0)
        room = space.free - promised - min_free
        if size - reservation.written <= room:
            return None
        return NoSpace(
            f"the server's disk has no room for {format_size(size)} ({format_size(max(room, 0))} "
            "is free beyond its --min-free); remove old jobs with `ckpt rm`, or tell its admin"
        )
