"""One writing of a watched file, from its first change to the verdict on its close."""

import signal
from collections.abc import Iterable

from ....notes import Doubt
from ....processes.child import WHOLE
from ..taken import Taken
from .roster import Process
from .sample import Growth, Sample

# How long a writer must outlive its close. Python and Fortran close their files as they fail.
SETTLE_SECONDS = 1.0
SETTLE_SHRUNK_SECONDS = 3.0
# Time spent waiting for a processor does not count, up to this multiple.
_SLOWEST = 3
_CRASHES = {-signal.SIGKILL, -signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGXFSZ}


class Writing:
    def __init__(self, path: bytes, now: float) -> None:
        self.path = path
        self.began = self.written_at = self.closed_at = now
        self.holders: dict[Process, bytes] = {}
        """Those that were seen with the file open, each with its `child_faults` then."""
        self.bystanders: set[Process] = set()
        self.is_emptied = False
        """Whether it has been closed empty, and waits for its content."""
        self.is_left_open = False
        """Whether saves have stopped waiting for its close."""
        self.sample: Sample | None = None
        """As it was closed."""
        self.earlier_sizes: list[int] = []
        self.continues: list[Writing] = []
        """The writings that this one has only added to."""
        self.sequel: Growth | None = None
        """What the next writing has done to the file."""
        self.doubt = Doubt.NONE
        self.copy: Taken | None = None
        self.cycle = 0
        self.is_good = False
        self.culprit: Process | None = None
        self.is_excused = False
        """Whether the program has called the folder whole since it was spoiled."""
        self._is_seen = False
        self._waited: dict[Process, float] = {}

    def add_holder(self, process: Process) -> None:
        process.has_written = True
        if process not in self.holders:
            process.poll()
            self.holders[process] = process.child_faults

    def close(self, sample: Sample, now: float, cycle: int) -> None:
        self.sample, self.closed_at, self.cycle = sample, now, cycle
        for each in self.bystanders | self.holders.keys():
            each.poll()
            if not each.has_ended:
                self._waited[each] = each.seconds_waited()
        # A shell holds the file for a command, which may have come and gone between two looks.
        self._is_seen = any(each.child_faults == then for each, then in self.holders.items())
        self.doubt = max(self.doubt, Doubt.NONE if self._is_seen else Doubt.UNSEEN)

    @property
    def size(self) -> int:
        return self.sample.size if self.sample else 0

    @property
    def has_shrunk(self) -> bool:
        return bool(self.earlier_sizes) and self.size < self.earlier_sizes[-1]

    @property
    def settle_seconds(self) -> float:
        return SETTLE_SHRUNK_SECONDS if self.has_shrunk else SETTLE_SECONDS

    @property
    def is_judged(self) -> bool:
        return self.is_good or self.culprit is not None

    def poll(self) -> None:
        for each in self.holders.keys() | self.bystanders:
            each.poll()

    def judge(self, now: float, cycle: int) -> None:
        """A writer that has gone on to two more saves has outlived this one, however quickly."""
        suspects = self.holders.keys() | self.bystanders
        ended = sorted((e for e in suspects if e.has_ended), key=lambda e: e not in self.holders)
        culprits = (*filter(self._spoils, ended), *(each.culprit for each in self.continues))
        self.culprit = next(filter(None, culprits), None)
        if self.culprit is None and all(each.is_good for each in self.continues):
            alive = [e for e in (self.holders if self._is_seen else suspects) if not e.has_ended]
            self.is_good = all(e.is_running for e in alive if e in self.holders or e.status) and (
                cycle > self.cycle + 2 or self._have_outlived(alive, now - self.closed_at)
            )
        if self.is_judged:
            self.bystanders, self._waited, self.continues = set(), {}, []

    def _have_outlived(self, alive: Iterable[Process], seconds: float) -> bool:
        needed = self.settle_seconds
        waits = (each.seconds_waited() - self._waited.get(each, 0) for each in alive)
        return seconds >= needed and seconds >= min(
            needed + max(waits, default=0), _SLOWEST * needed
        )

    def _spoils(self, ended: Process) -> bool:
        status = ended.status
        if status in WHOLE:
            return False
        if ended in self.holders:
            return True
        if not self._is_seen and (ended.has_written or ended.is_child or status in _CRASHES):
            return True  # it may well have been the writer
        if status is None or status == -signal.SIGPIPE:
            return False
        if self._is_seen and status < 0 and all(each.has_ended for each in self.holders):
            return True  # a script, perhaps cut off between two commands of one save
        if self._is_seen and status > 0:
            return False
        # It may have fed the writer. But many scripts run a command that fails at every save.
        self.doubt = max(self.doubt, Doubt.UNSEEN)
        return self.has_shrunk or not (self._is_seen or ended.is_routine)
