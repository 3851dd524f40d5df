"""Blocking work, in lanes that do not wait for each other."""

import time
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, Self, TypeVar, TypeVarTuple

import trio
from attrs import define

from ..model.errors import CheckpointError, failure, server_failure
from ..system.stalls import Stopwatch

T = TypeVar("T")
Args = TypeVarTuple("Args")

_SLICE_SECONDS = 0.05
_OVERDUE_SECONDS = 1.0
_LOOK_SECONDS = 0.1
_MOST_EXTRA_THREADS = 2048


class Lane:
    """Once begun, a piece of work runs to its end: cancellation waits for it.

    Work that takes long may be stuck for good, so the lane grows to let other work past it.
    """

    def __init__(self, threads: int) -> None:
        self.stopwatch = Stopwatch()
        """Its keys are the tasks that wait for the work."""
        self._threads = threads
        self._limiter = trio.CapacityLimiter(threads)
        self._growing = False

    async def run(self, work: Callable[[*Args], T], *args: *Args) -> T:
        task = trio.lowlevel.current_task()

        def timed() -> T:
            with self.stopwatch.timing(task):
                return work(*args)

        if not self._growing:
            self._growing = True
            trio.lowlevel.spawn_system_task(self._grow_while_busy)
        try:
            return await trio.to_thread.run_sync(
                timed, limiter=self._limiter, thread_name="ckpt-disk"
            )
        except OSError as error:
            raise server_failure(error) from error
        except RuntimeError as error:
            if "can't start new thread" not in str(error):
                raise
            raise failure("busy", "the server is out of threads; try again") from None

    async def _grow_while_busy(self) -> None:
        while self._growing:
            await trio.sleep(_LOOK_SECONDS)
            # More than one for one, since those that wait are likely to get stuck in their turn.
            extra = 3 * len(self.stopwatch.overdue(_OVERDUE_SECONDS))
            self._limiter.total_tokens = self._threads + min(extra, _MOST_EXTRA_THREADS)
            self._growing = bool(self._limiter.borrowed_tokens)

    async def run_surely(self, work: Callable[[*Args], None], *args: *Args) -> None:
        """For clearing up: runs even when cancelled, and here if no thread is to be had."""
        began = False

        def noted() -> None:
            nonlocal began
            began = True
            work(*args)

        with trio.CancelScope(shield=True):
            try:
                await self.run(noted)
            except CheckpointError:
                if began:
                    raise
                work(*args)

    def batches(self, items: Iterator[T], weigh: Callable[[T], int], limit: int) -> "Batches[T]":
        return Batches(self, items, weigh, limit)


class Lanes(NamedTuple):
    control: Lane
    """For requests that write a few small files."""
    bulk: Lane
    """For the disk work of stores."""
    background: Lane
    """For requests whose work grows with the spool."""
    reading: Lane
    """For requests that only read a few small files, and so work on a frozen disk."""
    restoring: Lane
    """For the disk work of restores."""


@define
class Batches(Generic[T]):
    """A blocking iterator's items, in batches that are neither heavy nor slow to come.

    A class, since an async generator that is left early would need an owner to close it.
    """

    _lane: Lane
    _items: Iterator[T]
    _weigh: Callable[[T], int]
    _limit: int
    _ended: bool = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[T]:
        if self._ended or not (batch := await self._lane.run(self._take)):
            raise StopAsyncIteration
        return batch

    def _take(self) -> list[T]:
        batch, weight, until = [], 0, time.monotonic() + _SLICE_SECONDS
        for item in self._items:
            batch.append(item)
            weight += self._weigh(item)
            if weight >= self._limit or time.monotonic() >= until:
                return batch
        self._ended = True
        return batch
