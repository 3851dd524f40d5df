"""A job's whole state as one object, which changes only by conditional writes."""

import threading
from collections.abc import Callable, Mapping
from functools import lru_cache

import structlog
from attrs import evolve, field, frozen

from ....model.errors import CheckpointError, Damaged, failure
from ....model.fields import Fields, count, optional, optional_count, read_annotated, required
from ....model.job import JobState
from ....model.names import Job
from ....model.parts import Group
from ....model.record import parse_record, record_fields
from ....model.summary import checksummed, load_checksummed, parse_summary
from ....system.locks import KeyedLocks
from ..bucket import RACE_PAUSE, Bucket, Pauses
from ..layout import DATA, HISTORY, JOBS, RECEIPT, is_id, new_id, raise_format

log = structlog.get_logger()

_WRITES_REMEMBERED = 32


@frozen(kw_only=True)
class JobObject:
    """What the object holds."""

    state: JobState | None = None
    """None for a job that is not known."""
    data: Mapping[int, tuple[str, ...]] = field(factory=dict)
    """Each checkpoint's data id, and then those of its parts unless it has an index of them."""
    suspected: frozenset[str] = frozenset()
    """Data that a collector will doom unless it then finds a pending part that names it."""
    doomed: frozenset[str] = frozenset()
    """Data that a collector is deleting, and that no commit may name."""
    moved_from: str | None = None
    """The spool that the job was moved from, until the job next changes."""
    collections: int = 0
    """How often data has been doomed since the job last had nothing pending."""
    joined: tuple[str, ...] = ()
    """The upload id of part 0 in the run's latest steps, so that none of them commits again."""

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.state.groups if self.state else ()

    @property
    def indexed(self) -> list[str]:
        """The data ids of the checkpoints whose parts are named in an index."""
        summaries = self.state.summaries if self.state else {}
        return [
            ids[0]
            for number, ids in self.data.items()
            if len(ids) == 1 and number in summaries and summaries[number].parts
        ]

    @property
    def needs_format_2(self) -> bool:
        protects = self.state is not None and self.state.record.retention.is_protective
        return bool(protects or self.groups or self.indexed)

    @property
    def referenced(self) -> set[str]:
        """The ids that stand in the record. Indexes and groups name more."""
        return {each.id for each in self.groups}.union(*self.data.values())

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
        groups = tuple(filter(state.is_live, state.groups))
        return JobObject(
            state=evolve(state, record=record, groups=groups) if state.known else None,
            data={number: data[number] for number in numbers},
            suspected=self.suspected,
            doomed=self.doomed,
            collections=self.collections if groups else 0,
            joined=self.joined if record.run == self.state_of(state.job).record.run else (),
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
        self._format_raised = False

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
                if stored.needs_format_2 and not old.stored.needs_format_2:
                    self._raise_format()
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

    def _raise_format(self) -> None:
        if not self._format_raised and raise_format(self._bucket):
            log.warning("format-raised", detail="servers of 0.1.0 now stop; upgrade them")
        self._format_raised = True


def _encode(stored: JobObject, old: Version, write: str) -> bytes:
    remembered = 1 if stored == JobObject() else _WRITES_REMEMBERED
    fields: Fields = {"revision": old.revision + 1, "writes": (*old.writes, write)[-remembered:]}
    if (state := stored.state) is not None:
        fields["record"] = record_fields(state.job, state.record)
        fields["checkpoints"] = [
            {"number": number, "data": stored.data[number], "summary": each and each._asdict()}
            for number, each in state.checkpoints.items()
        ]
    others = {
        "groups": [each._asdict() for each in stored.groups],
        "suspected": sorted(stored.suspected),
        "doomed": sorted(stored.doomed),
        "collections": stored.collections,
        "joined": stored.joined,
        "moved_from": stored.moved_from,
    }
    fields |= {name: value for name, value in others.items() if value}
    # A server of format 1 that has not stopped yet cannot read this, so it leaves the job alone.
    return checksummed({"format": 2, "job": fields} if stored.needs_format_2 else fields)


@lru_cache(32)
def _decode(content: bytes, etag: str) -> Version:
    """One store reads its job several times, and the object holds every checkpoint's summary."""
    fields = load_checksummed(content)
    return _parse(optional(fields, "job", dict) or fields, etag)


def _parse(fields: Fields, etag: str) -> Version:
    stored = JobObject(
        doomed=frozenset(parse_ids(optional(fields, "doomed", list) or [])),
        suspected=frozenset(parse_ids(optional(fields, "suspected", list) or [])),
        moved_from=optional(fields, "moved_from", str),
        collections=optional_count(fields, "collections") or 0,
        joined=tuple(map(str, optional(fields, "joined", list) or [])),
    )
    if (record_part := optional(fields, "record", dict)) is not None:
        job, record = parse_record(record_part)
        listed = {count(each, "number"): each for each in required(fields, "checkpoints", list)}
        checkpoints = {
            number: parse_summary(each["summary"]) if each.get("summary") else None
            for number, each in listed.items()
        }
        data = {number: parse_ids(required(each, "data", list)) for number, each in listed.items()}
        pending = optional(fields, "groups", list) or []
        groups = tuple(Group(**read_annotated(Group, each)) for each in pending)
        parse_ids([each.id for each in groups])
        state = JobState(job, record, checkpoints, known=True, groups=groups)
        stored = evolve(stored, state=state, data=data)
    writes = parse_ids(required(fields, "writes", list))
    return Version(stored, etag, count(fields, "revision"), writes)


def parse_ids(items: list[str]) -> tuple[str, ...]:
    if not all(isinstance(item, str) and is_id(item) for item in items):
        raise Damaged("an id is malformed")
    return tuple(items)
