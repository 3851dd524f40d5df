"""Starting, committing, finishing and removing."""

from attrs import evolve

from ..errors import Invalid, NotFound, Superseded
from ..limits import KEYS_REMEMBERED
from ..names import Job
from ..summary import Summary
from .choosing import (
    choose,
)
from .retention import (
    check_unpinned,
    exempt_numbers,
    set_keep,
    surplus,
    unpinned,
    with_pins,
)
from .state import (
    JobState,
    Record,
    check_current,
    check_exists,
    check_readable,
    check_unfinished,
    recorded,
    without,
    writing_run,
)


def start(
    state: JobState, key: str, reopen: bool, now: float, after: int | None = None
) -> JobState:
    check_readable(state)
    record = state.record
    if not reopen:
        check_unfinished(state)
    if record.finished is None and key in record.keys:
        if key != record.keys[-1]:
            raise Superseded(f"a newer run of {state.job} has replaced the one with this key")
        return state
    if state.exists and after not in (None, record.run):
        raise Superseded(f"run {record.run} of {state.job} has started meanwhile")
    # With only unusable checkpoints this raises Damaged, lest the run begin from zero.
    resume_from = choose(state) if state.checkpoints else None
    started = evolve(
        record,
        run=record.run + 1,
        keys=(*(each for each in record.keys if each != key), key)[-KEYS_REMEMBERED:],
        resume_from=resume_from,
        finished=None,
        tombstone=None,
        changed=now,
    )
    return recorded(state, started)


def revive(state: JobState, now: float) -> JobState:
    """Make the job exist, as the first write to it does."""
    if state.exists:
        return state
    return recorded(state, evolve(state.record, tombstone=None, changed=now))


def admit(state: JobState, summary: Summary) -> JobState:
    """Let a sealed upload wait for its commit, if its run may write."""
    writing_run(state, summary.run)
    return revive(state, summary.time)


def nothing_pending(job: Job) -> NotFound:
    return NotFound(f"{job} has no upload that waits for its commit")


def reused_id(what: str, first_use: str) -> Invalid:
    return Invalid(f"this {what} was used for another request ({first_use}); choose a new one")


def commit(state: JobState, summary: Summary, keep: int, spare_labels: bool = False) -> JobState:
    """With `spare_labels`, a repeat does not replace one of the newest that has another label."""
    check_readable(state)
    if (number := state.number_of(summary.upload)) is not None:
        first = state.summaries[number]
        if first.label != summary.label or first.content not in (None, summary.content):
            raise reused_id("upload id", f"checkpoint {number} of {state.job}")
        return state
    state = admit(state, summary)
    number = state.highest + 1
    state = evolve(state, checkpoints={**state.checkpoints, number: summary})
    if summary.pins:
        state = with_pins(state, summary.pins, number)
    state = set_keep(state, summary.keep, keep)
    keep = state.keep(keep)
    doomed = surplus(state, keep)
    if spare_labels:
        summaries, exempt = state.summaries, exempt_numbers(state)
        newest = [n for n in state.good if n not in exempt][-keep:]
        labels = {None, *(summaries[n].label for n in newest if n not in doomed)}
        doomed = [n for n in doomed if n not in newest or summaries[n].label in labels]
    return without(state, doomed)


def finish(state: JobState, run: int | None, now: float) -> JobState:
    check_current(state, run)
    if state.record.finished is None:
        state = recorded(state, evolve(state.record, finished=now, tombstone=None, changed=now))
    # The results are the newest checkpoint. If that is pinned, no older one takes its place.
    doomed = surplus(unpinned(state, state.pins), 1)
    return without(state, set(doomed).difference(state.pins.values()))


def reject(state: JobState, number: int, undo: bool, now: float) -> JobState:
    check_exists(state, number)
    rejected = state.record.rejected - {number} if undo else state.record.rejected | {number}
    return recorded(state, evolve(state.record, rejected=rejected, changed=now))


def set_damage(state: JobState, number: int, damage: str | None) -> JobState:
    """Mark a checkpoint, or clear its mark. One that has gone meanwhile needs neither."""
    if state.unreadable or number not in state.checkpoints:
        return state
    damaged = {n: why for n, why in state.record.damaged.items() if n != number}
    if damage is not None:
        damaged[number] = damage
    return recorded(state, evolve(state.record, damaged=damaged))


def remove(state: JobState, number: int | None, removal: str, now: float) -> JobState:
    """Remove one checkpoint, or with no number the job and its pins, which leaves a tombstone."""
    record = state.record
    if record.removal == removal:
        if record.removal_of not in (None, number or 0) or number in state.checkpoints:
            raise reused_id("key", f"the last removal from {state.job}")
        return state
    if number is not None or not state.unreadable:
        check_exists(state, number)
    numbers = set(state.checkpoints) if number is None else {number}
    if number is None:
        record = Record(run=record.run + 1, tombstone=now)
    else:
        check_unpinned(state, numbers)
    record = evolve(
        record,
        floor=state.highest,
        removed=state.record.removed | numbers,
        removal=removal,
        removal_of=number or 0,
        changed=now,
    )
    return without(recorded(state, record), numbers)


def forget(state: JobState, removed_before: float) -> JobState:
    """Drop a tombstone that has stood its time."""
    tombstone = state.record.tombstone
    if tombstone is None or tombstone > removed_before or state.checkpoints:
        return state
    return JobState(state.job)
