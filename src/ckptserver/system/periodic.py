"""Work that is repeated in the background.

Each task has a thread of its own, so one that hangs holds up neither the others nor the end of the
process. No failure ends a task: it is reported, and the work is done again after the next pause.
"""

import threading
import time
from collections.abc import Callable, Iterable

_SECONDS_TO_STOP = 1.0
_PAUSE_IF_UNKNOWN = 60.0


class _Stopped(BaseException):
    pass


class PeriodicTasks:
    def __init__(self, on_error: Callable[[str, Exception], object]) -> None:
        self.on_error = on_error
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, doing: str, pauses: Iterable[float], work: Callable[[], object]) -> None:
        """Do the work after each pause. `itertools.repeat` gives a steady pace."""

        def run() -> None:
            upcoming, pause = iter(pauses), _PAUSE_IF_UNKNOWN
            while True:
                try:
                    # A generator that has failed gives no more, so its last pause stays.
                    self.sleep(pause := next(upcoming, pause))
                    work()
                except _Stopped:
                    return
                except Exception as error:
                    self.on_error(doing, error)

        self._threads.append(thread := threading.Thread(target=run, name=doing, daemon=True))
        thread.start()

    def sleep(self, seconds: float) -> None:
        """For long work, between its steps. It ends the task if `close` has been called."""
        if self._stopped.wait(min(seconds, threading.TIMEOUT_MAX)):
            raise _Stopped

    def close(self) -> None:
        self._stopped.set()
        until = time.monotonic() + _SECONDS_TO_STOP
        for thread in self._threads:
            thread.join(until - time.monotonic())
