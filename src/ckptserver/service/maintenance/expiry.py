"""Removing what has had its time: broken uploads, tombstones, and jobs if the admin says so."""

import time
from collections.abc import Iterator
from functools import partial

import trio

from ...model import job as rules
from ...model.job import JobState
from ..coordinator import Service

_LONGEST_PAUSE = 3600.0
_JOBS_PER_STEP = 100
_STEP_PAUSE = 0.02


async def expire_uploads(service: Service) -> None:
    context = service.context
    lifetime = context.settings.expire_uploads
    while True:
        await trio.sleep(min(lifetime / 2, 30))
        with context.recorder.tolerating("expiring uploads"):
            dropped = await context.background.run(context.storage.drop_uploads, lifetime)
            context.metrics.expired.labels("upload").inc(dropped)


async def expire_jobs(service: Service) -> None:
    context, settings = service.context, service.context.settings
    periods = [settings.expire_finished, settings.expire_idle, settings.expire_tombstones]
    periods += [settings.expire_parts]
    pause = min(_LONGEST_PAUSE, *(period / 2 for period in periods if period))
    # The first sweep comes early, or a daemon that is restarted often would never make one.
    await trio.sleep(min(pause, 60))
    while True:
        with context.recorder.tolerating("expiring jobs"):
            async for _ in context.background.batches(sweep(service), lambda _: 1, _JOBS_PER_STEP):
                await trio.sleep(_STEP_PAUSE)
        await trio.sleep(pause)


def sweep(service: Service) -> Iterator[JobState]:
    """Blocking. Looks at every job once."""
    storage = service.context.storage
    for owner in storage.owners():
        for state in storage.jobs(owner):
            with service.context.recorder.tolerating(f"expiring {state.job}"):
                _expire(service, state)
            yield state


def _expire(service: Service, state: JobState) -> None:
    context, settings, record = service.context, service.context.settings, state.record
    now = time.time()
    # A part that is under way may be the one that the others wait for.
    stale = 0.0 if service.jobs.in_use(state.job) else now - settings.expire_parts
    context.metrics.expired.labels("upload").inc(context.aside.tidy(state, stale))
    forget = partial(rules.forget, removed_before=now - settings.expire_tombstones)
    # An update also clears away what a removal left when it was cut short.
    if record.removed or forget(state) is not state:
        context.update(state.job, forget)
    elif (kind := _expiry(service, state, now)) and service.jobs.remove_unchanged(state):
        context.metrics.expired.labels(kind).inc()
        context.recorder.event(state.job, "expire", {"run": record.run, "reason": kind})


def _expiry(service: Service, state: JobState, now: float) -> str | None:
    settings, finished = service.context.settings, state.record.finished
    if not state.exists:
        return None
    if settings.expire_finished and finished and finished <= now - settings.expire_finished:
        return None if service.jobs.in_use(state.job) else "finished"
    if settings.expire_idle and service.jobs.unused_since(state, now - settings.expire_idle):
        return "idle"
    return None
