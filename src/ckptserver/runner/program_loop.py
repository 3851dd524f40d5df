"""Serving the running program: its commits, its renames, and the signals meant for it."""

import math
import os
import select
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING

from ..client.restore.checkpoint import some_names
from ..config.units import format_time
from ..model import paths
from ..model.errors import CheckpointError, Invalid
from ..model.tree import FOLDER
from .asking import ways
from .asking.asker import Asker
from .asking.eviction import save_and_stop
from .commit import SOCKET_VARIABLE
from .commit_socket import CommitRequest, CommitSocket
from .folderless import OwnStores
from .processes.child import RESTART_STATUS, WHOLE, Child
from .processes.launchers import Restraint
from .processes.leftovers import Leftovers
from .processes.shield import Shield
from .progress import JobProgress
from .signals import Signals
from .store_queue import QueuedStore, Result, StoreQueue
from .workdir.folder import Folder
from .workdir.held import remove_leftovers
from .workdir.junk import is_emptied, lost_files
from .workdir.snapshot import Snapshot
from .workdir.watching.watches import Watches

if TYPE_CHECKING:
    from .images.images import Images

# How long a signal to all processes of a job may take to reach them all.
_SPREAD_SECONDS = 0.25
_TICK_SECONDS = 1.0
_QUICK_TICK_SECONDS = 0.05


class Emptied(CheckpointError):
    """The program has deleted its files, and that is not stored."""


def _some(found: list[bytes]) -> str:
    return some_names([paths.shown(path) for path in found])


