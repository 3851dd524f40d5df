"""What all operations share."""

from collections.abc import Callable, Iterator

import trio

from ..config.settings import Settings
from ..model import job as rules
from ..model.errors import CheckpointError, Damaged
from ..model.job import JobState
from ..model.names import Job
from ..storage.interface import Storage, Transition, Upload
from ..system.disk.buffers import BufferPool
from .admission import TICK_SECONDS, Admission, Turn
from .pending import PendingUploads, StoreResult
from .recent import Recent
from .reporting.metrics import Metrics
from .reporting.recorder import Recorder
from .space import SpaceAccounts
from .threads import Lane
from .transfer.record import RESTORE, STORE, Transfer


class Context:
    def __init__(
        self,
        settings: Settings,
        storage: Storage,
        pool: BufferPool,
        append_to_log: Callable[[str], None],
        read_log: Callable[[], Iterator[str]],
    ) -> None:
        self.settings = settings
        self.storage = storage
        self.pool = pool
        self.read_log = read_log
        """The TransferLog's latest lines, newest first."""
        self.metrics = Metrics()
        self.recorder = Recorder(storage, self.metrics, append_to_log)
        self.aside: PendingUploads = PendingUploads(
            storage, settings.keep, lambda job: self.ledger.refresh(job)
        )
        self.ledger = SpaceAccounts(storage, settings, self.aside.stored_bytes)
        self.control = Lane(16)
        """For requests that read or write a few small files."""
        self.bulk = Lane(8 + 2 * (settings.max_stores + settings.max_restores))
        """For the disk work of transfers."""
        self.background = Lane(4)
        """For work that grows with the spool."""
        self.transfers: set[Transfer] = set()
        self.admission = {
            STORE: self._admission(STORE, settings.max_stores),
            RESTORE: self._admission(RESTORE, settings.max_restores),
        }
        self.metrics.reserved_bytes.set_function(lambda: self.ledger.outstanding)
        self.commits: Recent[tuple[Job, str], StoreResult] = Recent(4096)
        """The answers for repeated commits, which pruning may take out of the job's state."""
        self.unreachable_bases: Recent[tuple[Job, int], bool] = Recent(4096)
        """Checkpoints that could not be read for a delta, and are not offered for one again."""
        self.outage: Callable[[], str | None] = lambda: None
        """Why a storage elsewhere cannot be reached."""
        self._entered = trio.Event()
        self._unwritten_damage: dict[tuple[Job, int], str] = {}

    def _admission(self, direction: str, slots: int) -> Admission:
        metrics = self.metrics
        queue = Admission(slots, metrics.queue_wait.labels(direction).observe)
        metrics.active.labels(direction).set_function(lambda: len(queue.running) + len(queue.slow))
        metrics.slow.labels(direction).set_function(lambda: len(queue.slow))
        metrics.queued.labels(direction).set_function(lambda: len(queue.queued))
        return queue

    def enter_queue(self, transfer: Transfer, deadline: float | None) -> Turn:
        self._entered.set()
        return self.admission[transfer.direction].enter(transfer, deadline)

    async def tend_queues(self) -> None:
        while True:
            await self._entered.wait()
            await trio.sleep(TICK_SECONDS)
            for queue in self.admission.values():
                queue.tick()
            if not any(queue.busy for queue in self.admission.values()):
                self._entered = trio.Event()

    def update(self, job: Job, transition: Transition, upload: Upload | None = None) -> JobState:
        """Blocking. Every change of a job goes through here, or through `aside`."""
        state = self.storage.update(job, lambda old: transition(self._marked(old)), upload)
        with self.recorder.tolerating("dropping the parts of an earlier run"):
            self.aside.tidy(state)
        self.ledger.refresh(job)
        return state

    def change(self, job: Job, transition: Transition) -> tuple[JobState, JobState]:
        """Like `update`, and gives the state before as well."""
        seen: list[JobState] = []

        def watched(state: JobState) -> JobState:
            seen.append(state)
            return transition(state)

        after = self.update(job, watched)
        return seen[-1], after

    def found_damage(self, job: Job, number: int, damage: Damaged) -> None:
        """Blocking. Like `set_damage`, and holds for `load` even if the mark cannot be written."""
        with self.recorder.tolerating("marking a checkpoint as damaged"):
            try:
                self.set_damage(job, number, str(damage))
            except (OSError, CheckpointError):
                self._unwritten_damage[job, number] = str(damage)
                raise

    def load(self, job: Job) -> JobState:
        """Blocking. A disk that has turned read-only must still let a restore fall back."""
        return self._marked(self.storage.load(job))

    def _marked(self, state: JobState) -> JobState:
        for number in state.checkpoints if self._unwritten_damage else ():
            if damage := self._unwritten_damage.get((state.job, number)):
                state = rules.set_damage(state, number, damage)
        return state

    def set_damage(self, job: Job, number: int, damage: str | None) -> None:
        """Blocking. Mark a checkpoint as damaged, or clear its mark."""
        self._unwritten_damage.pop((job, number), None)
        before, after = self.change(job, lambda state: rules.set_damage(state, number, damage))
        if number in after.record.damaged and number not in before.record.damaged:
            self.metrics.damage.inc()
            self.recorder.event(job, "damage", {"number": number, "detail": damage})
