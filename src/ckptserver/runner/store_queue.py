"""Storing snapshots beside the running program: one at a time, and only the newest that waits."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

from ..client.net.retry import check_cancelled
from ..client.results import Progress, Stored
from ..config.units import format_size, format_time
from ..model.errors import CheckpointError, Finished, Invalid, NoSpace, Superseded
from ..model.names import plural
from ..model.tree import Entry
from ..system.backoff import pauses
from .notes import DOUBT, SAVED, doubt_of
from .progress import JobProgress
from .signals import Signals
from .workdir.held import CHANGED
from .workdir.snapshot import Snapshot

Result = Stored | CheckpointError
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 300.0
_STALLED_SECONDS = 2.0
# A signal handler cannot notify a condition, so a pause is taken in slices.
_SLICE_SECONDS = 0.1
# Each holds memory and a copy of its files.
_MOST_QUEUED = 3
_serials = itertools.count()


class _Withdrawn(BaseException):
    """Ends an attempt that is not moving, for one that has the deadline or a later save."""


class QueuedStore:
    """A snapshot to store. `waiting` hear how its next attempt ends."""

    def __init__(
        self, snapshot: Snapshot, label: str | None = None, meta: Mapping[str, str] | None = None
    ) -> None:
        self.snapshot = snapshot
        self.label = label
        self.meta = meta or {}
        self.notes: dict[str, str] = {}
        """Those of a save that this store has taken the place of."""
        self.skip_if_stored = False
        self.retain = False
        self.pin: str | None = None
        self.is_promised = False
        """Whether its program has gone on without hearing how it ends."""
        self.is_special = False
        """Whether a later save would not make up for it, as for a label or a pin."""
        self.serial = next(_serials)
        self.waiting: list[Callable[[Result], None]] = []
        self.pause = 0.0
        self.failed_at = -math.inf
        self._pauses = pauses(_FIRST_PAUSE, _LONGEST_PAUSE)

    def postpone(self) -> float:
        self.pause, self.failed_at = next(self._pauses), time.monotonic()
        return self.pause

    @property
    def all_meta(self) -> dict[str, str]:
        return {**self.notes, **self.meta, **self.snapshot.meta}

    def gives_way_to(self, later: "QueuedStore") -> bool:
        """A label or metadata gets one attempt at a checkpoint of its own, and a pin any number."""
        if self.pin is not None:
            return later.pin == self.pin and bool(self.pause)
        if self.is_special and not self.pause:
            return False
        is_surer = doubt_of(self.all_meta) < doubt_of(later.all_meta)
        return not (is_surer or (self.waiting and (self.label is not None or self.meta)))

    def inherit(self, earlier: "QueuedStore") -> None:
        if SAVED not in self.all_meta:
            self.notes = {
                key: text for key, text in earlier.all_meta.items() if key in (SAVED, DOUBT)
            }


class StoreQueue:
    def __init__(self, progress: JobProgress, signals: Signals) -> None:
        self.fatal: BaseException | None = None
        """Why this run can never store again."""
        self.owed: dict[bytes, Entry] | None = None
        """The files of the last promised save, until that or a later one is stored."""
        self._owed_serial = 0
        self._unheard: dict[QueuedStore, CheckpointError] = {}
        self._progress = progress
        self._signals = signals
        self._changed = threading.Condition()
        self._queued: list[QueuedStore] = []
        self._busy = False
        self._draining = False
        self._said_retrying = False
        self._moving_until = 0.0
        threading.Thread(target=self._work, name="ckpt-store", daemon=True).start()

    @property
    def idle(self) -> bool:
        with self._changed:
            return not self._busy and not self._queued

    @property
    def tried(self) -> bool:
        """Whether all that is left has failed, and waits for its next attempt."""
        with self._changed:
            return not self._busy and all(store.pause for store in self._queued)

    @property
    def has_room(self) -> bool:
        with self._changed:
            return len(self._queued) < _MOST_QUEUED

    def submit(self, store: QueuedStore) -> None:
        with self._changed:
            if store.is_promised:
                self.owed = {each.entry.path: each.entry for each in store.snapshot.sources}
                self._owed_serial = store.serial
            self._line_up([*self._queued, store])
            if self._queued[0].pin is not None:  # its pause must not hold this one up
                self._queued[0].failed_at = -math.inf
            self._changed.notify()

    def take_unheard(self) -> CheckpointError | None:
        """The failure of a promised save that nothing has made up for. It is told once."""
        with self._changed:
            unheard, self._unheard = self._unheard, {}
        for store, error in reversed(unheard.items()):
            name = f" ({store.pin or store.label})" if store.pin or store.label else ""
            text = f"an earlier save{name} that did not wait was not stored: {error}"
            return type(error)(text, error.code)
        return None

    def _line_up(self, stores: list[QueuedStore]) -> None:
        queued: list[QueuedStore] = []
        for store in stores:
            while queued and queued[-1].gives_way_to(store):
                store.inherit(queued[-1])
                store.waiting.extend(queued[-1].waiting)
                queued.pop().snapshot.close()
            queued.append(store)
        self._queued = queued

    def drain(self) -> None:
        """From now on, what waits is tried at once, and for the last time."""
        with self._changed:
            self._draining = True
            self._changed.notify()

    def _take(self) -> QueuedStore:
        with self._changed:
            while True:
                if self._queued:
                    store = self._queued[0]
                    due = store.failed_at + self._pause(store.pause)
                    if self._draining or time.monotonic() >= due:
                        self._busy = True
                        return self._queued.pop(0)
                self._changed.wait(_SLICE_SECONDS if self._queued else None)

    def _pause(self, wanted: float) -> float:
        return wanted if self._signals.left is None else min(wanted, _FIRST_PAUSE)

    def _work(self) -> None:
        try:
            while self.fatal is None:
                store = self._take()
                try:
                    self._settle(store, self._attempt(store))
                except _Withdrawn:
                    with self._changed:
                        self._line_up([store, *self._queued])
                        self._busy = False
                self._signals.wake()
        except BaseException as error:
            self.fatal = error
            self._signals.wake()

    def _attempt(self, store: QueuedStore) -> Result:
        self._said_retrying = False
        self._moving_until = time.monotonic() + _STALLED_SECONDS
        check_cancelled.set(partial(self._check_attempt, store, self._signals.ends))
        sources, left = store.snapshot.sources, self._signals.left
        meta = store.all_meta
        try:
            if store.skip_if_stored and (stored := self._progress.stored_already(sources)):
                self._progress.options.tell(f"nothing has changed since checkpoint {stored.number}")
                return stored
            stored = self._progress.store(
                sources, store.label, meta, left, self._on_progress, store.retain, store.pin
            )
        except CheckpointError as error:
            return error
        size = f"{plural(stored.files, 'file')}, {format_size(stored.bytes)}"
        self._progress.options.tell(f"stored checkpoint {stored.number} of {stored.job}: {size}")
        return stored

    def _check_attempt(self, store: QueuedStore, its_deadline: float) -> None:
        """A store that is moving goes on: there may be time for it, and none for another."""
        if self._signals.ends < math.inf and time.monotonic() >= self._moving_until:
            overtaken = any(map(store.gives_way_to, self._queued[:1]))
            if overtaken or self._signals.ends < its_deadline:
                raise _Withdrawn("it gives way to a store with the job's deadline")

    def _on_progress(self, progress: Progress) -> None:
        if progress.phase == "moving":
            # Once all is sent, the server may commit it whatever we do.
            sent = progress.done == progress.total
            self._moving_until = math.inf if sent else time.monotonic() + _STALLED_SECONDS
        elif progress.phase == "retrying" or self._moving_until < math.inf:
            self._moving_until = 0.0
        if progress.phase == "retrying" and not self._said_retrying:
            self._said_retrying = True
            self._progress.options.warn(
                f"a store has failed and is being retried: {progress.error}"
            )

    def _settle(self, store: QueuedStore, result: Result) -> None:
        with self._changed:
            again = False
            if isinstance(result, Superseded | Finished):
                self.fatal = result
            elif isinstance(result, CheckpointError):
                hopeless = isinstance(result, Invalid) or result.code in (
                    CHANGED,
                    "cancelled",
                    "limit",
                    "unsupported",
                )
                is_surer = any(
                    doubt_of(store.all_meta) < doubt_of(e.all_meta) for e in self._queued
                )
                # A pin that finds no room must not keep every later save from the server.
                gives_way = store.pin is None or isinstance(result, NoSpace)
                is_replaced = self._queued and not is_surer and gives_way
                again = not (hopeless or self._draining or is_replaced)
                pause = self._pause(store.postpone())
                retry = f" (it is tried again in {format_time(pause)})" if again else ""
                self._progress.options.warn(f"a checkpoint was not stored{retry}: {result}")
            self._report(store, result)
            if again and store.pin is not None:
                for later in self._queued:  # saves commit in order, so these cannot go on either
                    later.postpone()
                    self._report(later, result)
            if again:
                self._queued.insert(0, store)
            else:
                store.snapshot.close()
            self._busy = False

    def _report(self, store: QueuedStore, result: Result) -> None:
        if isinstance(result, Stored):
            if store.serial >= self._owed_serial:
                self.owed = None
            self._unheard = {
                each: error
                for each, error in self._unheard.items()
                if each.is_special and each is not store
            }
        elif store.is_promised:
            # Of the ordinary saves only the last counts, so that a long outage takes no memory.
            self._unheard = {each: e for each, e in self._unheard.items() if each.is_special}
            self._unheard[store] = result
        while store.waiting:
            store.waiting.pop()(result)
