"""One lock per job, which a stuck disk cannot turn against those who only read."""

import errno
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...model.job import JobState
from ...model.names import Job
from ...system.locks import KeyedLocks
from ...system.stalls import Stopwatch

READ_SECONDS = 10.0
_UPDATE_SECONDS = 1.0
_POLL_SECONDS = 0.05


class JobLocks:
    def __init__(self, load: Callable[[Job, bool], JobState]) -> None:
        """`load` is told whether the job is about to change."""
        self.stopwatch = Stopwatch()
        self._load = load
        self._locks = KeyedLocks(threading.Lock)
        self._before_update: dict[Job, JobState] = {}

    @contextmanager
    def holding(self, job: Job) -> Iterator[None]:
        with self._locks[job], self.stopwatch.timing(job):
            yield

    @contextmanager
    def updating(self, job: Job) -> Iterator[JobState]:
        with self.holding(job):
            self._before_update[job] = state = self._load(job, True)
            try:
                yield state
            finally:
                del self._before_update[job]

    def read(self, job: Job) -> JobState:
        """Behind a slow update it gives the state before, since nobody has been told of another."""
        lock, wait = self._locks[job], 0.0
        while not lock.acquire(timeout=wait):
            before, held = self._before_update.get(job), self.stopwatch.seconds(job)
            if before is not None and held >= _UPDATE_SECONDS:
                return before
            if held >= READ_SECONDS:
                raise TimeoutError(errno.ETIMEDOUT, f"the folder of {job} does not answer")
            wait = _POLL_SECONDS
        try:
            with self.stopwatch.timing(job):
                return self._load(job, False)
        finally:
            lock.release()
