"""Rebuilding a job's lost record from its history."""

from collections.abc import Iterable
from contextlib import suppress

from attrs import evolve

from .errors import CheckpointError
from .fields import Fields, optional_count, optional_seconds
from .job import JobState, Record


def rebuild_record(state: JobState, history: Iterable[Fields], now: float) -> JobState:
    """Replace an unreadable record with the guess at it, and all that the history adds."""
    if not state.unreadable:
        return state
    record = state.record
    for event in history:
        with suppress(CheckpointError):  # the history has no checksum
            record = _replay(record, event, now)
    # The files are the truth: no line of the history may hide a checkpoint.
    record = evolve(record, tombstone=None if state.checkpoints else record.tombstone, changed=now)
    return evolve(state, record=record, unreadable=None)


def _replay(record: Record, event: Fields, now: float) -> Record:
    number, time = optional_count(event, "number"), optional_seconds(event, "time") or now
    record = evolve(record, floor=max(record.floor, number or 0))
    match event.get("event"), number:
        case ("start", _) | ("store", int()):
            # A store's line may be written after that of the finish which followed it.
            finished = record.finished if number else None
            return evolve(record, finished=finished, tombstone=None)
        case "finish", _:
            return evolve(record, finished=time, tombstone=None)
        case "remove" | "expire", None:
            return evolve(record, finished=None, tombstone=time)
        case "reject", int(rejected):
            return evolve(record, rejected=record.rejected | {rejected})
        case "unreject", _:
            return evolve(record, rejected=record.rejected - {number})
    return record
