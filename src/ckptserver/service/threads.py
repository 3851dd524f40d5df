"""Blocking work, in lanes that do not wait for each other."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeVar, TypeVarTuple

import trio
from attrs import define
from trio.lowlevel import (
    Abort,
    TrioToken,
    checkpoint_if_cancelled,
    current_task,
    current_trio_token,
    reschedule,
    spawn_system_task,
    start_thread_soon,
    wait_task_rescheduled,
)

from ..model.errors import CheckpointError, failure, server_failure
from ..system.stalls import Stopwatch

T = TypeVar("T")
Args = TypeVarTuple("Args")

_SLICE_SECONDS = 0.05
_OVERDUE_SECONDS = 1.0
_LOOK_SECONDS = 0.1
_MOST_EXTRA_THREADS = 2048


class _Work:
    __slots__ = ("call", "error", "result", "task")

    def __init__(self, call: Callable[[], Any]) -> None:
        self.call, self.task = call, current_task()
        self.result: Any = None
        self.error: BaseException | None = None


class Lane:
    """Once begun, a piece of work runs to its end: cancellation waits for it.

    A thread that is done takes the next piece, without sleeping or asking the event loop. Work
    that takes long may be stuck for good, so the lane grows to let other work past it.
    """

    def __init__(self, threads: int) -> None:
        self.stopwatch = Stopwatch()
        """Its keys are the tasks that wait for the work."""
        self.busy = 0
        """How many threads are at work."""
        self._threads = self._limit = threads
        self._waiting: OrderedDict[_Work, None] = OrderedDict()
        self._lock = threading.Lock()
        self._growing = False

    @property
    def has_room(self) -> bool:
        """Whether work would begin at once, and without a thread beyond the usual number."""
        return self.busy < self._threads

    async def run(self, work: Callable[[*Args], T], *args: *Args) -> T:
        await checkpoint_if_cancelled()
        piece = _Work(partial(work, *args))
        with self._lock:
            if self.busy < self._limit:
                self._add_thread()
            elif not self._growing:
                self._growing = True
                spawn_system_task(self._grow_while_crowded)
            self._waiting[piece] = None
        await wait_task_rescheduled(partial(self._withdraw, piece))
        if (error := piece.error) is None:
            result: T = piece.result
            return result
        piece.error = None  # its traceback leads back to the piece
        if isinstance(error, OSError):
            raise server_failure(error) from error
        raise error

    def _withdraw(self, piece: _Work, _: object) -> Abort:
        with self._lock:
            if piece not in self._waiting:
                return Abort.FAILED
            del self._waiting[piece]
            return Abort.SUCCEEDED

    def _add_thread(self) -> None:
        """Under the lock."""
        try:
            start_thread_soon(partial(self._work, current_trio_token()), lambda _: None)
        except RuntimeError:
            raise failure("busy", "the server is out of threads; try again") from None
        self.busy += 1

    def _work(self, loop: TrioToken) -> None:
        piece = self._next()
        while piece is not None:
            try:
                with self.stopwatch.timing(piece.task):
                    piece.result = piece.call()
            except BaseException as error:
                piece.error = error
            # In this order, a task that comes straight back finds this thread free.
            done, piece = piece.task, self._next()
            loop.run_sync_soon(reschedule, done)

    def _next(self) -> _Work | None:
        with self._lock:
            if self._waiting and self.busy <= self._limit:
                return self._waiting.popitem(last=False)[0]
            self.busy -= 1
            return None

    async def _grow_while_crowded(self) -> None:
        while self._growing:
            await trio.sleep(_LOOK_SECONDS)
            # More than one for one, since those that wait are likely to get stuck in their turn.
            extra = 3 * len(self.stopwatch.overdue(_OVERDUE_SECONDS))
            with self._lock, suppress(CheckpointError):
                self._limit = self._threads + min(extra, _MOST_EXTRA_THREADS)
                self._growing = bool(self._waiting or extra)
                for _ in range(min(self._limit - self.busy, len(self._waiting))):
                    self._add_thread()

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
