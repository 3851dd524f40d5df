"""A job's record as JSON, and rebuilding a lost one from the job's history."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from attrs import asdict, evolve

from .errors import CheckpointError, Damaged
from .fields import (
    Fields,
    count,
    flag,
    optional,
    optional_count,
    optional_seconds,
    required,
    text_map,
)
from .job import JobState, Record, Retention
from .limits import MAX_SIZE
from .names import Job
from .summary import Summary

# How many runs may have started since the last that left a trace.
_UNTRACED_RUNS = 1000


def record_fields(job: Job, record: Record) -> Fields:
    fields = asdict(record)
    if record.staged:
        fields["staged"] = {"number": record.staged[0], **asdict(record.staged[1])}
    # So a job that has no use for them has the record of format 1.
    for name in ("retention", "staged", "pinnings"):
        if getattr(record, name) == getattr(Record(), name):
            del fields[name]
    return {
        "job": str(job),
        **fields,
        "damaged": {str(number): why for number, why in record.damaged.items()},
        "rejected": sorted(record.rejected),
        "removed": sorted(record.removed),
    }


def _numbers(fields: Fields, name: str) -> dict[str, int]:
    numbers = optional(fields, name, dict) or {}
    return {key: count(numbers, key) for key in numbers}


def _parse_retention(fields: Fields) -> Retention:
    return Retention(
        pins=_numbers(fields, "pins"),
        keep=optional_count(fields, "keep"),
        keeps_more=flag(fields, "keeps_more"),
    )


def parse_record(fields: Fields) -> tuple[Job, Record]:
    try:
        owner, _, name = required(fields, "job", str).partition("/")
        staged = optional(fields, "staged", dict)
        return Job(owner, name), Record(
            run=count(fields, "run"),
            floor=count(fields, "floor"),
            changed=optional_seconds(fields, "changed") or 0.0,
            finished=optional_seconds(fields, "finished"),
            tombstone=optional_seconds(fields, "tombstone"),
            keys=tuple(map(str, required(fields, "keys", list))),
            resume_from=optional_count(fields, "resume_from"),
            damaged={int(number): why for number, why in text_map(fields, "damaged").items()},
            rejected=frozenset(map(int, required(fields, "rejected", list))),
            removed=frozenset(map(int, required(fields, "removed", list))),
            removal=optional(fields, "removal", str),
            removal_of=optional_count(fields, "removal_of"),
            retention=_parse_retention(optional(fields, "retention", dict) or {}),
            staged=(count(staged, "number"), _parse_retention(staged)) if staged else None,
            pinnings=_numbers(fields, "pinnings"),
        )
    except (CheckpointError, ValueError, TypeError) as error:
        raise Damaged(str(error)) from None


def guess_state(
    job: Job,
    checkpoints: Mapping[int, Summary | None],
    history: Sequence[Fields],
    why: str,
    untraced_numbers: int = 0,
) -> JobState:
    """The state of a job whose record is lost. The guess fences every earlier run."""
    runs = _all_of("run", history) + [summary.run for summary in checkpoints.values() if summary]
    # A refused store leaves its run too, and that may be any number.
    run = max(run for run in runs if run < MAX_SIZE // 2) + _UNTRACED_RUNS
    floor = max(_all_of("number", history)) + untraced_numbers
    return JobState(job, Record(run=run, floor=floor), checkpoints, known=True, unreadable=why)


def _all_of(field: str, history: Sequence[Fields]) -> list[int]:
    return [0, *(value for event in history if type(value := event.get(field)) is int)]


def rebuild_record(state: JobState, history: Sequence[Fields], now: float) -> JobState:
    """Replace an unreadable record with the guess at it, and all that the history adds."""
    if not state.unreadable:
        return state
    record = state.record
    for event in history:
        with suppress(CheckpointError):  # the history has no checksum
            record = _replay(record, event, now)
    # The files are the truth: no line of the history may hide a checkpoint.
    record = evolve(record, tombstone=None if state.checkpoints else record.tombstone, changed=now)
    record = evolve(record, retention=_guess_retention(state, history))
    return evolve(state, record=record, unreadable=None)


def _guess_retention(state: JobState, history: Iterable[Fields]) -> Retention:
    """The history is not synced, so what the checkpoints' own stores asked for counts too."""
    events = [each for each in history if type(each.get("time")) is float]
    for number, summary in state.summaries.items():
        stored = {"time": summary.time, "number": number, "keep": summary.keep}
        events += [stored | {"event": "pin", "pin": name} for name in summary.pins]
        events += [stored | {"event": "keep"}] * bool(summary.keep)
    pins: dict[str, int] = {}
    keep = None
    for event in sorted(events, key=lambda each: each["time"]):
        match event:
            case {"event": "pin", "pin": str(name), "number": int(number)}:
                pins[name] = number
            case {"event": "unpin", "pin": str(name)}:
                pins.pop(name, None)
            case {"event": "keep", "keep": int(asked)} if 0 < asked <= MAX_SIZE:
                keep = asked
            case {"event": "remove" | "expire"} if "number" not in event:
                keep = None
    pins = {name: number for name, number in pins.items() if number in state.checkpoints}
    return Retention(pins=pins, keep=keep, keeps_more=(keep or 1) > 1)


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
