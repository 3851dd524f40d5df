"""Checking a whole storage while no daemon serves it."""

import time
from collections.abc import Iterator
from functools import partial

from attrs import define, field, frozen

from ...model.errors import Damaged, NotFound
from ...model.job import JobState
from ...model.record import rebuild_record
from ...storage.interface import Storage, every_job
from ..states import JobStates
from ..transfer.verify import verify_checkpoint


@frozen
class Finding:
    job: str
    number: int | None
    problem: str
    mended: bool = False

    def __str__(self) -> str:
        where = self.job if self.number is None else f"{self.job}, checkpoint {self.number}"
        return f"{where}: {self.problem}" + (" (mended)" if self.mended else "")


@define
class Report:
    jobs: int = 0
    checkpoints: int = 0
    bytes: int = 0
    findings: list[Finding] = field(factory=list)


def check_storage(
    storage: Storage, states: JobStates, repair: bool, report: Report
) -> Iterator[Finding]:
    """Yields each problem, and counts in `report` what it has read."""
    for state in every_job(storage):
        report.jobs += state.exists
        yield from _check_job(storage, states, state, repair, report)


def _check_job(
    storage: Storage, states: JobStates, state: JobState, repair: bool, report: Report
) -> Iterator[Finding]:
    job = state.job
    if state.unreadable:
        if repair:
            history = storage.history(job)
            states.update(job, partial(rebuild_record, history=history, now=time.time()))
        yield Finding(str(job), None, f"its record cannot be read: {state.unreadable}", repair)
    for number in state.checkpoints:
        report.checkpoints += 1
        damage = None
        try:
            report.bytes += sum(verify_checkpoint(storage, job, number))
        except NotFound:  # another server of the bucket has pruned it
            continue
        except Damaged as error:
            damage = str(error)
        if repair:
            states.set_damage(job, number, damage)
        if damage is not None:
            yield Finding(str(job), number, damage)
        elif number in state.record.damaged:
            yield Finding(str(job), number, "it is marked as damaged, but sound", repair)
