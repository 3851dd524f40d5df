"""Reading many ranges of a file in one pass, each straight into its place."""

import os
from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

from ...model.blocks import BLOCK_SIZE, block_count
from ...model.errors import Invalid
from ...model.tree import Entry
from ..results import CheckpointInfo
from .checkpoint import Checkpoint
from .receiver import BlockRun, add_block


class Range(NamedTuple):
    start: int
    end: int
    place: AbstractContextManager[memoryview]
    """Entered when the first byte has come, and left after the last."""


class RangeReader(Checkpoint):
    @property
    def info(self) -> CheckpointInfo:
        return self._held().info

    def entries(self, part: int | None) -> list[Entry]:
        """Folders and links too."""
        with self._lock, self._receiving():
            return self._held().entries if part is None else self._held().entries_of(part)

    def entry(self, name: str, part: int) -> Entry:
        return self._entry(name, part)

    def read(self, name: str, part: int, ranges: Iterable[Range]) -> None:
        """Only the blocks that the ranges touch are fetched, and each once. None may be empty."""
        entry, receiver = self._entry(name, part), self._held()
        waiting, wanted = deque(sorted(ranges, key=lambda each: each.start)), deque[BlockRun]()
        for start, end, _ in waiting:
            if end > entry.size:
                raise Invalid(f"{os.fsdecode(entry.path)} has no bytes from {start} to {end}")
            first = max(start // BLOCK_SIZE, wanted[-1].end if wanted else 0)
            for index in range(first, block_count(end)):
                add_block(wanted, entry, index)
        filling: dict[ExitStack, tuple[Range, memoryview]] = {}

        def deliver(_: Entry, index: int, block: memoryview) -> None:
            low, high = index * BLOCK_SIZE, index * BLOCK_SIZE + len(block)
            while waiting and waiting[0].start < high:
                stack, each = ExitStack(), waiting.popleft()
                filling[stack] = each, stack.enter_context(each.place)
            for stack, ((start, end, _place), target) in [*filling.items()]:
                first, last = max(start, low), min(end, high)
                target[first - start : last - start] = block[first - low : last - low]
                if last == end:
                    del filling[stack]
                    stack.close()
            self._pool.give(block)
            receiver.call.policy.advance(len(block))

        with self._receiving():
            receiver.fetch(wanted, self._pool, deliver, part)
