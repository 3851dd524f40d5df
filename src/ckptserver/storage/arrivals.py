"""What a pending group has so far, and the checkpoint that its parts make together."""

import time
from collections.abc import Sequence

from attrs import define, field

from ..model.blocks import digest_of
from ..model.parts import Group
from ..model.summary import Summary
from .usage import FOLDER_COST, NOTHING, Usage, checkpoint_overhead, checkpoint_usage

_GROUP_FOLDERS = Usage(0, 2 * FOLDER_COST)


def lean(summary: Summary) -> Summary:
    """Thousands of parts' metadata would fill the memory, and the storage has it."""
    # `parts` would count the estimate for a part of the first release that many times.
    overhead = checkpoint_usage(summary._replace(parts=None)).overhead
    return summary._replace(job="", label=None, meta={}, platform={}, require={}, overhead=overhead)


@define(eq=False)
class Arrivals:
    """It keeps running totals, so that the thousandth part costs no more than the first.

    One thread at a time may add to it, and any may read it meanwhile.
    """

    group: Group
    members: dict[int, Summary] = field(factory=dict)
    """By rank. Parts are lean."""
    unread: set[int] = field(factory=set)
    """Further ranks that are there. Each counts as the smallest, lest a quota refuse in error."""
    changed: float = 0.0
    bytes: int = 0
    """Of the members, holes included."""
    _usage: Usage = NOTHING
    _least: Usage | None = None

    def __len__(self) -> int:
        return len(self.members) + len(self.unread)

    def add(self, rank: int, summary: Summary) -> None:
        summary, replaced = lean(summary) if self.group.parts else summary, self.members.get(rank)
        self.members[rank] = summary
        self.unread.discard(rank)
        self._usage += (usage := checkpoint_usage(summary))
        self._least = min(self._least or usage, usage, key=lambda each: each.total)
        self.bytes += summary.bytes
        if replaced:
            self._usage -= checkpoint_usage(replaced)
            self.bytes -= replaced.bytes
        self.changed = max(self.changed, summary.time)

    @property
    def usage(self) -> Usage:
        if (least := self._least) is None:
            return NOTHING
        unread = len(self.unread)
        return _GROUP_FOLDERS + self._usage + Usage(least.data * unread, least.overhead * unread)

    @property
    def ranks(self) -> list[int]:
        return [*self.members, *self.unread]

    def missing(self) -> list[int]:
        ranks = range(self.group.parts or 1)
        return [rank for rank in ranks if rank not in self.members and rank not in self.unread]


def join(first: Summary, parts: Sequence[Summary], last: str) -> Summary:
    """The summary above lean `parts`. `first` is all of part 0's, and `last` an upload id."""
    contents = " ".join(each.content or each.upload for each in parts)
    overhead = _GROUP_FOLDERS.overhead + checkpoint_overhead(0)
    return first._replace(
        upload=last,
        time=time.time(),
        files=sum(each.files for each in parts),
        bytes=sum(each.bytes for each in parts),
        stored_bytes=sum(each.stored_bytes for each in parts),
        overhead=overhead + sum(each.overhead or 0 for each in parts),
        entries_bytes=0,
        entries_digest=digest_of(b"").hex(),
        content=digest_of(contents.encode()).hex(),
        pins=tuple(sorted({name for each in parts for name in each.pins})),
        keep=max((each.keep for each in parts if each.keep), default=None),
    )
