"""One run from beginning to end: resume, run the program, and decide what its ending means."""

import os
import shlex
import signal
import time
from contextlib import closing
from typing import TYPE_CHECKING

from ..client.net.retry import check_cancelled
from ..client.operations import Operations
from ..client.results import Stored
from ..model.errors import CheckpointError, Finished, Superseded
from ..model.names import plural
from ..model.runs.copies import FINAL
from ..system.backoff import pauses
from ..system.process import raise_descriptor_limit
from .commit_socket import CommitSocket
from .folderless import NoFolder, OwnStores
from .naming.namer import Namer
from .options import RunOptions
from .overdue.alarm import Alarm
from .processes.child import RESTART_STATUS
from .program.loop import Emptied, ProgramLoop
from .progress import JobProgress
from .resume import restore_deleted, restore_results, resumed
from .schedulers.base import Scheduler
from .signals import Evicted, Signals
from .workdir.folder import Folder

if TYPE_CHECKING:
    from .images.images import Images

# A warning that comes this soon after the program's exit may have been its cause.
_DOUBT_SECONDS = 0.05
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0


def _how_to_save(options: RunOptions) -> str:
    if options.asks:
        return ""  # the cause has been named
    if closed := ", ".join(options.watch_closed.texts):
        return f"; {options.command[0]} gets one by writing and closing {closed}"
    watched = ", ".join(options.watch.texts) or "a --watch pattern"
    return (
        f"; a program gets one by calling `ckpt commit`, renaming a file onto {watched}, or "
        "exiting 85, and any other needs --watch-closed, --save-signal or --image"
    )


