"""A job's record as JSON."""

from attrs import asdict

from .errors import CheckpointError, Damaged
from .fields import Fields, count, optional, optional_count, optional_seconds, required, text_map
from .job import Record
from .names import Job


def record_fields(job: Job, record: Record) -> Fields:
    return {
        "job": str(job),
        **asdict(record),
        "damaged": {str(number): why for number, why in record.damaged.items()},
        "rejected": sorted(record.rejected),
        "removed": sorted(record.removed),
    }


def parse_record(fields: Fields) -> tuple[Job, Record]:
    try:
        owner, _, name = required(fields, "job", str).partition("/")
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
        )
    except (CheckpointError, ValueError, TypeError) as error:
        raise Damaged(str(error)) from None
