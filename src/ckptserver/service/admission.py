"""Which transfers run now.

When many jobs share a link fairly, all finish late, and under a deadline all die together. So a
few hold a slot at a time and the rest queue. Four rules keep that from doing harm:

- The earliest deadline goes first. Without deadlines, owners take turns.
- A transfer that waits on a slow peer gives up its slot and goes on beside the others. It queues
  again when it speeds up.
- A transfer that is idle between frames gives up its slot, and takes it back from a later one.
- A transfer that has had a while gives way to one that is far smaller or more urgent, or whose
  owner holds fewer slots. It keeps its place, so it is the next to go on.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable
from enum import IntEnum, auto

import trio

from ..model.blocks import BLOCK_SIZE
from .transfer.record import Transfer

TICK_SECONDS = 0.05
_WINDOW_SECONDS = 0.2
_SLOW_BYTES_PER_SECOND = 1 << 20
_QUANTUM_SECONDS = 0.5
_FAR_SMALLER = 8
# After this long an owner goes ahead of one who has had a turn meanwhile, deadlines or not.
_STARVED_SECONDS = 10.0
# Idle transfers show one slot at a time, so behind a longer queue each must show sooner.
_SHORT_QUEUE = 32
_LEAST_PATIENCE_SECONDS = 0.01
# Each slow transfer may hold a block of memory.
_MAX_SLOW = 1024
_MAX_SLOW_PER_OWNER = 256


class _State(IntEnum):
    QUEUED = auto()
    RUNNING = auto()
    SLOW = auto()
    IDLE = auto()
    ENDED = auto()


class Turn:
    """One transfer's place. Whoever entered it must `leave`."""

    def __init__(
        self,
        queue: "Admission",
        transfer: Transfer,
        deadline: float,
        order: int,
        held_up: Callable[[], bool],
    ) -> None:
        self.held_up = held_up
        self.transfer = transfer
        self.owner = transfer.job.owner
        self.deadline = deadline
        self.order = self.ticket = order
        self.state = _State.QUEUED
        self.since = self.window_start = 0.0
        self.window_bytes = 0
        self.stalled = self.has_rested = False
        self.granted = trio.Event()
        self._queue = queue

    @property
    def queued(self) -> bool:
        return self.state is _State.QUEUED

    @property
    def idle(self) -> bool:
        return self.state is _State.IDLE

    @property
    def running(self) -> bool:
        return self.state is _State.RUNNING

    @property
    def waiting(self) -> bool:
        """Whether it must `wait` before it moves more. Any thread may ask."""
        return self.state is _State.QUEUED or self.state is _State.IDLE

    @property
    def remaining(self) -> float:
        expected, settled = self.transfer.expected, self.transfer.settled
        if expected is not None:
            return expected - settled
        # A stream that outlasts the guess will likely go on for as long again.
        return max(self.transfer.likely_size - settled, settled, BLOCK_SIZE)

    def position(self) -> int:
        return self._queue.position(self)

    async def wait(self) -> None:
        """Call between blocks. Returns at once unless the transfer is queued, or was idle."""
        if self.idle:
            self._queue.wake(self)
        while self.queued:
            await self.granted.wait()

    def rest(self) -> None:
        self._queue.rest(self)

    def leave(self) -> None:
        self._queue.leave(self)


class _OwnerQueue:
    def __init__(self, now: float, order: int) -> None:
        # Entries of turns that have left the queue stay until they reach the top.
        self.heap: list[tuple[float, int, int, Turn]] = []
        self.waiting_since, self.waiting_order = now, order

    def head(self) -> Turn | None:
        while self.heap and not self.heap[0][-1].queued:
            heapq.heappop(self.heap)
        return self.heap[0][-1] if self.heap else None


