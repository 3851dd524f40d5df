"""How long one call goes on waiting and retrying, and what it reports meanwhile."""

import math
import time
from collections.abc import Callable
from contextvars import ContextVar

from ...config.units import format_time
from ...model.errors import CheckpointError, Unavailable
from ...system.backoff import pauses
from ..results import Progress

OnProgress = Callable[[Progress], object]


def _never_cancelled() -> None: ...


check_cancelled: ContextVar[Callable[[], None]] = ContextVar("cancel", default=_never_cancelled)
"""Called at every step and wait. AsyncClient sets it to a check that raises."""

DEADLINE_PASSED = "the deadline passed before the transfer was done"
WAIT_SLICE = 0.1
_CALM_SLICE = 0.5
# No wait of ours is this long between checks, so the process itself was stopped.
_SUSPENSION = 2.0
_LEAST_WAIT = 1.0
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0
_REPORT_EVERY = 0.1
# A working server sends a notice every second, and a restart may take a moment.
_WARN_AFTER = 3.0
# For faults such as a bad digest, which never end if they keep striking at one place.
_FEW_TRIES = 3


class ProgressMeter:
    """How far a transfer has come. It reports to the caller's `on_progress`."""

    def __init__(self, on_progress: OnProgress | None = None) -> None:
        self._on_progress = on_progress
        self._reported = 0.0
        self.start_over(None)

    def start_over(self, total: int | None) -> None:
        self.done = self._furthest = 0
        self._total = total

    def move_to(self, done: int) -> bool:
        """Whether that is further than any attempt has come."""
        further = done > self._furthest
        self.done, self._furthest = done, max(done, self._furthest)
        return further

    def report_if_due(self) -> None:
        if self.done == self._total or time.monotonic() - self._reported >= _REPORT_EVERY:
            self.report("moving")

    def report(self, phase: str, position: int | None = None, error: str | None = None) -> None:
        self._reported = time.monotonic() if phase == "moving" else 0.0
        if self._on_progress is not None:
            done, total = self.done, self._total
            self._on_progress(
                Progress(phase=phase, done=done, total=total, position=position, error=error)
            )


class RetryPolicy:
    """The timeout runs from the last progress. The deadline is for the whole call."""

    def __init__(
        self,
        timeout: float,
        deadline: float | None = None,
        on_progress: OnProgress | None = None,
        warn: Callable[[str], object] = lambda _: None,
    ) -> None:
        self.meter = ProgressMeter(on_progress)
        self._timeout = timeout
        self._ends = math.inf if deadline is None else time.monotonic() + deadline
        self._warn = warn
        self._warned = False
        self._odd_faults = self._held = 0
        self._checked: float | None
        self.failing_since: float | None
        """The last sign of life before the first of the failures since the last progress."""
        self.progressed()

    @property
    def deadline(self) -> float | None:
        return None if self._ends == math.inf else max(self._ends - time.monotonic(), 0.0)

    @property
    def wait_slice(self) -> float:
        """Longer when nothing is urgent, or a process with hundreds of ranks would only wake up."""
        calm = check_cancelled.get() is _never_cancelled and self._ends == math.inf
        return _CALM_SLICE if calm else WAIT_SLICE

    def active(self) -> None:
        """This attempt is getting somewhere, if only to where an earlier one had been."""
        self._active = time.monotonic()

    def progressed(self) -> None:
        self._progressed = self._active = self._checked = time.monotonic()
        self.failing_since = None
        self._pauses = pauses(_FIRST_PAUSE, _LONGEST_PAUSE, jitter=True)

    def _excuse_suspension(self) -> None:
        """Schedulers suspend jobs. Once for each progress, since a slow callback looks the same."""
        now = time.monotonic()
        if self._checked is not None and now - self._checked >= _SUSPENSION:
            self._progressed, self._active, self._checked = now, now, None
        elif self._checked is not None:
            self._checked = now

    def reached(self, done: int) -> None:
        if self.meter.move_to(done):
            self._moved_on()
        self.check()
        self.meter.report_if_due()

    def resumed(self, held: int) -> None:
        """A sender runs far ahead, so what the server holds also shows if a retry gained ground."""
        if held > self._held:
            self._held = held
            self._moved_on()

    def _moved_on(self) -> None:
        self._odd_faults, self._warned = 0, False
        self.progressed()

    def advance(self, size: int) -> None:
        self.reached(self.meter.done + size)

    def check(self) -> None:
        check_cancelled.get()()
        self._excuse_suspension()
        if time.monotonic() >= self._ends:
            raise Unavailable(DEADLINE_PASSED, retry=False)

    def warn_if_long(self, since: float, trouble: str) -> None:
        """Once for each outage, so that a user can tell it from a slow transfer."""
        if not self._warned and time.monotonic() - since >= _WARN_AFTER:
            self._warned = True
            self._warn(f"{trouble} (still trying)")

    def check_waiting(self, server: object) -> None:
        self.check()
        # Even with no timeout, one attempt gets time for an answer.
        if time.monotonic() - self._active >= max(self._timeout, _LEAST_WAIT):
            raise Unavailable(
                f"the server {server} made no progress for {format_time(self._timeout)}; "
                "see `ckpt status`, or allow more with --timeout",
                retry=False,
            )

    def back_off(self, error: CheckpointError) -> None:
        """Pause before another try, or raise if there is to be none."""
        self._odd_faults += not isinstance(error, Unavailable)
        if not error.retry or self._odd_faults >= _FEW_TRIES:
            raise error
        self._excuse_suspension()
        now = time.monotonic()
        left = min(self._progressed + self._timeout, self._ends - WAIT_SLICE) - now
        if left <= 0:
            if not isinstance(error, Unavailable):
                raise error
            tried = format_time(now - self._progressed)
            raise Unavailable(f"{error} (gave up after {tried})", error.code) from None
        self.meter.report("retrying", error=str(error))
        since = self.failing_since = self.failing_since or self._active
        until = now + min(next(self._pauses), left)
        while (rest := until - time.monotonic()) > 0:
            check_cancelled.get()()
            self._excuse_suspension()
            self.warn_if_long(since, str(error))
            time.sleep(min(rest, WAIT_SLICE))
        self._active = max(self._progressed, time.monotonic() - self._timeout + _LEAST_WAIT)
