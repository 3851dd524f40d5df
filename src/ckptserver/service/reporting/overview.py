"""The listing of jobs: which ones the caller sees and wants, and what each is doing. It blocks."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from ...model.errors import CheckpointError
from ...model.fields import Fields
from ...model.job import JobState
from ...model.names import Job
from ...protocol.activity import FRUITLESS_STARTS, Evidence, Save, Wanted, activity_view
from ...protocol.requests import Jobs
from ...storage.interface import Storage
from ..access import Identity
from .restarts import fruitless_starts

_JOBS_PER_READ = 64
_BATCH_SECONDS = 0.5


def with_activity(
    storage: Storage, states: Sequence[JobState], view: Callable[[JobState], Fields]
) -> Iterator[Fields]:
    """Each job's view. Only an unfinished job's history is read, and only the end of that."""
    jobs = [each.job for each in states if each.record.finished is None and not each.unreadable]
    latest = dict(zip(jobs, storage.latest_events(jobs), strict=True))
    for state in states:
        record, shown = state.record, view(state)
        saves = [
            Save(
                number, state.condition(number), *((each.time, each.run) if each else (None, None))
            )
            for number, each in state.checkpoints.items()
        ]
        storing = bool(shown["under_way_bytes"] or shown["reserved_bytes"])
        known = (record.run, bool(record.keys), record.changed, record.finished)
        evidence = Evidence(*known, saves, latest.get(state.job), _in_vain(storage, state), storing)
        yield shown | activity_view(evidence, time.time())


def _in_vain(storage: Storage, state: JobState) -> int:
    """A removal or a repair skips runs, so only a job that was started this often can be stuck."""
    with suppress(CheckpointError, OSError):  # one job must not fail the listing
        if len(state.record.keys) >= FRUITLESS_STARTS:
            return fruitless_starts(storage, state)
    return 0


def overview(
    storage: Storage, identity: Identity, request: Jobs, view: Callable[[JobState], Fields]
) -> Iterator[Fields | None]:
    """Yields the wanted jobs, and None to show that the search goes on."""
    wanted = Wanted(request)
    if request.owner is not None:
        identity.check(Job(request.owner, identity.job or "*"))
    for owner in filter(wanted.owner, _owners(storage, identity, request)):
        if identity.admin or identity.job is None:
            states = storage.jobs(owner, wanted.name)
        else:
            states = iter([storage.load(Job(owner, identity.job))])
        left = request.most
        while left != 0 and (batch := _take(states, min(left or _JOBS_PER_READ, _JOBS_PER_READ))):
            chosen = [each for each in batch if _is_wanted(each, wanted)]
            views = with_activity(storage, chosen, view)
            found = [each for each in views if wanted.activity(each["activity"])]
            left = left and left - len(found)
            yield from found
            yield None


def _owners(storage: Storage, identity: Identity, request: Jobs) -> list[str]:
    if not identity.admin:
        return [identity.owner]
    return storage.owners() if request.owner is None else [request.owner]


def _take(states: Iterator[JobState], most: int) -> list[JobState]:
    """Fewer if they are slow to come, so that the client sees progress."""
    batch, until = [], time.monotonic() + _BATCH_SECONDS
    for state in islice(states, most):
        batch.append(state)
        if time.monotonic() >= until:
            break
    return batch


def _is_wanted(state: JobState, wanted: Wanted) -> bool:
    saved = state.summaries[state.good[-1]].time if state.good else None
    return (
        state.exists
        and wanted.name(state.job.name)
        and (state.record.finished is None or wanted.activity("finished"))
        and wanted.age(saved, state.changed, time.time())
    )
