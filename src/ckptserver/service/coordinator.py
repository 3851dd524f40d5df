"""The owner of all shared state. A front door calls what is public here, and reaches no further."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from .._version import __version__
from ..config.quotas import Quotas
from ..config.settings import Settings
from ..model import job as rules
from ..model.fields import Fields
from ..model.summary import Summary
from ..protocol import requests
from ..protocol.requests import Request
from ..storage.interface import Storage
from ..system.disk.buffers import BufferPool
from ..system.periodic import PeriodicTasks
from ..system.stalls import Outlet
from .access import Caller
from .active import ActiveTransfers
from .jobs import Jobs, Listing
from .maintenance.check import check_storage
from .maintenance.expiry import Expiry
from .maintenance.scrub import Scrub
from .pending import PendingUploads
from .reporting.diagnosis import diagnose
from .reporting.metrics import Metrics
from .reporting.recorder import Recorder
from .restores import Restores
from .retries import Retries
from .space import SpaceAccounts
from .states import JobStates
from .stores import Stores
from .threads import Lane, Lanes
from .transfer.copying import Copies

_STEPS_PER_BATCH = 256
_MEASURE_SECONDS = 1.0
_MOST_JOBS_NAMED = 5


class Service:
    def __init__(
        self,
        settings: Settings,
        storage: Storage,
        pool: BufferPool,
        append_to_log: Callable[[str], None],
        read_log: Callable[[], Iterator[str]],
        metrics: Metrics,
        tasks: PeriodicTasks,
    ) -> None:
        self._settings = settings
        self._storage = storage
        self._started = time.monotonic()
        streams = settings.max_stores + settings.max_restores
        bulk, restoring = Lane(8 + 2 * streams), Lane(8 + 2 * settings.max_restores)
        self._lanes = lanes = Lanes(Lane(16), bulk, Lane(4), Lane(16), restoring)
        self._health = metrics.health
        for lane in (lanes.reading, restoring):
            self._health.time("reads", lane.stopwatch, "a read of stored data does not answer")
        self._measuring, self._last_space = Outlet(_MEASURE_SECONDS), storage.space()
        recorder = Recorder(storage, metrics, append_to_log)
        self.clock, self.flush_logs = recorder.clock, recorder.flush
        self.quotas = quotas = Quotas(settings.quota, settings.quotas)

        def commit(state: rules.JobState, summary: Summary) -> rules.JobState:
            # A quota has credited what a repeat replaces, so under one that cannot be spared.
            return rules.commit(state, summary, settings.keep, quotas.of(state.job.owner) is None)

        pending = PendingUploads(quotas, storage, recorder, commit)
        self.adopt_pending = pending.adopt
        self._space = space = SpaceAccounts(storage, settings, quotas, pending.usage)
        metrics.reserved_bytes.set_function(lambda: space.outstanding)
        states = JobStates(storage, pending, space, recorder, commit)
        retries = Retries(storage, states, pending, lanes.control)

        self.transfers = active = ActiveTransfers(settings, metrics, recorder, lanes)
        self.jobs = jobs = Jobs(settings, storage, states, space, active, recorder)
        stores = Stores(settings, storage, states, space, retries, active, recorder, lanes, pool)
        self.store = stores.store
        restores = Restores(storage, states, active, lanes, pool)
        self.restore = restores.restore
        self.copy = Copies(states, jobs, space, stores, restores, recorder, lanes.control).copy
        self.check = partial(check_storage, storage, states)
        self.expiry = Expiry(settings, storage, states, jobs, active, recorder, metrics, tasks)
        self.scrub = Scrub(settings, storage, jobs, recorder, metrics, tasks)

        self._answers: dict[type[Request], Callable[[Caller, Any], Fields]] = {
            requests.Start: jobs.start,
            requests.Finish: jobs.finish,
            requests.Leave: jobs.leave,
            requests.Overdue: jobs.overdue,
            requests.Reject: jobs.reject,
            requests.Pin: jobs.pin,
            requests.Unpin: jobs.unpin,
            requests.Remove: jobs.remove,
            requests.RemoveEmpty: jobs.remove_empty,
            requests.Status: self._status,
        }
        doctor = partial(diagnose, storage, jobs, space, read_log)
        self._listings: dict[type[Request], tuple[Lane, Callable[[Caller, Any], Listing]]] = {
            requests.List: (lanes.reading, jobs.checkpoints),
            requests.History: (lanes.reading, jobs.runs),
            requests.Jobs: (lanes.background, jobs.overview),
            requests.Owners: (lanes.background, jobs.owners),
            requests.RemoveIdle: (lanes.background, jobs.remove_idle),
            requests.Verify: (lanes.background, jobs.verify),
            requests.Diagnose: (lanes.background, doctor),
        }

    async def call(
        self,
        caller: Caller,
        request: Request,
        on_steps: Callable[[list[Fields | int | None]], Awaitable[None]],
    ) -> Fields:
        """Any request but a transfer. A listing gives `on_steps` what it yields, in batches."""
        if answer := self._answers.get(type(request)):
            reads = isinstance(request, requests.Status)
            return await (self._lanes.reading if reads else self._lanes.control).run(
                answer, caller, request
            )
        lane, listing = self._listings[type(request)]
        with closing(listing(caller, request)) as steps:
            async for batch in lane.batches(steps, lambda _: 1, _STEPS_PER_BATCH):
                await on_steps(batch)
        return {}

    def _measure(self) -> None:
        self._last_space = self._storage.space()

    def _troubles(self, caller: Caller) -> list[Fields]:
        troubles = self._health.troubles()
        own = [str(job) for job in self._health.stuck_jobs() if caller.identity.may_touch(job)]
        if own and "job" in troubles:
            troubles["job"] += f": {', '.join(own[:_MOST_JOBS_NAMED])}"
        return [{"part": part, "detail": detail} for part, detail in troubles.items()]

    def _status(self, caller: Caller, request: requests.Status) -> Fields:
        self._measuring.submit(self._measure)  # if the disk does not answer, the last figures do
        space = self._last_space
        return {
            "version": __version__,
            "store": self._storage.store_id,
            "time": time.time(),
            "uptime": time.monotonic() - self._started,
            "owner": caller.identity.owner,
            "admin": caller.identity.admin,
            "read_only": caller.identity.read_only,
            "only_job": caller.identity.only_job,
            "free_bytes": space.free,
            "total_bytes": space.total,
            "keep": self._settings.keep,
            "max_keep": self._settings.most_kept,
            "quota": self.quotas.of(caller.identity.owner),
            **self.transfers.counts(),
            "troubles": self._troubles(caller),
            **(self.jobs.pending_steps(caller, request.job) if request.pending else {}),
        }
