"""Each request's handler. A handler returns the fields of the `ok` that ends it."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing

from ...model.errors import Invalid
from ...model.fields import (
    Fields,
    count,
    flag,
    optional,
    optional_count,
    optional_seconds,
    required,
)
from ...model.limits import MAX_KEY_BYTES
from ...model.names import check_text
from ...protocol import frames
from ...service.reporting.diagnosis import diagnose
from ...service.reporting.views import job_view
from ...service.threads import Lane
from .link import Link
from .probing import serve_probe
from .restoring import serve_restore
from .storing import serve_store

Handler = Callable[[Link, Fields], Awaitable[Fields]]

_ITEMS_PER_SEND = 256
_ENDINGS = ("evicted", "failed", "interrupted")


async def send_items(link: Link, lane: Lane, steps: Iterator[Fields | int | None]) -> Fields:
    """Send each Fields as an `item`. Any other step only shows the client that work goes on."""
    taken = 0
    link.news = lambda: {"type": "progress", "steps": taken}
    async for batch in lane.batches(steps, lambda _: 1, _ITEMS_PER_SEND):
        taken += len(batch)
        items = ({"type": "item", "item": step} for step in batch if isinstance(step, dict))
        await link.channel.send(b"".join(map(frames.message_frame, items)))
    return {}


async def _start(link: Link, message: Fields) -> Fields:
    key = check_text("key", required(message, "key", str), MAX_KEY_BYTES)
    service, job = link.service, link.job(message)
    reopen = flag(message, "reopen")
    return await service.context.control.run(service.jobs.start, link.caller, job, key, reopen)


async def _finish(link: Link, message: Fields) -> Fields:
    service, job, run = link.service, link.job(message), optional_count(message, "run")
    return await service.context.control.run(service.jobs.finish, link.caller, job, run)


async def _leave(link: Link, message: Fields) -> Fields:
    service, job, run = link.service, link.job(message), count(message, "run")
    if (ending := required(message, "ending", str)) not in _ENDINGS:
        raise Invalid(f"a run's ending must be one of {', '.join(_ENDINGS)}")
    detail = (optional(message, "detail", str) or "")[:500] or None
    leave = service.jobs.leave
    return await service.context.control.run(leave, link.caller, job, run, ending, detail)


async def _reject(link: Link, message: Fields) -> Fields:
    service, job = link.service, link.job(message)
    number, undo = count(message, "number"), flag(message, "undo")
    return await service.context.control.run(service.jobs.reject, link.caller, job, number, undo)


async def _remove(link: Link, message: Fields) -> Fields:
    service, job, number = link.service, link.job(message), optional_count(message, "number")
    key = check_text("key", required(message, "key", str), MAX_KEY_BYTES)
    return await service.context.control.run(service.jobs.remove, link.caller, job, number, key)


async def _remove_empty(link: Link, message: Fields) -> Fields:
    service, job = link.service, link.job(message)
    return await service.context.control.run(service.jobs.remove_empty, link.caller, job)


async def _list(link: Link, message: Fields) -> Fields:
    views = link.service.jobs.checkpoints(link.caller, link.job(message))
    return await send_items(link, link.service.context.control, views)


async def _history(link: Link, message: Fields) -> Fields:
    runs = link.service.jobs.runs(link.caller, link.job(message))
    return await send_items(link, link.service.context.control, runs)


async def _diagnose(link: Link, message: Fields) -> Fields:
    if not (since := optional_seconds(message, "since")):
        raise Invalid("the time to look back must be more than zero")
    report = diagnose(link.service, link.caller.identity, since)
    return await send_items(link, link.service.context.background, report)


async def _jobs(link: Link, message: Fields) -> Fields:
    views = map(job_view, link.service.jobs.visible(link.caller.identity))
    return await send_items(link, link.service.context.background, views)


async def _owners(link: Link, message: Fields) -> Fields:
    totals = link.service.jobs.owners(link.caller)
    return await send_items(link, link.service.context.background, totals)


async def _remove_idle(link: Link, message: Fields) -> Fields:
    if not (idle := optional_seconds(message, "idle")):
        raise Invalid("the idle time must be more than zero")
    removed = link.service.jobs.remove_idle(link.caller, idle, flag(message, "dry_run"))
    return await send_items(link, link.service.context.background, removed)


async def _verify(link: Link, message: Fields) -> Fields:
    job, number = link.job(message), optional_count(message, "number")
    with closing(link.service.jobs.verify(link.caller, job, number)) as steps:
        return await send_items(link, link.service.context.background, steps)


async def _status(link: Link, message: Fields) -> Fields:
    return await link.service.status(link.caller)


HANDLERS: dict[str, Handler] = {
    "store": serve_store,
    "restore": serve_restore,
    "start": _start,
    "finish": _finish,
    "leave": _leave,
    "reject": _reject,
    "remove": _remove,
    "remove_empty": _remove_empty,
    "remove_idle": _remove_idle,
    "list": _list,
    "jobs": _jobs,
    "owners": _owners,
    "verify": _verify,
    "status": _status,
    "history": _history,
    "diagnose": _diagnose,
    "probe": serve_probe,
}
