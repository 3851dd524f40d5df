"""One start of the program: shielding it, asking it to save, and stopping it at an eviction."""

import math
import os
import signal
import time
from collections.abc import Mapping
from functools import partial

from ...config.units import format_time
from ...model.errors import CheckpointError
from ..asking import ways
from ..asking.asker import Asker
from ..asking.eviction import save_and_stop
from ..folderless import OwnStores
from ..processes.child import Child
from ..processes.launchers import Restraint
from ..processes.leftovers import Serve
from ..processes.shield import Shield
from ..progress import JobProgress
from ..signals import Signals
from ..store_queue import StoreQueue
from ..workdir.folder import Folder
from ..workdir.watching.watches import Watches
from .ending import Ending, see_out

# How long a signal to all processes of a job may take to reach them all.
_SPREAD_SECONDS = 0.25
_RESTRAINT_SECONDS = 0.05


class Supervisor:
    """The loop behind `serve` must call `tend`, and `saved` for each save that it finds."""

    def __init__(
        self,
        progress: JobProgress,
        folder: Folder,
        signals: Signals,
        queue: StoreQueue,
        watcher: Watches | None,
        serve: Serve,
    ) -> None:
        self._progress, self._options, self._saves = progress, progress.options, progress.saves
        self._folder = folder
        self._signals = signals
        self._queue = queue
        self._watcher = watcher
        self._serve = serve
        self._asker: Asker | None = None
        self._restraint: Restraint | None = None

    def start(self, env: Mapping[str, str], fatal_warnings: tuple[int, ...]) -> Child:
        options, where = self._options, self._options.cwd or os.fsdecode(self._folder.path)
        self._shield = shield = Shield(options, self._signals.warnings, fatal_warnings)
        env = shield.environment({**env, "PWD": where}, where)
        self.child = Child(shield.command(where), where, env, shield.actions, shield.blocked)
        if way := ways.chosen(self.child, options, self._folder.path):
            self._asker = Asker(way, options, self._is_saving)
        return self.child

    def run(self) -> Ending:
        try:
            if self._supervise():
                return Ending(None, warned=True)
            asked = self._asker is not None and self._asker.may_have_stopped_it
            self._asker = None
            ending = see_out(self.child, self._folder, self._options, self._signals, self._serve)
        except CheckpointError:
            self.child.terminate()
            raise
        if self._restraint is not None and self._restraint.was_aborted:
            self._options.warn(
                "the scheduler's TERM has reached mpirun, so its ranks could save but not end; "
                "give mpirun itself to `ckpt run`, and no script around it"
            )
        return ending._replace(asked=asked and not ending.warned)

    def _supervise(self) -> bool:
        """Until its first process ends. Returns whether it was stopped after a last save."""
        child, options, signals = self.child, self._options, self._signals
        program, evict = options.command[0], options.stop_signal

        def ended() -> bool:
            return child.poll() is not None

        self._serve(lambda: ended() or signals.first is not None, math.inf)
        if signals.first is None:
            return False
        self._restraint = Restraint(child.members(), partial(child.has_had, signal.SIGTERM))
        if ended():
            return False
        left = format_time(signals.left or 0)
        what = "is asked to save" if self._asker else f"gets {evict.name}"
        options.tell(
            f"got {signals.first.name}; {program} {what}, and has {left} to stop and be stored"
        )
        child.note_members()
        if self._asker:
            self._look_for_own_stores(self._asker)
        if signals.first == (options.save_signal if self._asker else evict):
            self._serve(ended, signals.first_at + min(_SPREAD_SECONDS, (signals.left or 0) / 4))
        if self._asker:
            return save_and_stop(
                child, self._asker, options, signals, self._serve, self._settle, self._watcher
            )
        if (watcher := self._watcher) and watcher.is_saving:
            # A save that is cut short, or whose writer dies with the close, is lost.
            until = time.monotonic() + (signals.left or 0) / 3
            self._serve(
                lambda: ended() or not watcher.is_saving or watcher.saved_at > signals.first_at,
                until,
            )
        child.signal_once(evict)
        if child.hurried:
            options.warn(
                f"{child.hurried} could not be made to pass {evict.name} on, and kills its ranks "
                "within seconds; have them save on USR1, and add --evict-signal USR1"
            )
        if not self._serve(ended, math.inf):
            self._options.warn(
                f"{program} had not stopped by the deadline, and is killed; check that it "
                f"stops on {evict.name} (--evict-signal) and that a wrapper script passes that on, "
                "or allow more with --deadline"
            )
        return False

    def _settle(self) -> bool:
        """Whether the last save is stored, or only waits for the server, and was the last."""
        self._serve(lambda: self._queue.tried, math.inf)
        return not ((self._queue.idle and self._saves.error) or self._is_saving())

    def _is_saving(self) -> bool:
        return bool(self._watcher and self._watcher.is_saving)

    def saved(self, began_at: float = math.inf) -> None:
        if self._asker:
            self._asker.answered(began_at)

    def _look_for_own_stores(self, asker: Asker) -> None:
        """Also before a request, or an older store would pass for its answer."""
        progress = self._progress
        if isinstance(progress, OwnStores) and progress.has_stored_more() and asker.asked_at:
            self.saved()

    def tend(self) -> float:
        """Do what is due. Returns when more will be."""
        if self.child.is_paused:
            return math.inf
        self._shield.sweep(self.child.members, self._signals)
        moments = [self._shield.sweep_at]
        if self._restraint:
            self._restraint.look(passes_on_term=not self._options.asks)
            moments.append(time.monotonic() + _RESTRAINT_SECONDS)
        if asker := self._asker:
            answers = asker.answers
            if asker.asked_at or asker.is_due:
                self._look_for_own_stores(asker)
            asker.serve(store_is_busy=not self._queue.tried)
            self._saves.unanswered = asker.cause() if asker.is_waiting else None
            moments.append(asker.wake_at if asker.answers == answers else 0)
        return min(moments)
