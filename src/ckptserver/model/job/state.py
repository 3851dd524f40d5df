"""What a job has, and the checks that several rules share."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from attrs import evolve, field, frozen

from ..errors import Damaged, Finished, Invalid, NotFound, Superseded
from ..names import Job
from ..parts import Group
from ..summary import Summary


@frozen(kw_only=True)
class Retention:
    """What a job's owner has asked of pruning."""

    pins: Mapping[str, int] = field(factory=dict)
    keep: int | None = None
    """In place of the server's count."""
    keeps_more: bool = False
    """Whether that was more than the server's count, when it was last asked for."""

    @property
    def is_protective(self) -> bool:
        """Whether a server that ignored it would prune what must stay."""
        return bool(self.pins) or self.keeps_more


@frozen(kw_only=True)
class Record:
    """The facts of a job that its checkpoints do not hold."""

    run: int = 0
    floor: int = 0
    """No number up to this is given again, whatever checkpoints are left."""
    changed: float = 0.0
    finished: float | None = None
    tombstone: float | None = None
    keys: tuple[str, ...] = ()
    """The keys of the latest starts. The last belongs to the current run."""
    resume_from: int | None = None
    damaged: Mapping[int, str] = field(factory=dict)
    rejected: frozenset[int] = frozenset()
    removed: frozenset[int] = frozenset()
    """Checkpoints that are gone even while their files remain, which makes a removal atomic."""
    removal: str | None = None
    """The id of the latest removal, so that a repeat of it does no more."""
    removal_of: int | None = None
    """The number that it named, or 0 for the whole job. The first release did not note this."""
    retention: Retention = Retention()
    staged: tuple[int, Retention] | None = None
    """What replaces `retention` once this number is given, which makes a spool's commit atomic."""
    pinnings: Mapping[str, int] = field(factory=dict)
    """The latest requests to pin or unpin, and the checkpoint that each was about."""


@frozen
class JobState:
    job: Job
    record: Record = Record()
    checkpoints: Mapping[int, Summary | None] = field(factory=dict)
    """By number, ascending. None stands for a manifest that cannot be read."""
    known: bool = False
    """Whether there is a record, be it a tombstone."""
    unreadable: str | None = None
    """Why the record cannot be read. `record` is then a cautious guess."""
    groups: tuple[Group, ...] = ()
    """What is pending, in the order in which it began, if the storage lists it with the record."""

    @property
    def exists(self) -> bool:
        return self.known and self.record.tombstone is None

    @property
    def highest(self) -> int:
        record = self.record
        return max(record.floor, *self.checkpoints, *record.removed, *self.pins.values(), 0)

    @property
    def pins(self) -> Mapping[str, int]:
        return self.record.retention.pins

    def pins_on(self, number: int) -> list[str]:
        return sorted(name for name, pinned in self.pins.items() if pinned == number)

    def keep(self, usual: int) -> int:
        return self.record.retention.keep or usual

    @cached_property
    def summaries(self) -> dict[int, Summary]:
        return {number: summary for number, summary in self.checkpoints.items() if summary}

    @property
    def stored_bytes(self) -> int:
        return sum(summary.stored_bytes for summary in self.summaries.values())

    @property
    def changed(self) -> float:
        return max([self.record.changed, *(each.time for each in self.summaries.values())])

    def damage(self, number: int) -> str | None:
        if self.checkpoints[number] is None:
            return self.record.damaged.get(number, "the manifest cannot be read")
        return self.record.damaged.get(number)

    def condition(self, number: int) -> str:
        if self.damage(number):
            return "damaged"
        return "rejected" if number in self.record.rejected else "good"

    @cached_property
    def good(self) -> list[int]:
        return [number for number in self.checkpoints if self.condition(number) == "good"]

    def is_live(self, group: Group) -> bool:
        """Whether the group's run may still commit it."""
        return self.exists and group.run == self.record.run and self.record.finished is None

    def number_of(self, upload: str) -> int | None:
        return next((n for n, each in self.summaries.items() if each.upload == upload), None)


def recorded(state: JobState, record: Record) -> JobState:
    return evolve(state, record=record, known=True, unreadable=None)


def without(state: JobState, numbers: Iterable[int]) -> JobState:
    gone = set(numbers)
    return evolve(state, checkpoints={n: s for n, s in state.checkpoints.items() if n not in gone})


def check_readable(state: JobState) -> None:
    if state.unreadable:
        raise Damaged(
            f"the record of {state.job} cannot be read ({state.unreadable}); "
            "the admin can mend it with `ckptserver check --repair`"
        )


def check_exists(state: JobState, number: int | None = None) -> None:
    check_readable(state)
    if not state.exists:
        raise NotFound(f"{state.job} has no checkpoint: the server has no such job")
    if number is not None and number not in state.checkpoints:
        raise NotFound(f"{state.job} has no checkpoint {number}; `ckpt ls` shows those it has")


def check_unfinished(state: JobState) -> None:
    if state.record.finished is not None:
        raise Finished(f"{state.job} has finished; `ckpt start --reopen` runs it again")


def check_current(state: JobState, run: int | None) -> None:
    check_readable(state)
    current = state.record.run
    if run is None or run == current:
        return
    if run > current:
        raise Invalid(f"run {run} of {state.job} was never started; check --run and CKPT_RUN")
    cause = "the job was removed" if state.record.tombstone else f"run {current} has replaced it"
    raise Superseded(f"run {run} of {state.job} must stop: {cause}")


def writing_run(state: JobState, run: int | None) -> int:
    """The run that an upload belongs to, if it may write at all."""
    check_current(state, run)
    check_unfinished(state)
    return state.record.run
