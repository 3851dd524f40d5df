"""Storing snapshots beside the running program: one at a time, and only the newest that waits."""

import threading
import time
from collections.abc import Callable, Mapping

from ..client.results import Progress, Stored
from ..config.units import format_size, format_time
from ..model.errors import CheckpointError, Finished, Invalid, Superseded
from ..model.names import plural
from ..system.backoff import pauses
from .progress import JobProgress
from .signals import Signals
from .workdir.snapshot import CHANGED, Snapshot

Result = Stored | CheckpointError
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 300.0


class QueuedStore:
    """A snapshot to store. `waiting` hear how its next attempt ends."""

    def __init__(
        self, snapshot: Snapshot, label: str | None = None, meta: Mapping[str, str] | None = None
    ) -> None:
        self.snapshot = snapshot
        self.label = label
        self.meta = meta or {}
        self.waiting: list[Callable[[Result], None]] = []
        self.not_before = 0.0
        self._pauses = pauses(_FIRST_PAUSE, _LONGEST_PAUSE)

    def postpone(self) -> float:
        pause = next(self._pauses)
        self.not_before = time.monotonic() + pause
        return pause


class StoreQueue:
    def __init__(self, progress: JobProgress, signals: Signals) -> None:
        self.fatal: BaseException | None = None
        """Why this run can never store again."""
        self._progress = progress
        self._signals = signals
        self._changed = threading.Condition()
        self._next: QueuedStore | None = None
        self._busy = False
        self._draining = False
        self._said_retrying = False
        threading.Thread(target=self._work, name="ckpt-store", daemon=True).start()

    @property
    def idle(self) -> bool:
        with self._changed:
            return not self._busy and self._next is None

    def submit(self, store: QueuedStore) -> None:
        with self._changed:
            if self._next is not None:
                store.waiting.extend(self._next.waiting)
                self._next.snapshot.close()
            self._next = store
            self._changed.notify()

    def drain(self) -> None:
        """From now on, what waits is tried at once, and for the last time."""
        with self._changed:
            self._draining = True
            self._changed.notify()

    def _take(self) -> QueuedStore:
        with self._changed:
            while True:
                rest = self._next.not_before - time.monotonic() if self._next else None
                if self._next and (self._draining or (rest or 0) <= 0):
                    store, self._next, self._busy = self._next, None, True
                    return store
                self._changed.wait(rest)

    def _work(self) -> None:
        try:
            while self.fatal is None:
                store = self._take()
                self._settle(store, self._attempt(store))
                self._signals.wake()
        except BaseException as error:
            self.fatal = error
            self._signals.wake()

    def _attempt(self, store: QueuedStore) -> Result:
        self._said_retrying = False
        sources, left = store.snapshot.sources, self._signals.left
        try:
            stored = self._progress.store(sources, store.label, store.meta, left, self._on_progress)
        except CheckpointError as error:
            return error
        size = f"{plural(stored.files, 'file')}, {format_size(stored.bytes)}"
        self._progress.options.tell(f"stored checkpoint {stored.number} of {stored.job}: {size}")
        return stored

    def _on_progress(self, progress: Progress) -> None:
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
                hopeless = isinstance(result, Invalid) or result.code in (CHANGED, "limit")
                again = not (hopeless or self._draining or self._next)
                retry = f" (it is tried again in {format_time(store.postpone())})" if again else ""
                self._progress.options.warn(f"a checkpoint was not stored{retry}: {result}")
            while store.waiting:
                store.waiting.pop()(result)
            if again:
                self._next = store
            else:
                store.snapshot.close()
            self._busy = False
