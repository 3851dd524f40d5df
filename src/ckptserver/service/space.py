"""Quotas and free space. An upload reserves its room before its bytes travel."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import structlog
from attrs import define, field

from ..config.quotas import Quotas
from ..config.settings import Settings
from ..config.units import format_size
from ..model import job as rules
from ..model.errors import CheckpointError, DiskFull, NoSpace
from ..model.job import JobState
from ..model.limits import FREE_OVERHEAD
from ..model.names import Job
from ..model.parts import Group
from ..protocol.requests import Store
from ..storage.interface import Space, Storage
from ..storage.usage import NOTHING, Usage, checkpoints_usage, job_overhead, job_usage
from .pending import SHARED_USAGE_SECONDS
from .recent import Recent
from .transfer.record import Transfer
from .transfer.reservations import Holdings, Ledger, Reservation, Standing

log = structlog.get_logger()

_DEFAULT_MIN_FREE = 1 << 30
# What outgrows its reservation reserves as much again as it has, up to this, where there is room.
_LONGEST_STEP = 64 << 20
_HOLDERS_NAMED = 5
_HOLDERS_PAUSE = 1.0


class _Shortage(NamedTuple):
    error: NoSpace
    hopeless: bool
    """Whether deleting broken uploads cannot help."""
    of_disk: bool = False


class _NextCommit(NamedTuple):
    """What a job's latest store, with the other parts of its step, has asked of pruning."""

    step: object = None
    pins: frozenset[str] = frozenset()
    keep: int = 0