class Admission:
    """The slots of one direction. Someone must call `tick` while it is `busy`."""

    def __init__(self, slots: int, on_wait: Callable[[float], None]) -> None:
        self.queued: set[Turn] = set()
        self.running: set[Turn] = set()
        self.slow: set[Turn] = set()
        self.idle: set[Turn] = set()
        self._groups = {
            _State.QUEUED: self.queued,
            _State.RUNNING: self.running,
            _State.SLOW: self.slow,
            _State.IDLE: self.idle,
        }
        self._slots = slots
        self._on_wait = on_wait
        self._owners: dict[str, _OwnerQueue] = {}
        # An entry is stale once its turn has left the queue, and stays until it reaches the top.
        self._by_size: list[tuple[float, int, int, Turn]] = []
        self._counter = itertools.count()
        self._served_at: dict[str, int] = {}
        self._ended_bytes = 0
        self._positions: dict[Turn, int] = {}
        self._positions_expire = -math.inf

    @property
    def busy(self) -> bool:
        return bool(self.queued or self.running or self.slow)

    @property
    def active(self) -> int:
        return len(self.running) + len(self.slow) + len(self.idle)

    @property
    def patience(self) -> float:
        """How long a transfer may be silent between frames, and not count as idle."""
        crowding = max(len(self.queued) / _SHORT_QUEUE, 1)
        return max(_WINDOW_SECONDS / crowding, _LEAST_PATIENCE_SECONDS)

    @property
    def moved(self) -> int:
        """Grows for as long as the queue is being served."""
        return self._ended_bytes + sum(turn.transfer.settled for turn in self.running)

    def enter(
        self,
        transfer: Transfer,
        deadline: float | None,
        held_up: Callable[[], bool] | None = None,
        idle: bool = False,
    ) -> Turn:
        """`held_up` tells whether it waits on something of its own, by default its peer.

        An `idle` one joins the queue only when it first waits.
        """
        due = math.inf if deadline is None else trio.current_time() + deadline
        turn = Turn(self, transfer, due, next(self._counter), held_up or transfer.waiting_for_peer)
        if idle:
            self._move(turn, _State.IDLE)
        else:
            self.wake(turn)
        return turn

    def rest(self, turn: Turn) -> None:
        turn.has_rested = True
        self._step_out(turn, _State.IDLE)

    def wake(self, turn: Turn) -> None:
        self._enqueue(turn)
        self._fill()

    def leave(self, turn: Turn) -> None:
        self._step_out(turn, _State.ENDED)

    def _step_out(self, turn: Turn, state: _State) -> None:
        if turn.state is state:
            return
        if turn.state is _State.RUNNING:
            self._ended_bytes += turn.transfer.settled + 1
        self._move(turn, state)
        self._fill()
        if not self.busy:
            self._served_at.clear()
            self._owners.clear()
            self._by_size.clear()
            self._positions.clear()

    def position(self, turn: Turn) -> int:
        """About how many are ahead, plus one."""
        if trio.current_time() >= self._positions_expire:
            ranked = sorted(self.queued, key=lambda each: (each.deadline, each.order))
            self._positions = {each: index + 1 for index, each in enumerate(ranked)}
            self._positions_expire = trio.current_time() + 0.5
        return self._positions.get(turn, len(self.queued))

    def tick(self) -> None:
        now = trio.current_time()
        for turn in (*self.running, *self.slow):
            if (elapsed := now - turn.window_start) < _WINDOW_SECONDS:
                continue
            rate = (turn.transfer.activity - turn.window_bytes) / elapsed
            turn.window_start, turn.window_bytes = now, turn.transfer.activity
            if turn.state is _State.SLOW:
                if rate >= 2 * _SLOW_BYTES_PER_SECOND:
                    self._enqueue(turn)
            else:
                turn.stalled = rate < _SLOW_BYTES_PER_SECOND and turn.held_up()
                if turn.stalled and self._may_run_slowly(turn.owner):
                    self._move(turn, _State.SLOW)
        self._fill()
        self._give_way(now)

    def _may_run_slowly(self, owner: str) -> bool:
        own = sum(each.owner == owner for each in self.slow)
        return len(self.slow) < _MAX_SLOW and own < _MAX_SLOW_PER_OWNER

    def _move(self, turn: Turn, state: _State) -> None:
        self._groups.get(turn.state, set()).discard(turn)
        self._groups.get(state, set()).add(turn)
        turn.state, turn.since = state, trio.current_time()
        turn.window_start, turn.window_bytes = turn.since, turn.transfer.activity

    def _enqueue(self, turn: Turn) -> None:
        self._move(turn, _State.QUEUED)
        turn.granted = trio.Event()
        queue = self._owners.setdefault(turn.owner, _OwnerQueue(turn.since, next(self._counter)))
        heapq.heappush(queue.heap, (turn.deadline, turn.order, next(self._counter), turn))
        if len(self._by_size) > 2 * len(self.queued):
            self._by_size = [entry for entry in self._by_size if _is_current(entry)]
            heapq.heapify(self._by_size)
        turn.ticket = next(self._counter)
        heapq.heappush(self._by_size, (turn.remaining, turn.order, turn.ticket, turn))

    def _smallest(self) -> Turn:
        while not _is_current(self._by_size[0]):
            heapq.heappop(self._by_size)
        return self._by_size[0][-1]

    def _grant(self, turn: Turn) -> None:
        now = trio.current_time()
        self._on_wait(now - turn.since)
        turn.transfer.waited += now - turn.since
        turn.has_rested = turn.stalled = False
        self._move(turn, _State.RUNNING)
        queue = self._owners[turn.owner]
        self._served_at[turn.owner] = queue.waiting_order = next(self._counter)
        queue.waiting_since = now
        turn.granted.set()

    def _next(self) -> Turn:
        held = Counter(turn.owner for turn in self.running)
        ranked = []
        for owner, queue in list(self._owners.items()):
            if (head := queue.head()) is None:
                del self._owners[owner]
                continue
            served_at = self._served_at.get(owner, -1)
            ranked.append((head.deadline, held[owner], served_at, head.order, head))
        first = min(ranked)[-1]
        starved_before = trio.current_time() - _STARVED_SECONDS

        def is_passed_over(owner: str) -> bool:
            queue = self._owners[owner]
            served_meanwhile = self._served_at.get(first.owner, -1) > queue.waiting_order
            return served_meanwhile and not held[owner] and queue.waiting_since <= starved_before

        starved = [
            each for each in ranked if each[-1] is not first and is_passed_over(each[-1].owner)
        ]
        return min(starved)[-1] if starved else first

    def _fill(self) -> None:
        while self.queued and len(self.running) < self._slots:
            self._grant(self._next())

    def _give_way(self, now: float) -> None:
        seasoned = [turn for turn in self.running if now - turn.since >= _QUANTUM_SECONDS]
        if not self.queued or not seasoned:
            return
        held = Counter(turn.owner for turn in self.running)
        seasoned.sort(key=lambda turn: (turn.deadline, turn.remaining), reverse=True)
        for waiter in (self._next(), self._smallest()):
            for holder in seasoned:
                if _should_give_way(holder, waiter, held):
                    self._enqueue(holder)
                    self._grant(waiter)
                    return


def _is_current(entry: tuple[float, int, int, Turn]) -> bool:
    _, _, ticket, turn = entry
    return turn.queued and turn.ticket == ticket


def _should_give_way(holder: Turn, waiter: Turn, held: Counter[str]) -> bool:
    far_smaller = waiter.remaining * _FAR_SMALLER < holder.remaining
    # An owner who holds slots already may not take another owner's last one.
    leaves_none = waiter.owner != holder.owner and held[holder.owner] == 1 <= held[waiter.owner]
    more_urgent = waiter.deadline < holder.deadline and not leaves_none
    fairer = held[waiter.owner] + 1 < held[holder.owner] and waiter.deadline <= holder.deadline
    in_the_way = holder.stalled and waiter.owner != holder.owner
    was_ahead = (waiter.deadline, waiter.order) < (holder.deadline, holder.order)
    takes_back = waiter.has_rested and was_ahead and not leaves_none
    return far_smaller or more_urgent or fairer or in_the_way or takes_back
