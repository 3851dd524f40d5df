"""Which part of a checkpoint is meant."""

from typing import NamedTuple

from .errors import Invalid, failure
from .limits import MAX_PARTS

PartName = int | str | tuple[int, int]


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
