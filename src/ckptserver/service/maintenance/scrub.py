"""Reading everything back slowly, so that damage is found before a job needs the checkpoint."""

import time
from collections.abc import Iterator
from contextlib import suppress

import structlog
from attrs import define, field

from ...config.settings import Settings
from ...model import job as rules
from ...model.errors import CheckpointError
from ...model.fields import dump, load, optional, optional_seconds
from ...model.job import JobState
from ...model.names import Job
from ...storage.interface import Storage, every_job
from ...system.disk import durable
from ...system.periodic import PeriodicTasks
from ...system.stalls import Stopwatch
from ..jobs import Jobs
from ..reporting.metrics import Metrics
from ..reporting.recorder import Recorder

log = structlog.get_logger()

_FIRST_PAUSE = 60.0
_SAVE_EVERY = 60.0
# What a small file or a job costs the disk, however few bytes it has.
_LEAST_COST = 64 << 10


@define
class Scrub:
    """Its place is saved now and then, so that restarts do not keep it from the last jobs."""

    _settings: Settings
    _storage: Storage
    _jobs: Jobs
    _recorder: Recorder
    _metrics: Metrics
    _tasks: PeriodicTasks
    _position_file: str = ""
    _completed: float = 0.0
    _reached: str | None = None
    _paced_at: float = 0.0
    _stopwatch: Stopwatch = field(factory=Stopwatch)

    def start(self, position_file: str) -> None:
        if interval := self._settings.scrub_interval:
            self._position_file = position_file
            self._metrics.health.time_jobs(self._stopwatch)
            self._tasks.start("scrubbing", self._pauses(interval), self._pass)

    def _pauses(self, interval: float) -> Iterator[float]:
        with suppress(OSError, CheckpointError):
            self._load()
        while True:
            self._metrics.scrub_completed.set(self._completed)
            due_in = 0 if self._reached else self._completed + interval - time.time()
            yield min(interval, max(due_in, _FIRST_PAUSE))

    def _pass(self) -> None:
        interval = self._settings.scrub_interval or 0
        if self._reached is None and not self._storage.takes_turn("scrubbing", interval):
            return
        skip_to, saved_at = self._reached, time.monotonic()
        for state in every_job(self._storage):
            if skip_to is not None:
                skip_to = None if str(state.job) == skip_to else skip_to
                continue
            with self._recorder.tolerating(f"scrubbing {state.job}"):
                self._scrub_job(state)
            self._reached = str(state.job)
            if time.monotonic() - saved_at >= _SAVE_EVERY:
                self._save()
                saved_at = time.monotonic()
        self._reached = None
        if skip_to is None:  # otherwise that job has gone, and the pass begins again
            self._completed = time.time()
            log.info("scrub-completed")
        self._save()

    def _scrub_job(self, state: JobState) -> None:
        self._pace(0)
        rules.check_readable(state)
        for number in state.checkpoints.keys() - state.record.damaged.keys():
            steps = self._jobs.examine(state.job, number)
            while (size := self._step(state.job, steps)) is not None:
                self._metrics.scrub_bytes.inc(size)
                self._pace(size)
            self._metrics.scrub_checkpoints.inc()

    def _step(self, job: Job, steps: Iterator[int]) -> int | None:
        with self._stopwatch.timing(job):
            return next(steps, None)

    def _pace(self, size: int) -> None:
        due = self._paced_at + max(size, _LEAST_COST) / self._settings.scrub_rate
        self._tasks.sleep(due - time.monotonic())
        self._paced_at = time.monotonic()

    def _load(self) -> None:
        fields = load(durable.read_file(self._position_file))
        self._completed = optional_seconds(fields, "completed") or 0.0
        self._reached = optional(fields, "reached", str)

    def _save(self) -> None:
        position = {"completed": self._completed, "reached": self._reached}
        with self._recorder.tolerating("saving the scrub's position"):
            durable.replace_file(self._position_file, dump(position) + b"\n")
