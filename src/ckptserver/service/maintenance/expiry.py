"""Removing what has had its time: broken uploads, tombstones, and jobs if the admin says so."""

from functools import partial
from itertools import chain, repeat

from attrs import define

from ...config.settings import Settings
from ...model import job as rules
from ...model.job import JobState
from ...storage.interface import Storage, every_job
from ...system.periodic import PeriodicTasks
from ..active import ActiveTransfers
from ..jobs import Jobs
from ..reporting.metrics import Metrics
from ..reporting.recorder import Recorder
from ..states import JobStates

_LONGEST_PAUSE = 3600.0
_JOBS_PER_STEP = 100
_STEP_PAUSE = 0.02


@define
class Expiry:
    _settings: Settings
    _storage: Storage
    _states: JobStates
    _jobs: Jobs
    _active: ActiveTransfers
    _recorder: Recorder
    _metrics: Metrics
    _tasks: PeriodicTasks

    def start(self) -> None:
        settings = self._settings
        pauses = repeat(min(settings.expire_uploads / 2, 30))
        self._tasks.start("expiring uploads", pauses, self._expire_uploads)
        periods = [settings.expire_finished, settings.expire_idle, settings.expire_tombstones]
        periods += [settings.expire_parts]
        pause = min(_LONGEST_PAUSE, *(period / 2 for period in periods if period))
        # The first sweep comes early, or a daemon that is restarted often would never make one.
        sweeps = chain([min(pause, 60)], repeat(pause))
        self._tasks.start("expiring jobs", sweeps, partial(self._sweep_in_turn, pause))

    def _sweep_in_turn(self, period: float) -> None:
        if self._storage.takes_turn("expiring", period):
            self.sweep()

    def _expire_uploads(self) -> None:
        dropped = self._storage.drop_uploads(self._settings.expire_uploads)
        self._metrics.expired.labels("upload").inc(dropped)

    def sweep(self) -> None:
        """Blocking. Looks at every job once."""
        for count, state in enumerate(every_job(self._storage), 1):
            with self._recorder.tolerating(f"expiring {state.job}"):
                self._expire(state)
            self._tasks.sleep(0 if count % _JOBS_PER_STEP else _STEP_PAUSE)

    def _expire(self, state: JobState) -> None:
        settings, record, ago = self._settings, state.record, self._recorder.clock.ago
        # A part that is under way may be the one that the others wait for.
        stale = 0.0 if self._active.in_use(state.job) else ago(settings.expire_parts)
        self._metrics.expired.labels("upload").inc(self._states.expire_pending(state, stale))
        forget = partial(rules.forget, removed_before=ago(settings.expire_tombstones))
        # An update also clears away what a removal left when it was cut short.
        if record.removed or forget(state) is not state:
            self._states.update(state.job, forget)
        elif (kind := self._reason(state)) and self._jobs.remove_unchanged(state):
            self._metrics.expired.labels(kind).inc()
            self._recorder.event(state.job, "expire", {"run": record.run, "reason": kind})

    def _reason(self, state: JobState) -> str | None:
        settings, finished, ago = self._settings, state.record.finished, self._recorder.clock.ago
        if not state.exists:
            return None
        if settings.expire_finished and finished and finished <= ago(settings.expire_finished):
            return None if self._active.in_use(state.job) else "finished"
        if settings.expire_idle and self._jobs.unused_since(state, ago(settings.expire_idle)):
            return "idle"
        return None
