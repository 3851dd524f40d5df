"""Bringing to an end the processes that still run when the program's first one has ended."""

import math
import time
from collections.abc import Callable, Iterator

from ...config.units import format_time
from ..options import RunOptions
from ..signals import AFTER_TERM, Signals
from ..workdir.folder import Folder
from .child import RESTART_STATUS, WHOLE, Child
from .tree import Process
from .writes import Writes, reads_a_pipe

# How long they may go on after a good exit, unless --deadline is longer.
_WAIT_SECONDS = 30.0
# Those that do nothing for so long merely linger. One that seems to be saving may pause for longer.
_IDLE_SECONDS = 1.0
_PAUSE_SECONDS = 10.0
_SILENT_SECONDS = 0.5
_LOOK_SECONDS = 0.1

Serve = Callable[[Callable[[], bool], float], bool]
"""Serves the program until the condition holds, or until that moment."""


class Leftovers:
    def __init__(
        self, child: Child, folder: Folder, options: RunOptions, signals: Signals, serve: Serve
    ) -> None:
        self._child = child
        self._options = options
        self._signals = signals
        self._serve = serve
        self._program = options.command[0]
        self._alive: list[Process] = []
        self._writes = Writes(folder, options.append_only)
        self._survivors: set[int] = set()
        """Those that have had the evict signal, and handle it."""
        self._has_waited = False

    def wait(self) -> None:
        """After a good exit, let them finish their writing. A warning ends the wait."""
        began, told = time.monotonic(), False
        self._has_waited, is_idle = True, False
        most = max(_WAIT_SECONDS, self._options.deadline or 0)
        for now in self._looks(began + most):
            if self._signals.first is not None:
                return
            wrote = self._writes.changed_within(math.inf)
            if is_idle := self._is_idle(_PAUSE_SECONDS if wrote else _IDLE_SECONDS):
                break
            if not told and now > began + _SILENT_SECONDS:
                told = True
                self._options.tell(
                    f"{self._program} has exited, but has left {self._names} running; waiting "
                    f"for up to {format_time(most)}, in case that still writes"
                )
        if self._alive:
            is_routine = is_idle and self._child.poll() == RESTART_STATUS
            (self._options.tell if is_routine else self._options.warn)(
                f"stopping {self._names}, still running {format_time(time.monotonic() - began)} "
                f"after {self._program} exited; have it wait for what it starts, or stop that"
            )

    def stop(self) -> None:
        """Give each the evict signal, and wait for what they save.

        Orphans get it first, since a launcher passes it on and a trainer needs its workers to save.
        """
        options, child, evict = self._options, self._child, self._options.stop_signal
        began, span = time.monotonic(), self._signals.left
        if span is None:
            span = AFTER_TERM if options.deadline is None else options.deadline
        sent: set[int] = set()
        if not child.before_signal:
            child.note_members()
        in_group = child.has_had(evict)
        everywhere = in_group and self._signals.first == evict  # as a scheduler sends it
        for now in self._looks(began + span):
            late, pids = now > began + span / 3, {each.pid for each in self._alive}
            self._note_helpers_children()
            if self._said_whole and all(self._is_deaf(each, sent, pids) for each in self._alive):
                return
            for each in self._alive:
                had = each.pid in sent or (in_group and each.group == child.group)
                if not had and self._is_due(each, each.parent not in pids, late, everywhere):
                    if not sent:
                        options.tell(f"{self._program} has ended; what it left gets {evict.name}")
                    sent |= child.deliver(each, evict, self._alive)
                if (had or everywhere or each.pid in sent) and each.handles(evict):
                    self._survivors.add(each.pid)
            # Whatever merely lingers must leave time for the store.
            if self._said_whole and (self._is_idle(_PAUSE_SECONDS) or now > began + span * 2 / 3):
                break
        if self._alive:
            options.warn(
                f"{self._names} had not stopped in time, and is killed; check that it stops on "
                f"{evict.name} (--evict-signal), or allow more with --deadline"
            )

    def _is_deaf(self, process: Process, sent: set[int], pids: set[int]) -> bool:
        """Whether it is part of a helper that has had the signal, and will not answer it."""
        pid = process.pid
        may_save = process.handles(self._options.stop_signal) or pid in self._survivors
        is_told = pid in sent or (process.parent in pids and pid in self._child.before_signal)
        return is_told and not may_save

    def _note_helpers_children(self) -> None:
        """What an older process starts is no answer to a signal that it does not handle."""
        if self._said_whole:
            old, evict = self._child.before_signal, self._options.stop_signal
            helpers = {each.pid for each in self._alive if not each.handles(evict)} & old
            old.update(each.pid for each in self._alive if each.parent in helpers)

    def _is_due(self, process: Process, is_orphan: bool, late: bool, everywhere: bool) -> bool:
        # What has started since the warning may be part of a save, as `ckpt commit` is.
        is_old = process.pid in self._child.before_signal
        handles = process.handles(self._options.stop_signal)
        is_first = is_orphan and not (everywhere or reads_a_pipe(process))
        if is_first and (not self._said_whole or (is_old and handles)):
            return True
        if handles:
            return late and (is_old or is_orphan)
        if is_old and self._said_whole and is_orphan and not self._has_waited:
            # The program knew of the eviction when it called the folder whole.
            return not reads_a_pipe(process) or self._is_idle(_IDLE_SECONDS)
        # The signal will kill it, so it must have stopped writing.
        is_idle = self._is_idle(_IDLE_SECONDS if is_old else _PAUSE_SECONDS)
        return is_idle and (self._said_whole or (late and is_old))

    @property
    def _said_whole(self) -> bool:
        return self._child.poll() in WHOLE or RESTART_STATUS in self._child.orphans.values()

    @property
    def has_saved(self) -> bool:
        """Whether an orphan has saved and exited, as a program does whose wrapper has died.

        Helpers exit 0 too, so that counts only as an answer to the signal, with a file written,
        and only if no other orphan was killed: that one may have been the program.
        """
        orphans = self._child.orphans
        failed = any(0 < each < 128 and each != RESTART_STATUS for each in orphans.values())
        return not failed and (
            RESTART_STATUS in orphans.values() or (self.answered and not self.killed)
        )

    @property
    def answered(self) -> bool:
        """Whether an orphan has exited 0 at the signal, with a file written."""
        exited = any(self._child.orphans.get(pid) == 0 for pid in self._survivors)
        return exited and bool(self._writes.changed_within(math.inf))

    @property
    def killed(self) -> list[int]:
        """The orphans that have died of a signal, and the processes that are about to."""
        dead = [pid for pid, status in self._child.orphans.items() if not 0 <= status < 128]
        return dead + [each.pid for each in self._alive]

    def torn(self) -> list[bytes]:
        """The files whose writers may have been killed."""
        lately = _PAUSE_SECONDS if self._signals.first is None else _IDLE_SECONDS
        held = {path for pid in self.killed for path in self._writes.held.get(pid, ())}
        return sorted(held | (self._writes.changed_within(lately) if self._alive else set()))

    def _is_idle(self, seconds: float) -> bool:
        return not self._writes.has_open and time.monotonic() > self._writes.active_at + seconds

    @property
    def _names(self) -> str:
        return ", ".join(sorted({each.name for each in self._alive})[:5])

    def _looks(self, until: float) -> Iterator[float]:
        """The time of each look at the processes and the folder, while any are left."""
        while True:
            began = time.monotonic()
            self._alive = self._child.members()
            if self._alive or self._writes.has_looked:
                self._writes.look(self._alive)
            now = time.monotonic()
            if not self._alive or now >= min(until, self._signals.ends):
                return
            yield now
            # A large folder is looked at less often.
            self._serve(self._child.reap, min(until, now + max(_LOOK_SECONDS, 3 * (now - began))))
