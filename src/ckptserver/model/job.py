"""A job's state, and every transition of it.

Each transition is a pure function from one state to the next, or raises. A storage applies it
under the job's lock and makes the difference durable, so the rules of a job live only here.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

from attrs import evolve, field, frozen

from .blocks import digest_of
from .errors import Damaged, Finished, Invalid, NotFound, Superseded, failure
from .limits import KEYS_REMEMBERED, MAX_PINS
from .names import Job, plural
from .parts import Group, Part
from .summary import Summary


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


def _recorded(state: JobState, record: Record) -> JobState:
    return evolve(state, record=record, known=True, unreadable=None)


def _without(state: JobState, numbers: Iterable[int]) -> JobState:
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


def _check_unfinished(state: JobState) -> None:
    if state.record.finished is not None:
        raise Finished(f"{state.job} has finished; `ckpt start --reopen` runs it again")


def _check_current(state: JobState, run: int | None) -> None:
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
    _check_current(state, run)
    _check_unfinished(state)
    return state.record.run


def choose(state: JobState, number: int | None = None, label: str | None = None) -> int:
    """The checkpoint to restore. A rejected one is given only to who asks for its number."""
    check_exists(state, number)
    matching = [
        candidate
        for candidate, summary in state.checkpoints.items()
        # An unreadable manifest might hold the label, so it rules out "none".
        if number in (None, candidate) and (summary is None or label in (None, summary.label))
    ]
    if not matching:
        wanted = f" labelled {label}" if label else ""
        raise NotFound(f"{state.job} has no checkpoint{wanted}")
    acceptable = ("good",) if number is None else ("good", "rejected")
    for candidate in reversed(matching):
        if state.condition(candidate) in acceptable:
            return candidate
    causes = "; ".join(describe_unusable(state, candidate) for candidate in matching[-3:])
    raise Damaged(
        f"{state.job} has no usable checkpoint{'' if number is None else f' {number}'} ({causes}); "
        "see `ckpt ls`, or start over with `ckpt rm`"
    )


def _pinned(state: JobState, name: str) -> int:
    check_exists(state)
    if name not in state.pins:
        known = f"its pins are {', '.join(sorted(state.pins))}" if state.pins else "it has no pins"
        raise NotFound(f"{state.job} has no checkpoint pinned as {name}; {known}")
    return state.pins[name]


def choose_pinned(state: JobState, name: str) -> int:
    """No other checkpoint will do in its place, and one that is lost is never "none"."""
    number = _pinned(state, name)
    if number not in state.checkpoints:
        problem = f"checkpoint {number} has gone from the server's disk"
    elif state.condition(number) == "good":
        return number
    else:
        problem = describe_unusable(state, number)
    raise Damaged(
        f"the pin {name} of {state.job} cannot be used, since {problem}; "
        "see `ckpt ls`, and name a checkpoint with --number or move the pin"
    )


def check_part(state: JobState, number: int, part: Part | None) -> None:
    """Never NotFound, which a rank would take as leave to start from zero."""
    parts, which = state.summaries[number].parts, f"checkpoint {number} of {state.job}"
    if parts is None:
        if part is not None:
            raise Invalid(f"{which} was not stored in parts; leave out --part")
    elif part is None or part.rank >= parts or part.of not in (None, parts):
        count = "" if part is None or part.of in (None, parts) else f", not {part.of}"
        raise Invalid(
            f"{which} has {plural(parts, 'part')}{count}; name one with --part 0 to {parts - 1}"
            + ", or get them all with --part all" * (part is None)
        )


def check_no_fall_back(state: JobState, chosen: int, label: str | None) -> None:
    """Other ranks may have a newer checkpoint already, unless the run's start passed it over."""
    record = state.record
    for number, summary in state.checkpoints.items():
        if number <= chosen or number in record.rejected:
            continue
        if summary is not None and label not in (None, summary.label):
            continue
        older_than_run = summary is None or summary.run < record.run
        if not (older_than_run and number > (record.resume_from or number)):
            raise Damaged(
                f"{describe_unusable(state, number)}, and a part of {state.job} never falls back "
                f"by itself; start a new run, or give every rank --number {chosen}"
            )


def describe_unusable(state: JobState, number: int) -> str:
    damage = state.damage(number)
    return f"checkpoint {number} is " + (f"damaged: {damage}" if damage else "rejected")


def _contents(summaries: Mapping[int, Summary]) -> dict[int, str]:
    """Equal for checkpoints that hold the same. The first release stored no digest for that."""
    whole = [each for each in summaries.values() if each.parts is None]
    by_lines = {each.entries_digest: each.content or each.entries_digest for each in whole}
    return {
        number: each.content or by_lines.get(each.entries_digest, each.upload)
        for number, each in summaries.items()
    }


def _worth_keeping(numbers: list[int], contents: Mapping[int, str], keep: int) -> list[int]:
    """The newest of each content, and only then those that repeat one."""
    newest = {contents[number]: number for number in numbers}
    return sorted(numbers, key=lambda n: (newest[contents[n]] != n, -n))[:keep]


def _exempt(state: JobState) -> set[int]:
    return {*state.pins.values(), *(n for n, each in state.summaries.items() if each.retain)}


