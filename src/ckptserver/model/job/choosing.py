"""Which checkpoint a restore gets."""

from ..errors import Damaged, Invalid, NotFound
from ..names import plural
from ..parts import Part
from .state import (
    JobState,
    check_exists,
)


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


def pinned_number(state: JobState, name: str) -> int:
    check_exists(state)
    if name not in state.pins:
        known = f"its pins are {', '.join(sorted(state.pins))}" if state.pins else "it has no pins"
        raise NotFound(f"{state.job} has no checkpoint pinned as {name}; {known}")
    return state.pins[name]


def choose_pinned(state: JobState, name: str) -> int:
    """No other checkpoint will do in its place, and one that is lost is never "none"."""
    number = pinned_number(state, name)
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
