"""Disk work that runs in order on a thread of its own, beside the network."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ...model.blocks import BLOCK_SIZE
from ...model.errors import failure
from .buffers import BufferPool

_BATCH_WEIGHT = 4 * BLOCK_SIZE
_WINDOW_WEIGHT = 12 * BLOCK_SIZE
# What a step counts for at least, which bounds the number of waiting steps.
_LEAST_WEIGHT = 4096
_LINGER_SECONDS = 0.2


class _Step(NamedTuple):
    work: Callable[[], object]
    weight: int
    covers: int
    buffer: memoryview | None


class WriteQueue:
    """Steps run in batches, each followed by `flush`; then their buffers go back to the pool.

    The thread starts once a block's worth waits, and ends when idle. So a small transfer costs no
    thread, and a stalled one holds none. After a step fails, the later ones are dropped.
    """

    def __init__(
        self, pool: BufferPool, flush: Callable[[], None], on_batch: Callable[[], None]
    ) -> None:
        self.done = 0
        """The sum of `covers` over the steps that have been flushed."""
        self._pool = pool
        self._flush = flush
        self._on_batch = on_batch
        self._steps: deque[_Step] = deque()
        self._weight = 0
        self._unstarted = 0
        self._error: BaseException | None = None
        # Not `with self._changed`, which is Python code: a Ctrl-C inside it leaves the lock held.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._running = False
        self._ending = False

    @property
    def full(self) -> bool:
        return self._weight >= _WINDOW_WEIGHT

    @property
    def weight(self) -> int:
        """The memory that the waiting steps hold."""
        return self._weight

    @property
    def running(self) -> bool:
        """Whether its thread is at work."""
        return self._running

    @property
    def failed(self) -> bool:
        return self._error is not None

    def put(
        self,
        work: Callable[[], object],
        weight: int = 0,
        covers: int = 0,
        buffer: memoryview | None = None,
    ) -> None:
        """`weight` is the memory that the step holds, `covers` the file bytes that it settles."""
        weight = max(weight, _LEAST_WEIGHT)
        with self._lock:
            self._steps.append(_Step(work, weight, covers, buffer))
            self._weight += weight
            if self._running:
                self._changed.notify_all()
            else:
                self._unstarted += max(weight, covers)
                if self._unstarted >= BLOCK_SIZE:
                    self._start()
        self.check()

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def wait_for_room(self) -> None:
        with self._lock:
            self._changed.wait_for(lambda: not (self.full and self._running))

    def drain(self) -> None:
        """Block until every step has run, on this thread if none was started."""
        with self._lock:
            self._ending = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._running)
            self._ending, self._unstarted = False, 0
        while batch := self._take_batch():
            self._run(batch)
        self.check()

    def _start(self) -> None:
        try:
            threading.Thread(target=self._work, name="ckpt-writer", daemon=True).start()
        except RuntimeError:
            raise failure("busy", "no thread can be started for the disk; try again") from None
        self._running, self._unstarted = True, 0

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._steps and not self._ending:
                    self._changed.wait(_LINGER_SECONDS)
                if not (batch := self._take_batch()):
                    self._running = False
                    self._changed.notify_all()
                    return
            self._run(batch)
            self._on_batch()

    def _take_batch(self) -> list[_Step]:
        batch, weight = [], 0
        while self._steps and weight < _BATCH_WEIGHT:
            batch.append(step := self._steps.popleft())
            weight += max(step.weight, step.covers)
        return batch

    def _run(self, batch: list[_Step]) -> None:
        if self._error is None:
            try:
                for step in batch:
                    step.work()
                self._flush()
                self.done += sum(step.covers for step in batch)
            except BaseException as error:
                self._error = error
        for step in batch:
            if step.buffer is not None:
                self._pool.give(step.buffer)
        with self._lock:
            self._weight -= sum(step.weight for step in batch)
            self._changed.notify_all()
