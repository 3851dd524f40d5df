"""One run from beginning to end: resume, run the program, and decide what its ending means."""

import os
import shlex
import signal
import time

from ..client.api import Client
from ..client.net.retry import check_cancelled
from ..client.results import Restored, Run, Stored
from ..config.units import format_size
from ..model.errors import CheckpointError, Finished, NotFound
from ..model.names import plural
from ..system.process import raise_descriptor_limit
from .commit_socket import Desk
from .options import Plan, Voice
from .program_loop import Attendant
from .progress import FINAL, Ledger
from .schedulers import Scheduler
from .signals import Evicted, Signals
from .store_queue import Storer
from .workdir.folder import Folder

RESTART_STATUS = 85
# A warning that comes this soon after the program's exit may have been its cause.
_DOUBT_SECONDS = 0.05
_LONGEST_PAUSE = 60.0


def _described(restored: Restored) -> str:
    label = f"{restored.label}, " if restored.label else ""
    size = f"{plural(restored.files, 'file')}, {format_size(restored.bytes)}"
    return f"checkpoint {restored.number} ({label}{size})"


class Supervisor:
    def __init__(self, client: Client, plan: Plan, scheduler: Scheduler, voice: Voice) -> None:
        self._plan = plan
        self._scheduler = scheduler
        self._voice = voice
        self._program = plan.command[0]
        self._ledger = Ledger(client, plan)
        self._folder = Folder(plan.folder, plan.exclude)
        self._signals = Signals(plan.deadline)

    def run(self) -> int:
        """The exit status."""
        try:
            return self._run()
        except Evicted:
            return self._leave()
        finally:
            self._signals.ignore()

    def _run(self) -> int:
        check_cancelled.set(self._signals.check_warning)
        try:
            run = self._ledger.start()
        except Finished:
            return self._restore_results()
        desk = Desk(self._folder.open(), run)
        desk.open(self._plan.folder, self._signals.check_warning)
        self._resume(run)
        self._signals.check_warning()
        check_cancelled.set(self._signals.check_deadline)
        raise_descriptor_limit()
        storer = Storer(self._ledger, self._signals, self._voice)
        return self._compute(
            Attendant(self._plan, self._folder, desk, storer, self._signals, self._voice)
        )

    def _restore_results(self) -> int:
        try:
            restored = self._ledger.restore(self._folder, None, force=True)
            results = f"its results, {_described(restored)}, are in {self._plan.folder}"
        except NotFound:
            results = "it has no checkpoint"
        self._voice.tell(
            f"{self._plan.job} has already finished, and {results}; --reopen would run it again"
        )
        return 0

    def _resume(self, run: Run) -> None:
        folder, which = self._folder, f"run {run.number} of {run.job}"
        aside, moved = folder.place_for_strays(run.number), []

        def on_stray(parent: int, name: bytes, path: bytes) -> None:
            moved.append(folder.move_aside(path, aside))

        if run.resume_from is None:
            self._voice.tell(f"{which} starts from the beginning: there is no checkpoint")
        else:
            own = folder.has_stamp(run.job)
            restored = self._ledger.restore(folder, on_stray if own else None, self._plan.force)
            self._voice.tell(f"{which} resumed from {_described(restored)}")
        if any(moved):
            self._voice.tell(
                f"moved {plural(sum(moved), 'file')} that the checkpoint lacks to "
                f"{os.path.join(folder.name, os.fsdecode(aside))}; delete that when you like"
            )
        folder.stamp(run.job)
        self._ledger.forgive_earlier_runs()
        if self._plan.done_if and self._is_done():
            self._voice.warn(
                f"{self._plan.done_if} is there already, so any exit 0 will finish the job; if "
                "it is left over, have the program delete it first"
            )

    def _is_done(self) -> bool:
        return os.path.exists(self._folder.locate(os.fsencode(self._plan.done_if or "")))

    def _compute(self, attendant: Attendant) -> int:
        plan, pause = self._plan, 0.0
        while True:
            began = time.monotonic()
            status = attendant.run_program(self._scheduler.fatal_warnings)
            if status != RESTART_STATUS:
                break
            if isinstance(attendant.store_now(), Stored):
                pause = 0.0
            else:  # progress cannot be judged, so at least keep an idle program from spinning
                pause = min(max(pause * 2, 1), _LONGEST_PAUSE)
                attendant.pause_until(began + pause)
            if attendant.warned or self._signals.first:
                attendant.drain()
                return self._leave()
            if self._ledger.repeats > plan.max_restarts:
                raise CheckpointError(
                    f"{self._program} has exited 85 {plural(self._ledger.repeats, 'time')} without "
                    f"progress, so it is not started again; have it save its state in {plan.folder}"
                )
        if status == 0 and (self._is_done() if plan.done_if else not self._was_warned(attendant)):
            return self._finish(attendant)
        if status == 0:
            why = f"{plan.done_if} is missing" if plan.done_if else "it did so after a warning"
            self._voice.tell(f"{self._program} has exited 0, but has not finished: {why}")
            attendant.store_now()
        leaving = not status or self._was_warned(attendant)
        attendant.drain()
        return self._fail(status) if status and not leaving else self._leave()

    def _was_warned(self, attendant: Attendant) -> bool:
        if attendant.warned:
            return True
        time.sleep(_DOUBT_SECONDS)
        return self._signals.first is not None or self._scheduler.is_evicting()

    def _finish(self, attendant: Attendant) -> int:
        result = attendant.store_now({FINAL: "yes"})
        if not isinstance(result, Stored):
            if result is None or self._signals.first:
                attendant.drain()
                return self._leave()
            self._voice.warn(
                f"{self._program} has finished, but its results are only in {self._plan.folder}; "
                "copy them from there, or run the job again"
            )
            return result.exit_status
        self._ledger.finish()
        self._voice.tell(f"{result.job} has finished; checkpoint {result.number} holds its results")
        return 0

    def _fail(self, status: int) -> int:
        ledger = self._ledger
        how = f"exited {status}" if status > 0 else f"was killed ({signal.strsignal(-status)})"
        kept = f"; the next run resumes from checkpoint {ledger.newest}" if ledger.newest else ""
        self._voice.tell(f"{self._program} {how}{kept}")
        ledger.leave("failed", f"{self._program} {how}")
        self._warn_if_unsaved()
        if (number := ledger.newest) and ledger.idle_runs > 1:
            self._voice.warn(
                f"{ledger.idle_runs} runs in a row have got no further than checkpoint {number}; "
                "if that is what they crash on, set it aside with "
                f"`ckpt reject {shlex.quote(ledger.run.job)} --number {number}`"
            )
        return status if status > 0 else 128 - status

    def _warn_if_unsaved(self) -> None:
        if self._ledger.stored is None:
            watched = ", ".join(self._plan.watch.texts) or "a --watch pattern"
            self._voice.warn(
                "this run has stored no checkpoint, so its work is lost; a program gets one by "
                f"calling `ckpt commit`, renaming a file onto {watched}, or exiting 85"
            )

    def _leave(self) -> int:
        """The job is unfinished, and has not failed."""
        ledger, began = self._ledger, hasattr(self._ledger, "run")
        job = ledger.run.job if began else self._plan.job
        if began:
            ledger.leave("interrupted" if self._signals.interrupt else "evicted")
            self._warn_if_unsaved()
        resume = f"`ckpt run {shlex.quote(job)} ...` resumes it"
        if began and ledger.newest:
            resume += f" from checkpoint {ledger.newest}"
        if self._signals.interrupt:
            self._voice.tell(f"interrupted; {resume}")
            return 128 + self._signals.interrupt
        if began and ledger.idle_runs > self._plan.max_restarts:
            raise CheckpointError(
                f"{job} has had {plural(ledger.idle_runs, 'run')} without progress, so it asks for "
                f"no requeue; give it longer runs, earlier checkpoints or more --max-restarts"
            )
        parting = self._scheduler.requeue()
        self._voice.tell(f"the job is unfinished: {parting.sentence}; {resume}")
        return parting.status
