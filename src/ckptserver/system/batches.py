"""Many small calls, any of which may never return. A thread for each would cost more than they."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from .stalls import within

A = TypeVar("A")
T = TypeVar("T")

_LARGEST = 64


def each_within(
    seconds: float, work: Callable[[A], T], items: Sequence[A], stuck: Callable[[A], T]
) -> Iterator[T]:
    """In order, with what `stuck` gives in place of each call that takes too long.

    The batches begin small, for a caller who needs only the first few.
    """

    def run(batch: Sequence[A], into: list[T]) -> None:
        for item in batch:
            into.append(work(item))

    done = 0
    while batch := items[done : done + min(done + 1, _LARGEST)]:
        results: list[T] = []
        with suppress(TimeoutError):
            within(seconds, partial(run, batch, results))
        # A call that others had left little time for leads the next batch.
        ready = results.copy() or [stuck(batch[0])]
        done += len(ready)
        yield from ready
