"""Reading one job's folder into a JobState."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from attrs import evolve

from ...model.errors import CheckpointError, Damaged
from ...model.job import JobState, Record
from ...model.names import Job
from ...model.record import guess_state, parse_record
from ...model.summary import Summary, load_checksummed
from ...system.disk import durable
from .. import history
from ..interface import as_damage
from ..local.layout import HISTORY, RECORD, number_name, parse_number
from ..local.reader import read_summary

ALWAYS_READ = 8
_JOBS_REMEMBERED = 1024


class _Seen(NamedTuple):
    stamp: object
    state: JobState


class StateReader:
    """A job's record and newest summaries are read afresh each time, but older ones only once.

    A summary never changes, so this hides only damage, which any reader of its checkpoint finds.
    Call it under the job's lock.
    """

    def __init__(self) -> None:
        self._seen: dict[Job, _Seen] = {}

    def load(self, folder: str, job: Job, changing: bool = False) -> JobState:
        """Say if the folder is `changing`, since its times are too coarse to show that."""
        seen, stamp = self._seen.pop(job, None), None
        older = seen.state.summaries if seen else {}
        if seen:
            with suppress(OSError, Damaged):
                status = os.stat(folder)
                stamp = status.st_ino, status.st_ctime_ns, status.st_nlink, _read_record(folder)
        if seen and stamp is not None and stamp == seen.stamp and _still_reads(folder, seen.state):
            state = seen.state
        else:
            state = _load_state(folder, job, older)
        if len(state.checkpoints) > ALWAYS_READ and not state.unreadable:
            if len(self._seen) >= _JOBS_REMEMBERED:
                self._seen.clear()
            self._seen[job] = _Seen(None if changing else stamp, state)
        return state


def _still_reads(folder: str, state: JobState) -> bool:
    newest = dict(islice(reversed(state.summaries.items()), ALWAYS_READ))
    whole = len(state.summaries) == len(state.checkpoints)
    return whole and _summaries(folder, [*newest], {}) == newest


def _load_state(folder: str, job: Job, older: Mapping[int, Summary]) -> JobState:
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        # With `jobs/` itself gone, as when its disk is unmounted, "none" would be a lie.
        os.scandir(os.path.dirname(os.path.dirname(folder))).close()
        return JobState(job)
    numbers = sorted(number for name in names if (number := parse_number(name)) is not None)
    if RECORD not in names and HISTORY not in names and not numbers:
        return JobState(job)
    try:
        _, record = _read_record(folder)
    except CheckpointError as error:
        events = history.read(f"{folder}/{HISTORY}")
        return guess_state(job, _summaries(folder, numbers, {}), events, str(error))
    present = set(numbers)
    if record.staged and max([record.floor, *numbers]) >= record.staged[0]:
        record = evolve(record, retention=record.staged[1], staged=None)
    if record.tombstone is not None:
        # A power cut can undo a prune that came before the removal, which then does not list it.
        record = evolve(record, removed=record.removed | {n for n in numbers if n <= record.floor})
    if record.damaged or record.rejected or record.removed:
        record = evolve(
            record,
            damaged={number: why for number, why in record.damaged.items() if number in present},
            rejected=record.rejected & present,
            removed=record.removed & present,
        )
    visible = [number for number in numbers if number not in record.removed]
    return JobState(job, record, _summaries(folder, visible, older), known=True)


def name_within(folder: str) -> Job | None:
    """Whose folder this is, by its record or else by a manifest."""
    with suppress(CheckpointError):
        return _read_record(folder)[0]
    with suppress(FileNotFoundError, NotADirectoryError):
        for name in os.listdir(folder):
            with suppress(Damaged):
                owner, _, job_name = read_summary(f"{folder}/{name}").job.partition("/")
                return Job(owner, job_name)
    return None


def _read_record(folder: str) -> tuple[Job, Record]:
    with as_damage(RECORD):
        return _decode_record(durable.read_file(f"{folder}/{RECORD}"))


@lru_cache(256)
def _decode_record(raw: bytes) -> tuple[Job, Record]:
    return parse_record(load_checksummed(raw))


def _summaries(
    folder: str, numbers: list[int], older: Mapping[int, Summary]
) -> dict[int, Summary | None]:
    summaries = {number: older.get(number) for number in numbers[:-ALWAYS_READ]}
    summaries |= dict.fromkeys(numbers[-ALWAYS_READ:])
    for number in [number for number, summary in summaries.items() if summary is None]:
        with suppress(Damaged):
            summaries[number] = read_summary(f"{folder}/{number_name(number)}")
    return summaries
