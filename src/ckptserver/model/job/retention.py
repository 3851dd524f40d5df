"""Which checkpoints stay: the count to keep, and the pins."""

from collections.abc import Collection, Iterable, Mapping

from attrs import evolve

from ..blocks import digest_of
from ..errors import Invalid, failure
from ..limits import KEYS_REMEMBERED, MAX_PINS
from ..summary import Summary
from .choosing import (
    choose,
    pinned_number,
)
from .state import (
    JobState,
    Retention,
    check_current,
    recorded,
)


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


def exempt_numbers(state: JobState) -> set[int]:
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
    retained = exempt_numbers(state)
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
    return surplus(unpinned(state, pins), keep if pins else keep - 1)


def _retaining(state: JobState, retention: Retention) -> JobState:
    return evolve(state, record=evolve(state.record, retention=retention))


def unpinned(state: JobState, names: Collection[str]) -> JobState:
    pins = {name: number for name, number in state.pins.items() if name not in names}
    return _retaining(state, evolve(state.record.retention, pins=pins))


def check_room_for_pins(state: JobState, names: Iterable[str]) -> None:
    if (count := len({*state.pins, *names})) > MAX_PINS:
        raise failure(
            "limit",
            f"{state.job} would have {count} pins, and the limit is {MAX_PINS}; "
            "move one that it has, or take one off with `ckpt unpin`",
        )


def with_pins(state: JobState, names: Collection[str], number: int) -> JobState:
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
    return recorded(state, evolve(state.record, pinnings=pinnings, changed=now))


def pin(
    state: JobState, name: str, number: int | None, run: int | None, request: str, now: float
) -> JobState:
    """It prunes nothing, so a pin that was moved by mistake can be moved back."""
    if request in state.record.pinnings:
        return state
    check_current(state, run)
    number = choose(state, number)
    return _noting(with_pins(state, [name], number), request, number, now)


def unpin(state: JobState, name: str, run: int | None, request: str, now: float) -> JobState:
    if request in state.record.pinnings:
        return state
    check_current(state, run)
    return _noting(unpinned(state, [name]), request, pinned_number(state, name), now)


def check_unpinned(state: JobState, numbers: Iterable[int]) -> None:
    for number in numbers:
        if names := state.pins_on(number):
            raise Invalid(
                f"checkpoint {number} of {state.job} is pinned as {', '.join(names)}; "
                "to remove it, first use `ckpt unpin`"
            )