@define
class SpaceAccounts:
    """Its methods block. An owner's usage is read on first need, and then follows updates."""

    _storage: Storage
    _settings: Settings
    quotas: Quotas
    _pending: Callable[[JobState], Mapping[Group, Usage]]
    ledger: Ledger = field(factory=Ledger)
    _readings: Iterator[int] = field(factory=lambda: itertools.count(1))
    _scanned: dict[str, float] = field(factory=dict)
    _followed: set[str] = field(factory=set)
    _next_holders_line: float = 0.0
    _next_commits: Recent[Job, _NextCommit] = field(factory=lambda: Recent(16384))

    @property
    def outstanding(self) -> int:
        return self.ledger.promised.data

    def holdings(self, state: JobState) -> Holdings:
        _, pins, keep = self._next_commits.get(state.job, _NextCommit())
        pruned = rules.surplus_of_next(state, keep or state.keep(self._settings.keep), pins)
        # Damage is the server's fault, and must not keep a job from storing again.
        doomed = {*pruned, *state.record.damaged}
        credit = checkpoints_usage([each for n, each in state.summaries.items() if n in doomed])
        groups = self._pending(state)
        steps = tuple(each for each in groups.items() if each[0].parts)
        pending = sum(groups.values(), NOTHING)
        pinned = sum(each.stored_bytes for n, each in state.summaries.items() if state.pins_on(n))
        return Holdings(job_usage(state), pending, credit, state.exists, steps, pinned)

    @contextmanager
    def expecting(self, transfer: Transfer, request: Store, highest: int) -> Iterator[None]:
        """Reserve in this block: a store's pin and count change what its commit will prune."""
        job = transfer.job
        step = transfer.run, request.label, request.parts, highest  # a label may come again
        before = self._next_commits.get(job, _NextCommit())
        others = before if request.parts and before.step == step else _NextCommit()
        keep = max(others.keep, request.keep or 0)
        self._next_commits.put(job, _NextCommit(step, others.pins.union(request.pins), keep))
        try:
            yield
        except NoSpace:
            if request.pins or request.keep:  # the job's other stores must not pay for it
                self._next_commits.put(job, before)
                self.refresh(job)
            raise

    def _follows(self, owner: str) -> bool:
        """Whoever has had a quota stays counted, since a reload may bring it back."""
        if self.quotas.of(owner) is not None:
            self._followed.add(owner)
        return owner in self._followed

    def refresh(self, job: Job) -> None:
        """Call after each update. It reads the job itself, since callers may come in any order."""
        if self._follows(job.owner):
            reading = next(self._readings)
            # The update stands, and the job's next store reads again.
            with suppress(OSError, CheckpointError):
                self.ledger.note(job, self.holdings(self._storage.load(job)), reading)

    def check_room_for(self, job: Job) -> None:
        """Call before making a job with no checkpoint, which takes disk all the same."""
        if (quota := self.quotas.of(job.owner)) is None or self._storage.load(job).exists:
            return
        for max_age in (SHARED_USAGE_SECONDS, 0):
            self._scan(job.owner, max_age)
            used = self.ledger.used(job.owner)
            if (used + job_overhead()).counted <= max(quota, used.counted):
                return
        raise _quota_error(job.owner, quota, "another job", used, job_overhead())

    def reserve(
        self, reservation: Reservation, size: Usage, earlier: Usage = NOTHING, likely: int = 0
    ) -> None:
        """Where there is room, the `likely` bytes of a stream are reserved too."""
        reservation.written = earlier
        self._scan(reservation.job.owner, SHARED_USAGE_SECONDS)
        self.refresh(reservation.job)
        self._resize(reservation, size.at_least(earlier), Usage(likely, size.overhead))

    def grow(self, reservation: Reservation, size: Usage) -> None:
        has = reservation.size
        spare = Usage(
            min(size.data, _LONGEST_STEP) * (size.data > has.data),
            min(size.overhead, _LONGEST_STEP) * (size.overhead > has.overhead),
        )
        self._resize(reservation, size.at_least(has), spare)

    def check_empty(self, reservation: Reservation) -> None:
        """Call before committing no data. That prunes no data either, so it gets no credit."""
        holdings = self.ledger.account(reservation.job).holdings
        if holdings.credit.data and not holdings.pending.data:
            self.ledger.release(reservation)
            reservation.prunes = False
            self._resize(reservation, reservation.written, NOTHING)

    def release(self, reservation: Reservation) -> None:
        self.ledger.release(reservation)

    def _try_resize(self, reservation: Reservation, size: Usage) -> _Shortage | None:
        owner, space = reservation.job.owner, self._storage.space()
        kept, has = self._storage.kept_uploads(owner), reservation.size
        # A store that was let in must not fail for its overhead while the disk has room.
        keeps_its_word = has != NOTHING and size.data <= has.data

        def objection(promised: Usage, standing: Callable[[], Standing]) -> _Shortage | None:
            if self.quotas.of(owner) is not None:
                over_quota = partial(self._over_quota, reservation.transfer, size, standing())
                if error := over_quota(kept):
                    return _Shortage(error, bool(over_quota(NOTHING)))
            covered = reservation.written
            if keeps_its_word:
                covered, promised = has, NOTHING
            if error := self._over_disk(size, covered, promised, space):
                return _Shortage(error, size.total > space.total, of_disk=True)
            return None

        return self.ledger.resize(reservation, size, objection)

    def _resize(self, reservation: Reservation, size: Usage, spare: Usage) -> None:
        if self._try_resize(reservation, size + spare) and (
            shortage := self._make_room(reservation, size)
        ):
            if shortage.of_disk:
                self._log_holders(reservation.job)
            raise shortage.error

    def _make_room(self, reservation: Reservation, size: Usage) -> _Shortage | None:
        """A live store is worth more than broken uploads, but they go only if that may help."""
        owner = reservation.job.owner
        if not self._try_resize(reservation, size):
            return None
        for idle in self.ledger.lapse_idle():
            log.warning("reservation-lapsed", job=str(idle.job), peer=idle.transfer.caller.address)
        self._scan(owner, 0)
        if not (shortage := self._try_resize(reservation, size)) or shortage.hopeless:
            return shortage
        for make_room in (
            lambda: None,  # emptying the trash may be enough
            lambda: (
                self._storage.kept_uploads(owner).total and self._storage.drop_uploads(0, owner)
            ),
            lambda: self._others_stand_in_the_way(size) and self._storage.drop_uploads(0),
        ):
            make_room()
            with suppress(OSError):
                self._storage.reclaim()
            if not (shortage := self._try_resize(reservation, size)):
                break
        return shortage

    def _others_stand_in_the_way(self, size: Usage) -> bool:
        space, kept = self._storage.space(), self._storage.kept_uploads(None)
        return size.total <= space.free - self.min_free(space) + kept.total

    def _log_holders(self, refused: Job) -> None:
        """Only the admin may learn of other owners' jobs. Naming them takes a walk over all."""
        if self.ledger.promised.total and time.monotonic() >= self._next_holders_line:
            self._next_holders_line = time.monotonic() + _HOLDERS_PAUSE
            accounts = self.ledger.uploading().items()
            held = Counter({str(job): (a.reserved - a.written).data for job, a in accounts})
            holders = dict(held.most_common(_HOLDERS_NAMED))
            log.warning("disk-reserved", job=str(refused), holders=holders)

    def _scan(self, owner: str, max_age: float) -> None:
        scanned, now = self._scanned.get(owner), time.monotonic()
        due = scanned is None or (self._settings.remote and now - scanned >= max_age)
        if due and self._follows(owner):
            if scanned is not None:
                self._scanned[owner] = now  # other stores need not wait for it, or repeat it
            reading = next(self._readings)
            # Those that the storage has forgotten since count as empty.
            unseen = self.ledger.jobs(owner) if scanned else set()
            for state in self._storage.jobs(owner):
                self.ledger.note(state.job, self.holdings(state), reading)
                unseen.discard(state.job)
            for job in unseen:
                self.ledger.note(job, Holdings(), reading)
            self._scanned[owner] = now

    def _over_quota(
        self, transfer: Transfer, size: Usage, standing: Standing, kept: Usage
    ) -> NoSpace | None:
        quota, account = self.quotas.of(transfer.job.owner), standing.account
        # Steps that may never complete must not stand in the way of one that can.
        own = transfer.run, transfer.label, transfer.parts
        others = (
            has for step, has in account.holdings.steps if (step.run, step.label, step.parts) != own
        )
        spared = sum(others, NOTHING)
        after = standing.others + kept + account.settled + account.growth - spared
        # Histories grow unasked, so overhead never stops a job that only replaces a checkpoint.
        grows = (account.growth + account.holdings.pending - spared).total > 0
        if quota is None or (after.counted if grows else after.data) <= quota:
            return None
        used = standing.used + kept
        size += NOTHING if account.holdings.exists else job_overhead()
        more = (used + size).counted - used.counted
        what, pinned = f"{format_size(more)} more", account.holdings.pinned
        return _quota_error(transfer.job.owner, quota, what, used, size, pinned)

    def _over_disk(
        self, size: Usage, covered: Usage, promised: Usage, space: Space
    ) -> NoSpace | None:
        room = space.free - self.min_free(space)
        if (size - covered + promised).total <= room:
            return None
        held = f", and stores under way have reserved {format_size(promised.total)}"
        return DiskFull(
            f"the server's disk has no room for {format_size(size.total)} "
            f"({format_size(max(room, 0))} is free beyond its --min-free"
            f"{held * bool(promised.total)}); remove old jobs with `ckpt rm`, or tell its admin"
        )

    def min_free(self, space: Space) -> int:
        chosen = self._settings.min_free
        return min(_DEFAULT_MIN_FREE, space.total // 100) if chosen is None else chosen


def _quota_error(
    owner: str, quota: int, what: str, used: Usage, more: Usage, pinned: int = 0
) -> NoSpace:
    overhead = (used + more).overhead - FREE_OVERHEAD
    hint = f"; files, folders, links and jobs count for {format_size(overhead)} beyond their data"
    pins = f"; this job's pins hold {format_size(pinned)}, which `ckpt unpin` lets go"
    return NoSpace(
        f"{owner}'s quota of {format_size(quota)} has no room for {what} "
        f"({format_size(used.counted)} in use){hint * (overhead > 0)}{pins * bool(pinned)}; "
        "remove old jobs or checkpoints with `ckpt rm`"
    )
