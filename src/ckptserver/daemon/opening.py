"""Putting a service together on the storage that the settings name."""

import os
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

from ..config.settings import Settings
from ..model.errors import CheckpointError, local_failure
from ..service.coordinator import Service
from ..service.reporting.metrics import Metrics
from ..service.reporting.recorder import report_failure
from ..storage.interface import Storage
from ..storage.local.transferlog import TransferLog
from ..storage.spool.storage import Spool
from ..system.disk.buffers import BufferPool
from ..system.periodic import PeriodicTasks

_POOL_BLOCKS = 96


class Opened(NamedTuple):
    service: Service
    spool: Spool
    storage: Storage
    pool: BufferPool
    metrics: Metrics
    tasks: PeriodicTasks


def open_service(
    stack: ExitStack, settings: Settings, create: bool, collecting: bool = False
) -> Opened:
    """Only with `collecting` is anything in a bucket deleted in the background."""
    pool, metrics = BufferPool(_POOL_BLOCKS), Metrics()
    tasks = PeriodicTasks(partial(report_failure, metrics))
    try:
        storage: Storage
        storage = spool = stack.enter_context(closing(Spool(settings.spool, pool, create)))
        stack.callback(tasks.close)
        if settings.remote is not None:
            from . import fleet

            storage = fleet.open_storage(stack, settings, spool, create, metrics)
            storage.start(tasks, collecting)
        elif os.path.lexists(spool.layout.remote):
            raise CheckpointError(
                f"the spool {spool.layout.root} is only a cache; "
                f"give --remote, with the bucket that {spool.layout.remote} names"
            )
    except OSError as error:
        raise local_failure("open the spool", settings.spool, error) from None
    log = TransferLog(spool.layout.transfer_log, spool.ballast)
    service = Service(settings, storage, pool, log.append, log.recent, metrics, tasks)
    stack.callback(service.flush_logs)
    metrics.health.add("bucket", lambda: storage.outage)
    metrics.health.time_jobs(spool.stopwatch)
    return Opened(service, spool, storage, pool, metrics, tasks)