class JobRun:
    def __init__(self, ops: Operations, options: RunOptions, scheduler: Scheduler) -> None:
        self._ops = ops
        self._options = options
        self._scheduler = scheduler
        self._program = options.command[0]
        self._folder = (
            Folder(options.folder, options.exclude) if options.folder else NoFolder(options)
        )
        namer = Namer(ops, options, scheduler, self._folder)
        self._progress = (JobProgress if options.folder else OwnStores)(ops, options, namer)
        defaults = scheduler.deadlines() if options.deadline is None else {}
        self._signals = Signals(options.deadline, scheduler.more_warnings, defaults)
        self._has_computed = False
        self._has_left = False
        self._images: Images | None = None

    def run(self) -> int:
        """The exit status."""
        try:
            return self._run()
        except Evicted:
            return self._leave()
        except CheckpointError as error:
            self._signals.ignore()
            self._record_error(error)
            raise
        finally:
            self._signals.ignore()

    def _record_ending(self, ending: str, detail: str | None = None) -> None:
        """A run that ends without a word is listed as running."""
        if hasattr(self._progress, "run") and not self._has_left:
            self._has_left = True
            self._ops.leave(self._progress.run, ending, detail)

    def _record_error(self, error: CheckpointError) -> None:
        if not isinstance(error, Superseded | Finished):  # the server has ended the run itself
            self._record_ending("failed", str(error))

    def _run(self) -> int:
        check_cancelled.set(self._signals.check_warning)
        if self._options.image:
            from .images.images import Images

            self._images = Images(self._options, self._folder, self._signals)
        try:
            run = self._progress.start()
        except Finished:
            restore_results(self._progress, self._folder)
            return 0
        commit_socket = CommitSocket(self._folder.open(), self._folder.path, run)
        commit_socket.open(self._folder.name, self._signals.check_warning)
        with resumed(self._progress, self._folder):
            self._progress.discount_earlier_runs()
            self._warn_if_done()
            self._signals.check_warning()
            check_cancelled.set(self._signals.check_deadline)
            raise_descriptor_limit()
            with closing(Alarm(self._ops, self._progress, self._folder)):
                return self._compute(commit_socket)

    def _warn_if_done(self) -> None:
        if self._options.done_if and self._is_done():
            self._options.warn(
                f"{self._options.done_if} is there already, so any exit 0 will finish the job; if "
                "it is left over, have the program delete it first"
            )

    def _is_done(self) -> bool:
        return os.path.exists(self._folder.locate(os.fsencode(self._options.done_if or "")))

    def _compute(self, commit_socket: CommitSocket) -> int:
        options, back_off = self._options, pauses(_FIRST_PAUSE, _LONGEST_PAUSE)
        own = self._progress if isinstance(self._progress, OwnStores) else None
        loop = ProgramLoop(self._progress, self._folder, commit_socket, self._signals)
        self._has_computed = True
        if self._images:
            return self._compute_with_images(loop, self._images)
        while True:
            began, advances = time.monotonic(), self._progress.advances
            status = loop.run_program(self._scheduler.fatal_warnings)
            if own:
                own.count_stores(advances)
            if status != RESTART_STATUS and not (status == 0 and self._has_only_stopped(loop)):
                break
            if isinstance(result := None if own else loop.store_now(), Emptied):
                loop.wait_for_stores()
            has_advanced = (
                own or isinstance(result, Emptied)
            ) and self._progress.advances > advances
            if isinstance(result, Stored) or has_advanced:
                back_off = pauses(_FIRST_PAUSE, _LONGEST_PAUSE)
            else:  # progress cannot be judged, so at least keep an idle program from spinning
                loop.pause_until(began + next(back_off))
            if loop.warned or self._signals.first:
                loop.drain()
                return self._leave()
            if self._progress.repeats > options.max_restarts:
                times = plural(self._progress.repeats, "time")
                raise CheckpointError(
                    f"{self._program} has exited {status} {times} without progress, so it is not "
                    f"started again; have it save its state in {options.folder or 'a checkpoint'}"
                )
            if isinstance(result, Emptied) and loop.owes_a_save:
                loop.drain()
                return self._fail(1, "has deleted files before their save was stored")
            if isinstance(result, Emptied) and self._progress.newest:
                restore_deleted(self._progress, self._folder)
        if status == 0 and (self._is_done() if options.done_if else not self._was_warned(loop)):
            return self._finish_own(own) if own else self._finish(loop)
        if status == 0:
            why = (
                f"{options.done_if} is missing" if options.done_if else "it did so after a warning"
            )
            self._options.tell(f"{self._program} has exited 0, but has not finished: {why}")
            if not own:
                loop.store_now()
        leaving = not status or self._was_warned(loop)
        loop.drain()
        return self._fail(status) if status and not leaving else self._leave()

    def _has_only_stopped(self, loop: ProgramLoop) -> bool:
        """Many programs answer a request to save by saving and exiting 0."""
        options = self._options
        if not loop.asked or (options.done_if and self._is_done()):
            return False
        what = f"{self._program} has exited 0 after it was asked to save"
        if options.done_if:
            options.tell(f"{what}, and is started again: {options.done_if} is missing")
            return True
        watched = [each for each in (options.watch, options.watch_closed) if each]
        if watched and not any(w.cover(path) for path, _ in self._folder.walk() for w in watched):
            options.warn(
                f"{what}, and has left no watched file, so it is taken to have finished; if it has "
                "not, correct the pattern, and add --done-if and --reopen"
            )
            return False
        options.tell(
            f"{what}, so it may only have stopped, and is started again; --done-if can name a file "
            "that shows when it has finished"
        )
        return True

    def _compute_with_images(self, loop: ProgramLoop, images: "Images") -> int:
        """Only a finished job's files are stored with no image, so exit 85 is a failure here."""
        status = loop.run_with_images(images)
        leaving = status is None or self._was_warned(loop)
        if status == 0 and (images.has_finished or not leaving):
            return self._finish(loop)
        loop.drain()
        return self._fail(status) if status and not leaving else self._leave()

    def _was_warned(self, loop: ProgramLoop) -> bool:
        if loop.warned:
            return True
        time.sleep(_DOUBT_SECONDS)
        return self._signals.first is not None or self._scheduler.is_evicting()

    def _finish(self, loop: ProgramLoop) -> int:
        result = loop.store_now({FINAL: "yes"})
        if isinstance(result, Emptied):
            return self._finish_without_results(loop)
        if not isinstance(result, Stored):
            if result is None or self._signals.first:
                loop.drain()
                return self._leave()
            self._options.warn(
                f"{self._program} has finished, but its results are only in "
                f"{self._options.folder}; copy them from there, or run the job again"
            )
            self._record_error(result)
            return result.exit_status
        self._ops.finish(self._progress.options.job, self._progress.run.number)
        self._options.tell(
            f"{result.job} has finished; checkpoint {result.number} holds its results"
        )
        return self._last_word(loop)

    def _last_word(self, loop: ProgramLoop) -> int:
        if error := loop.take_unheard():
            raise error
        return 0

    def _finish_own(self, progress: OwnStores) -> int:
        self._ops.finish(progress.run.job, progress.run.number)
        if progress.newest is None:
            self._warn_if_unsaved()
        kept = f"; checkpoint {progress.newest} is kept" if progress.newest else ""
        self._options.tell(f"{progress.run.job} has finished{kept}")
        return 0

    def _finish_without_results(self, loop: ProgramLoop) -> int:
        loop.drain()
        progress = self._progress
        if self._signals.left == 0:
            return self._leave()
        if loop.owes_a_save:
            return self._fail(1, "has deleted its files, and its last save was not stored")
        if progress.newest is None:
            return self._fail(1, "has deleted its files before any were stored")
        self._ops.finish(progress.run.job, progress.run.number)
        self._options.tell(
            f"{progress.run.job} has finished with no results; checkpoint {progress.newest} is kept"
        )
        return self._last_word(loop)

    def _fail(self, status: int, how: str = "") -> int:
        progress, number = self._progress, self._progress.newest
        if not how:
            how = f"exited {status}" if status > 0 else f"was killed ({signal.strsignal(-status)})"
        kept = f"; the next run resumes from checkpoint {number}" if number else ""
        self._options.tell(f"{self._program} {how}{kept}")
        self._record_ending("failed", f"{self._program} {how}")
        self._warn_if_unsaved()
        if number and progress.idle_runs > 1:
            self._options.warn(
                f"{progress.idle_runs} runs in a row have got no further than checkpoint {number}; "
                "if that is what they crash on, set it aside with "
                f"`ckpt reject {shlex.quote(progress.run.job)} --number {number}`"
            )
        return status if status > 0 else 128 - status

    def _warn_if_unsaved(self) -> None:
        progress = self._progress
        if not self._has_computed:
            return
        if isinstance(progress, OwnStores):
            if not progress.advances and progress.is_known:
                self._options.warn(
                    f"this run has stored no checkpoint: with no --dir, {self._program} must store "
                    "for itself; if it saves to files, add --dir"
                )
        elif progress.stored is None:
            cure = _how_to_save(self._options)
            self._options.warn(f"this run has stored no checkpoint, so its work is lost{cure}")

    def _leave(self) -> int:
        """The job is unfinished, and has not failed."""
        progress, began = self._progress, hasattr(self._progress, "run")
        job = progress.run.job if began else progress.options.job
        if began:
            self._record_ending("interrupted" if self._signals.interrupt else "evicted")
            self._warn_if_unsaved()
        how = f"`ckpt run {shlex.quote(job)} ...` resumes it"
        if progress.newest:
            how += f" from checkpoint {progress.newest}"
        if self._signals.interrupt:
            self._options.tell(f"interrupted; {how}")
            return 128 + self._signals.interrupt
        if began and progress.idle_runs > self._options.max_restarts:
            raise CheckpointError(
                f"{job} has had {plural(progress.idle_runs, 'run')} without progress, so it asks "
                "for no requeue; give it longer runs, earlier checkpoints or more --max-restarts"
            )
        outcome = self._scheduler.requeue(lambda: self._signals.left, self._signals.had)
        self._options.tell(f"the job is unfinished: {outcome.sentence}; {how}")
        return outcome.status
