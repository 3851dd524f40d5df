"""Living with calls that may never return, as on a frozen disk or an unread pipe.

No thread can be interrupted in such a call. It can only be timed, and left behind.
"""

import errno
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple, TypeVar

from trio.lowlevel import start_thread_soon

T = TypeVar("T")

_MOST_WAITING = 10_000
_MOST_THREADS = 256
# With this many keys stuck, the cause is likely one that they all share.
_MANY_KEYS = 8


class _Timing(NamedTuple):
    began: dict[Hashable, float]
    key: Hashable

    def __enter__(self) -> None:
        self.began[self.key] = time.monotonic()

    def __exit__(self, *_: object) -> None:
        del self.began[self.key]


class Stopwatch:
    """How long the calls that are under way have taken. Any thread may use it."""

    def __init__(self) -> None:
        self._began: dict[Hashable, float] = {}

    def timing(self, key: Hashable = None) -> _Timing:
        """For a `with` block. A key may have one call at a time."""
        return _Timing(self._began, object() if key is None else key)

    def seconds(self, key: Hashable) -> float:
        now = time.monotonic()
        return now - self._began.get(key, now)

    def overdue(self, seconds: float) -> list[Hashable]:
        before = time.monotonic() - seconds
        return [key for key, began in self._began.copy().items() if began < before]


def _begin(work: Callable[[], object]) -> None:
    """On a thread that does not hold up the end of the process. Here, if there is none."""
    try:
        start_thread_soon(work, lambda _: None)
    except RuntimeError:
        work()


def within(seconds: float, work: Callable[[], T]) -> T:
    """Raises TimeoutError, which is an OSError, and lets the work go on."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    _begin(run)
    try:
        future.exception(seconds)
    except TimeoutError:
        raise TimeoutError(errno.ETIMEDOUT, "it does not answer") from None
    return future.result()


class Outlet:
    """Work that nothing depends on, such as writing a log. It is done in order for each key.

    A caller waits for its work for `patience` at most, and not at all behind work that is stuck.
    The work must report its own failures.
    """

    def __init__(self, patience: float) -> None:
        self.stopwatch = Stopwatch()
        self._patience = patience
        self._lock = threading.Lock()
        self._queues: dict[Hashable, deque[tuple[Callable[[], object], Callable[[], None]]]] = {}
        self._waiting = 0

    def submit(self, work: Callable[[], object], key: Hashable = "") -> bool:
        """False if the work is dropped, since too much waits already."""
        if (wait := self.begin(work, key)) is not None:
            wait()
        return wait is not None

    def begin(self, work: Callable[[], object], key: Hashable = "") -> Callable[[], object] | None:
        """`submit` in two steps, so that several outlets can work at once. Gives the wait."""
        (done := threading.Lock()).acquire()
        with self._lock:
            if key not in self._queues and len(self._queues) >= _MOST_THREADS:
                key = ""
            if not (idle := key not in self._queues) and self._waiting >= _MOST_WAITING:
                return None
            self._queues.setdefault(key, deque()).append((work, done.release))
            self._waiting += 1
        if idle:
            _begin(lambda: self._work_off(key))
        until = time.monotonic() + self._patience

        def wait() -> None:
            if self._patience and not done.acquire(blocking=False):
                stuck = self.stopwatch.overdue(self._patience)
                if key not in stuck and len(stuck) < _MANY_KEYS:
                    done.acquire(timeout=max(until - time.monotonic(), 0))

        return wait

    def _work_off(self, key: Hashable) -> None:
        while True:
            with self._lock:
                if not self._queues[key]:
                    del self._queues[key]
                    return
                work, done = self._queues[key].popleft()
                self._waiting -= 1
            with self.stopwatch.timing(key), suppress(Exception):
                work()
            done()

    def flush(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._queues and time.monotonic() < until and not self.stopwatch.overdue(seconds):
            time.sleep(0.002)
