"""A job's whole state as one object, which changes only by conditional writes."""

import threading
from collections.abc import Callable, Mapping
from functools import lru_cache

from attrs import evolve, field, frozen

from ....model.errors import CheckpointError, Damaged, failure
from ....model.fields import Fields, count, optional, required
from ....model.job import JobState
from ....model.names import Job
from ....model.record import parse_record, record_fields
from ....model.summary import checksummed, load_checksummed, parse_summary
from ....system.locks import KeyedLocks
from ..bucket import RACE_PAUSE, Bucket, Pauses
from ..layout import DATA, HISTORY, JOBS, RECEIPT, is_id, new_id

_WRITES_REMEMBERED = 32


@frozen(kw_only=True)
class JobObject:
    """What the object holds."""

    state: JobState | None = None
    """None for a job that is not known."""
    data: Mapping[int, tuple[str, ...]] = field(factory=dict)
    """Each checkpoint's data id, and then those of its parts."""
    doomed: frozenset[str] = frozenset()
    """Data that a collector is deleting, and that no commit may name."""
    moved_from: str | None = None
    """The spool that the job was moved from, until the job next changes."""

    @property
    def referenced(self) -> set[str]:
        return {data_id for ids in self.data.values() for data_id in ids}

    def state_of(self, job: Job) -> JobState:
        return self.state or JobState(job)

    def with_state(self, state: JobState, added: Mapping[int, tuple[str, ...]]) -> "JobObject":
        """One write makes a removal whole, so no mark of a checkpoint that has gone is kept."""
        if state == self.state_of(state.job) and not added:
            return self
        numbers, record = state.checkpoints.keys(), state.record
        record = evolve(
            record,
            floor=state.highest if state.highest not in numbers else record.floor,
            damaged={number: why for number, why in record.damaged.items() if number in numbers},
            rejected=frozenset(record.rejected & numbers),
            removed=frozenset(),
        )
        data = {**self.data, **added}
        return JobObject(
            state=evolve(state, record=record) if state.known else None,
            data={number: data[number] for number in numbers},
            doomed=self.doomed,
        )


@frozen
class Version:
    stored: JobObject = JobObject()
    etag: str | None = None
    revision: int = 0
    writes: tuple[str, ...] = ()
    """The ids of the latest writes. They make each ETag new, and settle a lost reply."""
    unreadable: str | None = None


class Records:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        # Writers on one server take turns, so that only servers race each other.
        self._locks = KeyedLocks(threading.Lock)

    def read(self, job_key: str) -> Version:
        if (found := self._bucket.get(f"{JOBS}/{job_key}")) is None:
            if not self._had_record(job_key):
                return Version()
            # Another server may have made the job since the first look.
            if (found := self._bucket.get(f"{JOBS}/{job_key}")) is None:
                return Version(unreadable="it is missing")
        try:
            return _decode(found.content, found.etag)
        except (CheckpointError, ValueError, TypeError, AttributeError) as error:
            return Version(etag=found.etag, unreadable=str(error))

    def _had_record(self, job_key: str) -> bool:
        """A history and a receipt are written only after a record, which is never deleted."""
        return self._bucket.peek(f"{HISTORY}/{job_key}") is not None or any(
            each.name.endswith(f"/{RECEIPT}") for each in self._bucket.objects(f"{DATA}/{job_key}")
        )

    def change(self, job_key: str, edit: Callable[[Version], JobObject]) -> JobObject:
        """Returns when the result of `edit`, which may be called again, is in the bucket."""
        with self._locks[job_key]:
            old, write, pauses = self.read(job_key), new_id(), Pauses(RACE_PAUSE)
            while (stored := edit(old)) != old.stored:
                if self._bucket.swap(f"{JOBS}/{job_key}", _encode(stored, old, write), old.etag):
                    break
                patient = pauses.wait()
                before, old = old, self.read(job_key)
                if write in old.writes:
                    break
                # After so many writes ours may have been forgotten, and must not be done twice.
                if not patient or old.revision - before.revision > len(old.writes):
                    raise failure("busy", "other servers keep changing this job; try again")
            return stored


def _encode(stored: JobObject, old: Version, write: str) -> bytes:
    remembered = 1 if stored == JobObject() else _WRITES_REMEMBERED
    fields: Fields = {"revision": old.revision + 1, "writes": (*old.writes, write)[-remembered:]}
    if (state := stored.state) is not None:
        fields["record"] = record_fields(state.job, state.record)
        fields["checkpoints"] = [
            {"number": number, "data": stored.data[number], "summary": each and each._asdict()}
            for number, each in state.checkpoints.items()
        ]
    if stored.doomed:
        fields["doomed"] = sorted(stored.doomed)
    if stored.moved_from:
        fields["moved_from"] = stored.moved_from
    return checksummed(fields)


@lru_cache(32)
def _decode(content: bytes, etag: str) -> Version:
    """One store reads its job several times, and the object holds every checkpoint's summary."""
    return _parse(load_checksummed(content), etag)


def _parse(fields: Fields, etag: str) -> Version:
    stored = JobObject(
        doomed=frozenset(parse_ids(optional(fields, "doomed", list) or [])),
        moved_from=optional(fields, "moved_from", str),
    )
    if (record_part := optional(fields, "record", dict)) is not None:
        job, record = parse_record(record_part)
        listed = {count(each, "number"): each for each in required(fields, "checkpoints", list)}
        checkpoints = {
            number: parse_summary(each["summary"]) if each.get("summary") else None
            for number, each in listed.items()
        }
        data = {number: parse_ids(required(each, "data", list)) for number, each in listed.items()}
        stored = evolve(stored, state=JobState(job, record, checkpoints, known=True), data=data)
    writes = parse_ids(required(fields, "writes", list))
    return Version(stored, etag, count(fields, "revision"), writes)


def parse_ids(items: list[str]) -> tuple[str, ...]:
    if not all(isinstance(item, str) and is_id(item) for item in items):
        raise Damaged("an id is malformed")
    return tuple(items)
