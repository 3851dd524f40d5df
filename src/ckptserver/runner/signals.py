"""The signals that announce an eviction, and the time that is left after them."""

import math
import os
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

WARNINGS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
INTERRUPTS = (signal.SIGINT, signal.SIGHUP)
# Slurm kills 30 s after its TERM, unless the site says otherwise.
AFTER_TERM = 25.0
_AFTER_WARNING = 300.0


class Evicted(BaseException):
    """Ends a wait for the server."""


@contextmanager
def all_blocked() -> Iterator[None]:
    """A process started inside inherits the mask, and so outlives a signal to the whole job."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Signals:
    """Takes over this process's signals for good. It is readable when something has happened."""

    def __init__(
        self, deadline: float | None, more_warnings: tuple[int, ...], defaults: Mapping[int, float]
    ) -> None:
        """`defaults` are the scheduler's own deadlines, by signal."""
        self.warnings = (*WARNINGS, *more_warnings)
        self.had: set[int] = set()
        self.first: signal.Signals | None = None
        self.first_at = math.inf
        self.interrupt: signal.Signals | None = None
        self.ends = math.inf
        self._deadline, self._defaults = deadline, defaults
        self._read, self._write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (*self.warnings, *INTERRUPTS):
            # An interrupt may be ignored, as under nohup.
            if number in self.warnings or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (*self.warnings, *INTERRUPTS, signal.SIGCHLD))

    def _note(self, number: int, frame: object) -> None:
        now = time.monotonic()
        self.had.add(number)
        if self.first is None:
            self.first, self.first_at = signal.Signals(number), now
        usual = AFTER_TERM if number in (signal.SIGTERM, *INTERRUPTS) else _AFTER_WARNING
        usual = self._defaults.get(number, usual)
        self.ends = min(self.ends, now + (usual if self._deadline is None else self._deadline))
        if number == self.interrupt == signal.SIGINT:
            self.ends = now
        if number in INTERRUPTS and number not in self.warnings:
            self.interrupt = signal.Signals(number)

    @property
    def left(self) -> float | None:
        """Seconds until the deadline, once there is one."""
        return None if self.ends == math.inf else max(self.ends - time.monotonic(), 0.0)

    def check_warning(self) -> None:
        if self.first is not None:
            raise Evicted

    def check_deadline(self) -> None:
        if self.left == 0:
            raise Evicted

    def fileno(self) -> int:
        return self._read

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._write, b"\0")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._read, 1 << 16)

    def ignore(self) -> None:
        """Python drops its handlers as it exits, and a late signal would replace the status."""
        for number in (*self.warnings, *INTERRUPTS):
            signal.signal(number, signal.SIG_IGN)