class ProgramLoop:
    def __init__(
        self, progress: JobProgress, folder: Folder, commit_socket: CommitSocket, signals: Signals
    ) -> None:
        self._options = progress.options
        self._saves = progress.saves
        self._progress = progress
        self._folder = folder
        if progress.options.folder:
            remove_leftovers(folder.path)
        self._commit_socket = commit_socket
        self._queue = StoreQueue(progress, signals)
        self._signals = signals
        self._warn_once = cache(self._options.warn)
        self._take = partial(Snapshot, folder, self._options.append_only, self._warn_once)
        self._watcher: Watches | None = None
        # As the program left them: the notes of a save that was still waiting, and its torn files.
        self._notes: dict[str, str] = {}
        self._torn: list[bytes] = []
        self.warned = False
        """Whether the program may have ended because of a warning."""
        self._in_doubt = False
        """Whether any of its processes was killed, perhaps with its work half done."""
        self._child: Child | None = None
        self._asker: Asker | None = None
        self._shield: Shield | None = None
        self._restraint: Restraint | None = None

    def run_program(self, fatal_warnings: tuple[int, ...]) -> int | None:
        """Its status, or None if it was stopped for an eviction."""
        options, where = self._options, self._options.cwd or os.fsdecode(self._folder.path)
        env = self._progress.program_env() | {
            SOCKET_VARIABLE: self._commit_socket.address,
            "PWD": where,
        }
        if options.folder:
            env["CKPT_DIR"] = os.fsdecode(self._folder.path)
        self._shield = shield = Shield(options, self._signals.warnings, fatal_warnings)
        with ExitStack() as stack:
            if options.watch or options.watch_closed:
                watches = Watches(
                    self._folder, options, self._warn_once, self._paused, self._status_of
                )
                self._watcher = stack.enter_context(watches)
                stack.callback(setattr, self, "_watcher", None)
            command, env = shield.command(where), shield.environment(env, where)
            self._child = child = Child(command, where, env, shield.actions, shield.blocked)
            stack.callback(child.kill)
            if way := ways.chosen(child, options, self._folder.path):
                self._asker = Asker(way, options, self._is_saving)
            try:
                if self._supervise(child):
                    self.warned = True
                    return None
                status = self._see_out(child)
            except CheckpointError:
                child.terminate()
                raise
            finally:
                self._asker = self._shield = self._restraint = None
            child.kill()
            self._check_watcher(last=True)
            if self._watcher:
                self._notes, self._torn = self._watcher.forget(), self._watcher.torn
        return status

    def run_with_images(self, images: "Images") -> int | None:
        """As `run_program`. Here the keeper shields the program, and nothing asks it to save."""
        ours = {SOCKET_VARIABLE: self._commit_socket.address}
        ours["CKPT_DIR"] = os.fsdecode(self._folder.path)
        self._child = child = images.start(os.environ | ours, self._progress)
        with closing(images):
            images.supervise(self._wait, self._queue, self._signals, self._saves)
            return self._see_out(child)

    def _is_saving(self) -> bool:
        return bool(self._watcher and self._watcher.is_saving)

    def _status_of(self, pid: int) -> int | None:
        return self._child.status_of(pid) if self._child else None

    def _paused(self) -> AbstractContextManager[None]:
        return self._child.paused() if self._child else nullcontext()

    def _see_out(self, child: Child) -> int | None:
        """End the program's other processes. Returns the status that stands for them all."""
        status, signals, self._asker = child.poll(), self._signals, None
        # The program may have had the scheduler's signal before us, and been quicker.
        self.warned = any(map(child.has_had, signals.warnings)) or signals.first is not None
        if status is None:
            return None
        rest = Leftovers(child, self._folder, self._options, signals, self._wait)
        if status in WHOLE and not self.warned:
            rest.wait()
            self.warned = signals.first is not None
        may_save = status not in WHOLE or self.warned
        if may_save:
            rest.stop()
        if self._restraint is not None and self._restraint.was_aborted:
            self._options.warn(
                "the scheduler's TERM has reached mpirun, so its ranks could save but not end; "
                "give mpirun itself to `ckpt run`, and no script around it"
            )
        if self.warned and status not in WHOLE and rest.has_saved:
            status = RESTART_STATUS
        elif self.warned and status not in WHOLE and rest.answered:
            self._options.warn(
                f"{self._options.folder} was not stored at the end: one process exited 0, but "
                "another died, and may have left files half-written; have the program exit 85 or "
                "call `ckpt commit` when it has saved, or start it with `exec`"
            )
        self._in_doubt = bool(rest.killed)
        if status in WHOLE and (torn := rest.torn()):
            self._options.warn(
                f"{_some(torn)} may be half-written, since a process that "
                f"{self._options.command[0]} left behind was stopped while writing; "
                f"{self._options.folder} is stored all the same, and `ckpt reject` goes back to "
                "the checkpoint before; have the program wait for what it starts, or name a log "
                "in --append-only"
            )
        if not may_save:
            child.terminate()
        return status

    def _supervise(self, child: Child) -> bool:
        """Until its first process ends. Returns whether it was stopped after a last save."""
        options, signals = self._options, self._signals
        program, evict = options.command[0], options.stop_signal

        def ended() -> bool:
            return child.poll() is not None

        self._wait(lambda: ended() or signals.first is not None)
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
        if signals.first == (options.save_signal if self._asker else evict):
            self._wait(ended, signals.first_at + min(_SPREAD_SECONDS, (signals.left or 0) / 4))
        if self._asker:
            return save_and_stop(child, self._asker, options, signals, self._wait, self._settle)
        if (watcher := self._watcher) and watcher.is_saving:
            # A save that is cut short, or whose writer dies with the close, is lost.
            until = time.monotonic() + (signals.left or 0) / 3
            self._wait(
                lambda: ended() or not watcher.is_saving or watcher.saved_at > signals.first_at,
                until,
            )
        child.signal_once(evict)
        if child.hurried:
            options.warn(
                f"{child.hurried} could not be made to pass {evict.name} on, and kills its ranks "
                "within seconds; have them save on USR1, and add --evict-signal USR1"
            )
        if not self._wait(ended):
            self._options.warn(
                f"{program} had not stopped by the deadline, and is killed; check that it "
                f"stops on {evict.name} (--evict-signal) and that a wrapper script passes that on, "
                "or allow more with --deadline"
            )
        return False

    def _settle(self) -> bool:
        """Whether the last save is stored, or only waits for the server, and was the last."""
        self._wait(lambda: self._queue.tried)
        return not ((self._queue.idle and self._saves.error) or self._is_saving())

    def store_now(self, meta: Mapping[str, str] | None = None) -> Result | None:
        """With the program ended. None means that the deadline came first."""
        results: list[Result] = []
        try:
            store = QueuedStore(self._take().steady(), meta=meta)
        except CheckpointError as error:
            self._saves.failed(error)
            self._options.warn(f"a checkpoint was not stored: {error}")
            return error
        if not self._options.image and self._is_junk(store.snapshot, final=bool(meta)):
            store.snapshot.close()
            self._progress.repeats += 1
            return Emptied("the folder has only lost files")
        store.skip_if_stored, store.notes = not meta, self._notes
        # Finishing keeps one checkpoint besides the retained ones, and that is then the one before.
        store.retain = bool(meta and (self._in_doubt or self._torn) and self._progress.newest)
        store.waiting.append(results.append)
        self._queue.submit(store)
        self._wait(lambda: bool(results))
        return results[0] if results else None

    def _is_junk(self, snapshot: Snapshot, final: bool) -> bool:
        """Warns if so. A program that has finished may well delete its state and keep the rest."""
        sources, stored, warn = snapshot.sources, self._progress.entries, self._options.warn
        program, folder = self._options.command[0], self._options.folder
        if is_emptied(sources, stored, pending=not self._queue.idle):
            warn(
                f"{program} has left {folder} empty, so its last checkpoint stands; have it keep "
                "its state and its results there, and not clean up as it exits"
            )
            return True
        if self._torn:
            stands = "is kept beside its results" if final else "stands"
            warn(f"{_some(self._torn)} may be half-written, so the last checkpoint {stands}")
            if not final:
                return True
        if not final and (lost := lost_files(sources, stored)):
            warn(
                f"{program} has only deleted {_some(lost)}, so its last checkpoint stands; have it "
                "not clean up as it exits, or call `ckpt commit` if the deletion is progress"
            )
            return True
        if final and all(each.entry.kind == FOLDER for each in sources):
            warn(f"{program} has left {folder} empty, so the job's results hold no files")
        return False

    def wait_for_stores(self) -> None:
        """Not for their retries, since a full quota would then stop the program for good."""
        self._wait(lambda: self._queue.tried or self._signals.first is not None)

    def pause_until(self, moment: float) -> None:
        self._wait(lambda: self._signals.first is not None, moment)

    def drain(self) -> None:
        self._queue.drain()
        if not self._wait(lambda: self._queue.idle):
            self._options.warn(
                "the deadline came before the last checkpoint was stored; have the warning sent "
                "earlier, and allow more with --deadline"
            )

    def _wait(self, done: Callable[[], bool], until: float = float("inf")) -> bool:
        """Serve the program until `done`, or until the time is up."""
        while True:
            self._signals.clear()
            is_done = done()
            if self._child:
                self._child.reap()
            if self._queue.fatal is not None:
                raise self._queue.fatal
            rest = min(until, self._signals.ends) - time.monotonic()
            if is_done or rest <= 0:
                return is_done
            rest = max(min(rest, self._tend() - time.monotonic()), 0)
            poll = select.poll()
            for source in filter(
                None, (self._signals, self._watcher, *self._commit_socket.sockets)
            ):
                poll.register(source, select.POLLIN)
            tick = _QUICK_TICK_SECONDS if self._commit_socket.needs_polling else _TICK_SECONDS
            poll.poll(min(rest, tick, self._watcher.patience if self._watcher else tick) * 1000)
            self._check_watcher()
            for request in self._commit_socket.requests():
                self._commit(request)

    def _tend(self) -> float:
        """Do what is due for the running program. Returns when more will be."""
        child, asker, shield = self._child, self._asker, self._shield
        if child is None or shield is None or child.is_paused:
            return math.inf
        shield.sweep(child.members, self._signals)
        moments = [shield.sweep_at]
        if self._restraint:
            self._restraint.look(passes_on_term=not self._options.asks)
            moments.append(time.monotonic() + _QUICK_TICK_SECONDS)
        if asker:
            answers, progress = asker.answers, self._progress
            if isinstance(progress, OwnStores) and asker.asked_at and progress.has_stored_more():
                asker.answered()
            asker.serve(store_is_busy=not self._queue.tried)
            self._saves.unanswered = asker.cause() if asker.is_waiting else None
            moments.append(asker.wake_at if asker.answers == answers else 0)
        return min(moments)

    def _submit(self, store: QueuedStore) -> None:
        self._queue.submit(store)
        if self._asker:
            self._asker.answered()

    def _check_watcher(self, last: bool = False) -> None:
        hurry = last or self._signals.first is not None
        try:
            if self._watcher and (snapshot := self._watcher.look(hurry)):
                self._submit(QueuedStore(snapshot.steady()))
        except CheckpointError as error:
            self._saves.failed(error)
            self._warn_once(f"a checkpoint was not stored: {error}")
            if self._asker:
                self._asker.answered()
        if self._watcher:
            self._saves.missed = self._watcher.likely_cause

    def _commit(self, request: CommitRequest) -> None:
        if self._options.image:
            why = "with --image, every checkpoint is an image; use --every in place of `commit`"
            return request.answer(Invalid(why))
        if not self._options.folder:
            why = "`ckpt run` has no --dir, so there is nothing to commit"
            return request.answer(Invalid(f"{why}; add --dir, or use `ckpt store`"))
        try:
            store = QueuedStore(self._take().steady(), request.label, request.meta)
        except CheckpointError as error:
            self._saves.failed(error)
            self._options.warn(f"a checkpoint was not stored: {error}")
            return request.answer(error)
        # If the caller was killed, its program may have gone on writing before we looked.
        if not request.caller.is_waiting():
            store.snapshot.close()
            return request.caller.reply(b"")
        if self._watcher:
            store.notes = self._watcher.forget()
        store.waiting.append(request.answer)
        return self._submit(store)
