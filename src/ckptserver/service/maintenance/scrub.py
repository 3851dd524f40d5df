"""Reading everything back slowly, so that damage is found before a job needs the checkpoint."""

import time
from collections.abc import Generator
from contextlib import closing, suppress

import structlog
import trio

from ...model import job as rules
from ...model.errors import CheckpointError
from ...model.fields import dump, load, optional, optional_seconds
from ...model.job import JobState
from ...model.limits import BLOCK_SIZE
from ...system.disk import durable
from ..coordinator import Service

log = structlog.get_logger()

_FIRST_PAUSE = 60.0
_SAVE_EVERY = 60.0
# What a small file or a job costs the disk, however few bytes it has.
_LEAST_COST = 64 << 10


class Scrub:
    """Its place is saved now and then, so that restarts do not keep it from the last jobs."""

    def __init__(self, service: Service, position_file: str) -> None:
        self._service = service
        self._context = service.context
        self._position_file = position_file
        self._completed = 0.0
        self._reached: str | None = None

    async def run(self) -> None:
        context, interval = self._context, self._context.settings.scrub_interval
        if interval is None:
            return
        with suppress(CheckpointError):
            await context.background.run(self._load)
        context.metrics.scrub_completed.set(self._completed)
        while True:
            due_in = 0 if self._reached else self._completed + interval - time.time()
            await trio.sleep(min(interval, max(due_in, _FIRST_PAUSE)))
            with context.recorder.tolerating("scrubbing"):
                await self._pass()

    async def _pass(self) -> None:
        rate = self._context.settings.scrub_rate
        with closing(self._costs()) as costs:
            began = trio.current_time()
            async for batch in self._context.background.batches(costs, int, BLOCK_SIZE):
                await trio.sleep_until(began + sum(batch) / rate)
                began = trio.current_time()

    def _costs(self) -> Generator[int, None, None]:
        storage = self._context.storage
        skip_to, saved_at = self._reached, time.monotonic()
        for owner in storage.owners():
            for state in storage.jobs(owner):
                if skip_to is not None:
                    skip_to = None if str(state.job) == skip_to else skip_to
                    yield 1
                    continue
                yield from self._scrub_job(state)
                self._reached = str(state.job)
                if time.monotonic() - saved_at >= _SAVE_EVERY:
                    self._save()
                    saved_at = time.monotonic()
        self._reached = None
        if skip_to is None:  # otherwise that job has gone, and the pass begins again
            self._completed = time.time()
            self._context.metrics.scrub_completed.set(self._completed)
            log.info("scrub-completed")
        self._save()

    def _scrub_job(self, state: JobState) -> Generator[int, None, None]:
        metrics = self._context.metrics
        yield _LEAST_COST
        with self._context.recorder.tolerating(f"scrubbing {state.job}"):
            rules.check_readable(state)
            for number in state.checkpoints.keys() - state.record.damaged.keys():
                for size in self._service.jobs.examine(state.job, number):
                    metrics.scrub_bytes.inc(size)
                    yield max(size, _LEAST_COST)
                metrics.scrub_checkpoints.inc()

    def _load(self) -> None:
        fields = load(durable.read_file(self._position_file))
        self._completed = optional_seconds(fields, "completed") or 0.0
        self._reached = optional(fields, "reached", str)

    def _save(self) -> None:
        position = {"completed": self._completed, "reached": self._reached}
        with self._context.recorder.tolerating("saving the scrub's position"):
            durable.replace_file(self._position_file, dump(position) + b"\n")