def surplus(state: JobState, keep: int) -> list[int]:
    """What pruning takes. An empty or a repeated checkpoint never pushes out a different one.

    `keep` good checkpoints with data stay, and up to as many empty ones between and after them.
    One that is unusable stays until `keep` newer ones have replaced it. One that is pinned or
    retained stays in any case, and is not counted.
    """
    if len(state.checkpoints) <= keep:
        return []
    summaries = state.summaries
    contents = _contents(summaries)
    retained = _exempt(state)
    counted = [number for number in state.good if number not in retained]
    full = _worth_keeping([n for n in counted if summaries[n].bytes], contents, keep)
    since = min(full, default=0) if len(full) == keep else 0
    empty = [n for n in counted if n > since and not summaries[n].bytes]
    kept = {*retained, *full, *_worth_keeping(empty, contents, keep)}

    def is_replaced(number: int) -> bool:
        newer = [contents[each] for each in full if each > number]
        return len(newer) == keep and (len(set(newer)) == keep or contents.get(number) in newer)

    good = set(counted)
    return [n for n in state.checkpoints if n not in kept and (n in good or is_replaced(n))]


def surplus_of_next(state: JobState, keep: int, pins: Collection[str]) -> list[int]:
    """What the next commit of new data prunes at least, if it takes these pins."""
    return surplus(_unpinned(state, pins), keep if pins else keep - 1)


def _retaining(state: JobState, retention: Retention) -> JobState:
    return evolve(state, record=evolve(state.record, retention=retention))


def _unpinned(state: JobState, names: Collection[str]) -> JobState:
    pins = {name: number for name, number in state.pins.items() if name not in names}
    return _retaining(state, evolve(state.record.retention, pins=pins))


def check_room_for_pins(state: JobState, names: Iterable[str]) -> None:
    if (count := len({*state.pins, *names})) > MAX_PINS:
        raise failure(
            "limit",
            f"{state.job} would have {count} pins, and the limit is {MAX_PINS}; "
            "move one that it has, or take one off with `ckpt unpin`",
        )


def _with_pins(state: JobState, names: Collection[str], number: int) -> JobState:
    check_room_for_pins(state, names)
    pins = {**state.pins, **dict.fromkeys(names, number)}
    return _retaining(state, evolve(state.record.retention, pins=pins))


def set_keep(state: JobState, keep: int | None, usual: int) -> JobState:
    """With no `keep`, the job keeps the count that it has."""
    if keep is None:
        return state
    return _retaining(state, evolve(state.record.retention, keep=keep, keeps_more=keep > usual))


def pinning(*request: object) -> str:
    """What a request to pin or unpin is remembered by, so that a repeat of it does no more."""
    return digest_of(repr(request).encode()).hex()


def _noting(state: JobState, request: str, number: int, now: float) -> JobState:
    pinnings = dict([*state.record.pinnings.items(), (request, number)][-KEYS_REMEMBERED:])
    return _recorded(state, evolve(state.record, pinnings=pinnings, changed=now))


def pin(
    state: JobState, name: str, number: int | None, run: int | None, request: str, now: float
) -> JobState:
    """It prunes nothing, so a pin that was moved by mistake can be moved back."""
    if request in state.record.pinnings:
        return state
    _check_current(state, run)
    number = choose(state, number)
    return _noting(_with_pins(state, [name], number), request, number, now)


def unpin(state: JobState, name: str, run: int | None, request: str, now: float) -> JobState:
    if request in state.record.pinnings:
        return state
    _check_current(state, run)
    return _noting(_unpinned(state, [name]), request, _pinned(state, name), now)


def check_unpinned(state: JobState, numbers: Iterable[int]) -> None:
    for number in numbers:
        if names := state.pins_on(number):
            raise Invalid(
                f"checkpoint {number} of {state.job} is pinned as {', '.join(names)}; "
                "to remove it, first use `ckpt unpin`"
            )


def start(
    state: JobState, key: str, reopen: bool, now: float, after: int | None = None
) -> JobState:
    check_readable(state)
    record = state.record
    if not reopen:
        _check_unfinished(state)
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
    return _recorded(state, started)


def revive(state: JobState, now: float) -> JobState:
    """Make the job exist, as the first write to it does."""
    if state.exists:
        return state
    return _recorded(state, evolve(state.record, tombstone=None, changed=now))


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
    state = set_keep(_with_pins(state, summary.pins, number), summary.keep, keep)
    keep = state.keep(keep)
    doomed = surplus(state, keep)
    if spare_labels:
        summaries, exempt = state.summaries, _exempt(state)
        newest = [n for n in state.good if n not in exempt][-keep:]
        labels = {None, *(summaries[n].label for n in newest if n not in doomed)}
        doomed = [n for n in doomed if n not in newest or summaries[n].label in labels]
    return _without(state, doomed)


def finish(state: JobState, run: int | None, now: float) -> JobState:
    _check_current(state, run)
    if state.record.finished is None:
        state = _recorded(state, evolve(state.record, finished=now, tombstone=None, changed=now))
    # The results are the newest checkpoint. If that is pinned, no older one takes its place.
    doomed = surplus(_unpinned(state, state.pins), 1)
    return _without(state, set(doomed).difference(state.pins.values()))


def reject(state: JobState, number: int, undo: bool, now: float) -> JobState:
    check_exists(state, number)
    rejected = state.record.rejected - {number} if undo else state.record.rejected | {number}
    return _recorded(state, evolve(state.record, rejected=rejected, changed=now))


def set_damage(state: JobState, number: int, damage: str | None) -> JobState:
    """Mark a checkpoint, or clear its mark. One that has gone meanwhile needs neither."""
    if state.unreadable or number not in state.checkpoints:
        return state
    damaged = {n: why for n, why in state.record.damaged.items() if n != number}
    if damage is not None:
        damaged[number] = damage
    return _recorded(state, evolve(state.record, damaged=damaged))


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
    return _without(_recorded(state, record), numbers)


def forget(state: JobState, removed_before: float) -> JobState:
    """Drop a tombstone that has stood its time."""
    tombstone = state.record.tombstone
    if tombstone is None or tombstone > removed_before or state.checkpoints:
        return state
    return JobState(state.job)
