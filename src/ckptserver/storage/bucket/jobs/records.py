"""A job's whole state as one object, which changes only by conditional writes."""

import threading
from collections.abc import Callable, Mapping
from weakref import WeakValueDictionary

from attrs import evolve, field, frozen

from ....model.errors import CheckpointError, Damaged, failure
from ....model.fields import Fields, count, optional, required
from ....model.job import JobState
from ....model.names import Job
from ....model.record import parse_record, record_fields
from ....model.summary import checksummed, load_checksummed, parse_summary
from ..layout import DATA, HISTORY, JOBS, RECEIPT, is_id, new_id
from ..s3 import Bucket, Pauses

_WRITES_REMEMBERED = 32
_FIRST_PAUSE = 0.01


@frozen(kw_only=True)
class Docket:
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


@frozen
class Version:
    docket: Docket = Docket()
    etag: str | None = None
    revision: int = 0
    writes: tuple[str, ...] = ()
    """The ids of the latest writes. They make each ETag new, and settle a lost reply."""
    unreadable: str | None = None


class PlaceLocks:
    """Writers on one server take turns, so that only servers race each other."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()

    def __getitem__(self, place: str) -> threading.Lock:
        with self._lock:
            return self._locks.setdefault(place, threading.Lock())


class Records:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._locks = PlaceLocks()

    def read(self, place: str) -> Version:
        if (found := self._bucket.get(f"{JOBS}/{place}")) is None:
            if not self._had_record(place):
                return Version()
            # Another server may have made the job since the first look.
            if (found := self._bucket.get(f"{JOBS}/{place}")) is None:
                return Version(unreadable="it is missing")
        try:
            return _parse(load_checksummed(found.content), found.etag)
        except (CheckpointError, ValueError, TypeError, AttributeError) as error:
            return Version(etag=found.etag, unreadable=str(error))

    def _had_record(self, place: str) -> bool:
        """A history and a receipt are written only after a record, which is never deleted."""
        return self._bucket.peek(f"{HISTORY}/{place}") is not None or any(
            each.name.endswith(f"/{RECEIPT}") for each in self._bucket.objects(f"{DATA}/{place}")
        )

    def change(self, place: str, edit: Callable[[Version], Docket]) -> Docket:
        """Returns when the result of `edit`, which may be called again, is in the bucket."""
        with self._locks[place]:
            old, write, pauses = self.read(place), new_id(), Pauses(_FIRST_PAUSE)
            while (docket := edit(old)) != old.docket:
                if self._bucket.swap(f"{JOBS}/{place}", _encode(docket, old, write), old.etag):
                    break
                patient = pauses.wait()
                before, old = old, self.read(place)
                if write in old.writes:
                    break
                # After so many writes ours may have been forgotten, and must not be done twice.
                if not patient or old.revision - before.revision > len(old.writes):
                    raise failure("busy", "other servers keep changing this job; try again")
            return docket


def _encode(docket: Docket, old: Version, write: str) -> bytes:
    remembered = 1 if docket == Docket() else _WRITES_REMEMBERED
    fields: Fields = {"revision": old.revision + 1, "writes": (*old.writes, write)[-remembered:]}
    if (state := docket.state) is not None:
        fields["record"] = record_fields(state.job, state.record)
        fields["checkpoints"] = [
            {"number": number, "data": docket.data[number], "summary": each and each._asdict()}
            for number, each in state.checkpoints.items()
        ]
    if docket.doomed:
        fields["doomed"] = sorted(docket.doomed)
    if docket.moved_from:
        fields["moved_from"] = docket.moved_from
    return checksummed(fields)


def _parse(fields: Fields, etag: str) -> Version:
    docket = Docket(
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
        docket = evolve(docket, state=JobState(job, record, checkpoints, known=True), data=data)
    writes = parse_ids(required(fields, "writes", list))
    return Version(docket, etag, count(fields, "revision"), writes)


def parse_ids(items: list[str]) -> tuple[str, ...]:
    if not all(isinstance(item, str) and is_id(item) for item in items):
        raise Damaged("an id is malformed")
    return tuple(items)


def state_of(docket: Docket, job: Job) -> JobState:
    return docket.state or JobState(job)


def with_state(docket: Docket, state: JobState, added: Mapping[int, tuple[str, ...]]) -> Docket:
    """One write makes a removal whole, so no mark of a checkpoint that has gone is kept."""
    if state == state_of(docket, state.job) and not added:
        return docket
    numbers, record = state.checkpoints.keys(), state.record
    record = evolve(
        record,
        floor=state.highest if state.highest not in numbers else record.floor,
        damaged={number: why for number, why in record.damaged.items() if number in numbers},
        rejected=frozenset(record.rejected & numbers),
        removed=frozenset(),
    )
    data = {**docket.data, **added}
    return Docket(
        state=evolve(state, record=record) if state.known else None,
        data={number: data[number] for number in numbers},
        doomed=docket.doomed,
    )
