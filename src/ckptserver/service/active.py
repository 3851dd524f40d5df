"""The transfers that are under way, each with its place in the queue of its direction."""

from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager

import trio

from ..config.settings import Settings
from ..model.fields import Fields
from ..model.names import Job
from .admission import TICK_SECONDS, Admission, Turn
from .reporting.metrics import Metrics
from .reporting.recorder import Recorder
from .threads import Lanes
from .transfer.oversight import Oversight
from .transfer.record import RESTORE, STORE, Ended, Transfer

_STUCK_READ_SECONDS = 3.0


def _queue(direction: str, slots: int, metrics: Metrics) -> Admission:
    queue = Admission(slots, metrics.queue_wait.labels(direction).observe)
    metrics.active.labels(direction).set_function(lambda: queue.active)
    metrics.slow.labels(direction).set_function(lambda: queue.active - len(queue.running))
    metrics.queued.labels(direction).set_function(lambda: len(queue.queued))
    return queue


class ActiveTransfers:
    def __init__(
        self, settings: Settings, metrics: Metrics, recorder: Recorder, lanes: Lanes
    ) -> None:
        self._recorder = recorder
        self._lanes = lanes
        self._queues = {
            STORE: _queue(STORE, settings.max_stores, metrics),
            RESTORE: _queue(RESTORE, settings.max_restores, metrics),
        }
        self._turns: dict[Transfer, Turn | None] = {}
        self._jobs: Counter[Job] = Counter()
        self._entered = trio.Event()
        self.oversight = Oversight(self._standing)

    def __len__(self) -> int:
        return len(self._turns)

    def in_use(self, job: Job) -> bool:
        """May be called from any thread."""
        return job in self._jobs

    @asynccontextmanager
    async def tracking(self, transfer: Transfer) -> AsyncIterator[ExitStack]:
        """However the block ends, the transfer is on record once, and has let go of the stack.

        Closing the stack blocks. Whoever is on a thread when the transfer ends may do it there.
        If someone cancels the transfer, the block is cancelled, and this raises.
        """
        held = ExitStack()
        held.callback(self._recorder.transfer, transfer)
        self._turns[transfer] = None
        self._jobs[job := transfer.job] += 1
        scope = self.oversight.watch(transfer)
        try:
            with scope:
                yield held
            if scope.cancelled_caught and transfer.cancelled_by:
                raise transfer.cancellation(transfer.cancelled_by)
        except BaseException as error:
            transfer.end(error)
            if transfer.cancelled_by and isinstance(error, Ended):
                raise transfer.cancellation(transfer.cancelled_by) from None
            raise
        finally:
            transfer.end(Ended("aborted"))  # unless it has succeeded
            self.release_slot(transfer)
            if not transfer.closed:
                lane = self._lanes.bulk if transfer.direction == STORE else self._lanes.restoring
                await lane.run_surely(held.close)
            self.oversight.forget(transfer, scope)
            self._turns.pop(transfer, None)
            self._jobs[job] -= 1
            if not self._jobs[job]:
                del self._jobs[job]

    def enter(self, transfer: Transfer) -> Turn:
        """Take a place. It is idle until the transfer first waits for its turn."""
        queue, held_up = self._queues[transfer.direction], self._held_up(transfer)
        turn = self._turns[transfer] = queue.enter(transfer, transfer.deadline, held_up, idle=True)
        return turn

    async def wait_for_turn(self, transfer: Transfer) -> None:
        """The first call joins the queue. Call again between blocks, as a slot can be lost."""
        turn = self._turns[transfer] or self.enter(transfer)
        if turn.idle:
            self._entered.set()
            self._queues[transfer.direction].wake(turn)
            if turn.queued and not turn.has_rested:
                transfer.notify()
        await turn.wait()

    def patience(self, transfer: Transfer) -> float:
        """How long its client may be silent between two frames before it should `rest`."""
        turn = self._turns[transfer]
        return 0 if turn is None or turn.idle else self._queues[transfer.direction].patience

    def rest(self, transfer: Transfer) -> None:
        """It holds no buffer, and so needs no slot until it next waits for its turn."""
        if turn := self._turns[transfer]:
            turn.rest()

    def _held_up(self, transfer: Transfer) -> Callable[[], bool]:
        """A restore whose file hangs gives up its slot too. Stores would only fill the memory."""
        task, seconds = trio.lowlevel.current_task(), self._lanes.restoring.stopwatch.seconds
        return lambda: transfer.waiting_for_peer() or seconds(task) > _STUCK_READ_SECONDS

    def release_slot(self, transfer: Transfer) -> None:
        if turn := self._turns.get(transfer):
            turn.leave()

    def place_in_queue(self, transfer: Transfer) -> Fields | None:
        if (turn := self._turns.get(transfer)) is None or not turn.queued:
            return None
        return {"position": turn.position(), "served": self._queues[transfer.direction].moved}

    def _standing(self, transfer: Transfer) -> tuple[str, int | None]:
        if (turn := self._turns.get(transfer)) is None:
            # A checkpoint that is held open takes no turn until it is read.
            return "starting" if transfer.direction == STORE else "idle", None
        if turn.queued:
            return "queued", turn.position()
        if turn.idle and transfer.waiting_for_peer():
            return "idle", None
        # A small store does all its work without a slot, and any other leaves its slot to commit.
        queue = self._queues[transfer.direction]
        has_slot = turn in queue.running or turn in queue.slow
        has_all = not turn.idle or transfer.settled == transfer.expected
        ends = transfer.committing or (transfer.direction == STORE and has_all and not has_slot)
        return "committing" if ends else "moving", None

    def counts(self) -> Fields:
        counts = {}
        for direction, queue in self._queues.items():
            counts[f"{direction}s_active"] = queue.active
            counts[f"{direction}s_queued"] = len(queue.queued)
        return counts

    async def tend_queues(self) -> None:
        while True:
            await self._entered.wait()
            await trio.sleep(TICK_SECONDS)
            for queue in self._queues.values():
                queue.tick()
            self.oversight.sample()
            if not any(queue.busy for queue in self._queues.values()):
                self._entered = trio.Event()
