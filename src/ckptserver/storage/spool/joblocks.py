"""One lock per job, which a stuck disk cannot turn against those who only read."""

import errno
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...model.job import JobState
from ...model.names import Job
from ...system.locks import KeyedLocks
from ...system.stalls import Stopwatch
from .jobfolder import ALWAYS_READ

READ_SECONDS = 10.0
_UPDATE_SECONDS = 1.0
_POLL_SECONDS = 0.05
_RECENT_SECONDS = 0.5
_RECENT_JOBS = 256


class JobLocks:
    def __init__(self, load: Callable[[Job, bool], JobState]) -> None:
        """`load` is told whether the job is about to change."""
        self.stopwatch = Stopwatch()
        self._load = load
        self._locks = KeyedLocks(threading.Lock)
        self._before_update: dict[Job, JobState] = {}
        self._last_read: dict[Job, tuple[float, JobState]] = {}

    @contextmanager
    def holding(self, job: Job) -> Iterator[None]:
        with self._locks[job], self.stopwatch.timing(job):
            yield

    @contextmanager
    def updating(self, job: Job, has_read: bool = False) -> Iterator[JobState]:
        """If the same request `has_read` the job just now, the files need no second look."""
        with self.holding(job):
            at, state = self._last_read.pop(job, (0.0, None))
            if state is None or not has_read or time.monotonic() > at + _RECENT_SECONDS:
                state = self._load(job, True)
            self._before_update[job] = state
            try:
                yield state
            finally:
                del self._before_update[job]

    def read(self, job: Job) -> JobState:
        """Behind a slow update it gives the state before, since nobody has been told of another."""
        taken = (lock := self._locks[job]).acquire(blocking=False)
        while not taken:
            before, held = self._before_update.get(job), self.stopwatch.seconds(job)
            if before is not None and held >= _UPDATE_SECONDS:
                return before
            if held >= READ_SECONDS:
                raise TimeoutError(errno.ETIMEDOUT, f"the folder of {job} does not answer")
            taken = lock.acquire(timeout=_POLL_SECONDS)
        try:
            self._last_read.pop(job, None)
            with self.stopwatch.timing(job):
                state = self._load(job, False)
            if len(self._last_read) >= _RECENT_JOBS:
                self._last_read.clear()
            # The summaries of a job with many are remembered, and must hear of the change.
            if len(state.checkpoints) <= ALWAYS_READ:
                self._last_read[job] = time.monotonic(), state
            return state
        finally:
            lock.release()
