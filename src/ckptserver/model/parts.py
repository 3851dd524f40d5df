"""Which part of a checkpoint is meant, and the groups in which parts wait for each other."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, groupby, takewhile
from typing import NamedTuple

from .blocks import digest_of
from .errors import Invalid, failure
from .limits import MAX_PARTS

PartName = int | str | tuple[int, int]

JOINING_ADVICE = "check that every rank is running, with the same job, label, count and servers"
_SPANS_SHOWN = 12


class Part(NamedTuple):
    rank: int
    of: int | None
    """The count of parts. A store must give it, and a restore may."""


def check_part(rank: int | None, of: int | None) -> Part | None:
    if rank is None and of is not None:
        raise failure("protocol", "the field 'part' is missing")
    if of is not None and of > MAX_PARTS:
        raise failure("limit", f"the checkpoint has {of} parts, and the limit is {MAX_PARTS}")
    if of is not None and (rank or 0) >= of:
        raise Invalid(f"there is no part {rank} of {of}: parts count from 0")
    return None if rank is None else Part(rank, of)


def parse_part(name: PartName) -> Part:
    """From `I`, `"I"`, `"I/N"` or `(I, N)`."""
    texts = [*map(repr, name)] if isinstance(name, tuple) else str(name).split("/")
    digits = all(text.isascii() and text.isdigit() and len(text) < 19 for text in texts)
    if not digits or not 1 <= len(texts) <= 2:
        raise Invalid(f"{name!r} is not a part; write it like 0/4 for the first of four")
    return Part(int(texts[0]), int(texts[1]) if texts[1:] else None)


def check_storable(part: Part, label: str | None) -> None:
    if part.of is None:
        raise Invalid(f"a store needs the count of parts too; write --part {part.rank}/N")
    if label is None:
        raise Invalid("a part needs a --label that all ranks share and that is unique to the step")


class Group(NamedTuple):
    """A checkpoint that has no number yet: the parts of one step, or one whole upload."""

    name: str
    run: int
    label: str | None
    parts: int | None
    since: float
    id: str = ""
    """Tells it from earlier groups of its name, where a storage needs that."""


def group_name(run: int, label: str | None, parts: int | None) -> str:
    """Parts join on these."""
    return digest_of(f"{run}/{parts}/{label}".encode()).hex()


def named(groups: Iterable[Group], name: str) -> Group | None:
    return next((each for each in groups if each.name == name), None)


def overtaken(groups: Iterable[Group], group: Group) -> list[Group]:
    """The steps that began before this one. Once it is whole, every rank has passed them."""
    earlier = takewhile(lambda each: each.name != group.name, groups)
    return [each for each in earlier if each.parts and group.parts and each.run == group.run]


def least_promising(steps: Mapping[Group, Collection[int]]) -> Group:
    """Which step to give up, of these with their ranks, in the order in which they began.

    The rank with the most steps gives way, or one that lags would push out the very steps that it
    is about to complete. Given three, the first stays too, since the others reach it soonest.
    """
    steps = {each: ranks or [-1] for each, ranks in steps.items()}  # unknown ranks count as one
    [(leader, _)] = Counter(chain.from_iterable(steps.values())).most_common(1)
    own = [each for each, ranks in steps.items() if leader in ranks]
    return own[len(own) > 2]


def show_ranks(ranks: Sequence[int]) -> str:
    """As in "parts 1, 4-7". They are in ascending order."""
    spans = [[rank for _, rank in span] for _, span in groupby(enumerate(ranks), _offset)]
    shown = [f"{span[0]}-{span[-1]}" if span[1:] else f"{span[0]}" for span in spans[:_SPANS_SHOWN]]
    more = sum(map(len, spans[_SPANS_SHOWN:]))
    return f"part{'s' * (len(ranks) > 1)} {', '.join(shown)}" + f" and {more:,} more" * bool(more)


def _offset(placed: tuple[int, int]) -> int:
    return placed[1] - placed[0]
