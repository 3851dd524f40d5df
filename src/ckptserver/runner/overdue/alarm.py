"""When a checkpoint is overdue, and who is told. It has a thread, since any other may hang."""

import math
import threading
import time
from contextlib import closing, suppress
from itertools import pairwise

from ...client.operations import Operations
from ...client.results import RunInfo
from ...config.units import format_time
from ...model.errors import CheckpointError, Unavailable
from ...model.runs.progress import OVER, OVERDUE_REPEAT_SECONDS, UNCHANGED
from ...protocol.requests import History, Overdue
from ..progress import JobProgress
from ..workdir.folder import Folder
from . import causes
from .activity import Activity
from .causes import Cause

_SHORTEST_TICK, _LONGEST_TICK = 0.02, 10.0
_SERVER_TIMEOUT = 2.0
# A longer gap between two ticks means that the scheduler had suspended the job.
_SUSPENSION = 30.0
_GAPS_OF_THE_PACE = 4


class _Wait:
    """The time from one checkpoint with something new in it to the next, on the alarm's clock."""

    def __init__(self, began: float) -> None:
        self.began = began
        self.next_look = self.next_warning = began
        self.activity: Activity | None = None
        self.has_seen_work = False
        self.trouble_seen: float | None = None
        self.repeat_seen = -math.inf
        self.told: str | None = None


class Alarm:
    def __init__(self, ops: Operations, progress: JobProgress, folder: Folder) -> None:
        timeout = min(ops.config.timeout, _SERVER_TIMEOUT)
        self._ops = Operations(ops.config._replace(timeout=timeout), lambda _: None)
        self._progress = progress
        self._options = progress.options
        self._folder = folder
        self._limit = progress.options.warn_after
        self._ended = threading.Event()
        self._now = 0.0
        self._wait = _Wait(self._now)
        self._pace = 0.0
        self._patience = self._limit
        self._newest = progress.newest or 0
        self._advances = 0
        self._unsent: Overdue | None = None
        if self._limit:
            threading.Thread(target=self._run, name="ckpt-alarm", daemon=True).start()

    def close(self) -> None:
        self._ended.set()

    def _run(self) -> None:
        tick, before = min(max(self._limit / 20, _SHORTEST_TICK), _LONGEST_TICK), time.monotonic()
        with closing(self._ops):
            while not self._ended.wait(tick):
                now = time.monotonic()
                self._now += now - before if now - before < _SUSPENSION else tick
                before = now
                self._note_checkpoints()
                with suppress(OSError):  # it is out of descriptors, perhaps only for now
                    self._check()
                self._send()

    def _note_checkpoints(self) -> None:
        progress = self._progress
        if progress.advances != self._advances:
            self._advances = progress.advances
            self._begin_anew()
        elif (progress.newest or 0) > self._newest and progress.repeats > 1:
            self._wait.repeat_seen = self._now
        self._newest = max(self._newest, progress.newest or 0)

    def _begin_anew(self) -> None:
        wait, self._wait = self._wait, _Wait(self._now)
        self._patience = self._limit  # until the history tells the pace
        self._unsent = self._report(Cause(OVER, ""), 0) if wait.told == UNCHANGED else None

    def _check(self) -> None:
        wait, now = self._wait, self._now
        trouble = causes.store_trouble(self._progress.saves)
        wait.trouble_seen = (wait.trouble_seen or now) if trouble else None
        if now < wait.next_warning:
            return
        if trouble and (seen := wait.trouble_seen):
            # A slow pace excuses no failure, but a failure gets a while to pass.
            if now >= max(wait.began + self._limit, seen + self._limit / 4):
                self._warn(trouble)
        # The folder is first looked at some time before, so that a save which has only just
        # begun is not taken for work that lacks one.
        elif now >= max(wait.began + self._patience - self._limit / 2, wait.next_look):
            self._look()

    def _look(self) -> None:
        self._consult_history()
        wait, began = self._wait, time.monotonic()
        due = wait.began + self._patience
        if self._now < due - self._limit / 2:
            return
        cause = self._likely_cause()
        if cause and wait.has_seen_work and self._now >= due:
            self._warn(cause)
        wait.has_seen_work = wait.has_seen_work or cause is not None
        wait.next_look = self._now + max(self._limit / 2, 4 * (time.monotonic() - began))

    def _likely_cause(self) -> Cause | None:
        """None if there is no sign of work that could be lost."""
        wait, saves = self._wait, self._progress.saves
        where = self._options, self._folder, saves.stored_ns
        before, wait.activity = wait.activity, Activity()
        if self._now - wait.repeat_seen < wait.repeat_seen - wait.began:
            return causes.unchanged(*where)
        if (began := saves.began) is not None:
            slow = time.monotonic() - began >= self._limit / 4
            return causes.slow_store(saves, began) if slow else None
        if not self._options.folder:  # its work may be on other hosts
            return causes.nothing_stored(self._options)
        if self._options.asks:
            has_worked = causes.unsaved_changes(*where) or (
                before and wait.activity.has_worked_since(before)
            )
            return causes.seldom_asked(self._options, self._progress.saves) if has_worked else None
        if cause := causes.unsaved_changes(*where):
            return Cause("watch", saves.missed) if saves.missed else cause
        return causes.outside(*where) if before and wait.activity.has_worked_since(before) else None

    def _consult_history(self) -> None:
        """For the job's pace, and for checkpoints that the program has stored by itself."""
        progress, newest = self._progress, 0
        with suppress(CheckpointError):
            gaps = []
            for run in self._ops.results(RunInfo, History(job=progress.run.job)):
                made = (each for each in run.events if each.get("number") in run.checkpoints)
                times = [run.started, *(e["time"] for e in made if e["event"] == "store")]
                gaps += [later - earlier for earlier, later in pairwise(times)]
                if run.run == progress.run.number:
                    newest = max(run.checkpoints, default=0)
            self._pace = max(gaps[-_GAPS_OF_THE_PACE:], default=0)
        self._patience = max(self._limit, 2 * self._pace)
        if progress.saves.began is None and newest > max(self._newest, progress.newest or 0):
            self._newest = newest
            self._begin_anew()

    def _warn(self, cause: Cause) -> None:
        wait, progress = self._wait, self._progress
        if self._ended.is_set() or progress.advances != self._advances:
            return
        seconds = self._now - wait.began
        self._options.warn(
            f"{progress.run.job} has had no new checkpoint for {format_time(seconds)}, and an "
            f"eviction could lose that work: {cause.sentence}"
        )
        wait.next_warning = self._now + min(seconds, OVERDUE_REPEAT_SECONDS)
        wait.told, self._unsent = cause.code, self._report(cause, seconds)

    def _report(self, cause: Cause, seconds: float) -> Overdue:
        run = self._progress.run
        return Overdue(
            job=run.job, run=run.number, seconds=seconds, cause=cause.code, detail=cause.sentence
        )

    def _send(self) -> None:
        """A server that is away hears it later. One that does not know the request never does."""
        if self._unsent is not None:
            try:
                self._ops.ask(self._unsent)
            except Unavailable:
                return
            except CheckpointError:
                pass
            self._unsent = None
