"""Serving the running program: its commits, its renames, and the signals meant for it."""

import os
import select
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial

from ..client.restore.checkpoint import some_names
from ..config.units import format_time
from ..model import paths
from ..model.errors import CheckpointError
from ..model.tree import FOLDER
from .commit import SOCKET_VARIABLE
from .commit_socket import CommitRequest, CommitSocket
from .processes.child import RESTART_STATUS, WHOLE, Child
from .processes.leftovers import Leftovers
from .progress import JobProgress
from .signals import Signals
from .store_queue import QueuedStore, Result, StoreQueue
from .workdir.folder import Folder
from .workdir.held import remove_leftovers
from .workdir.junk import is_emptied, lost_files
from .workdir.snapshot import Snapshot
from .workdir.watching.watcher import Watcher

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
        remove_leftovers(folder.path)
        self._commit_socket = commit_socket
        self._queue = StoreQueue(progress, signals)
        self._signals = signals
        self._warn_once = cache(self._options.warn)
        self._take = partial(Snapshot, folder, self._options.append_only, self._warn_once)
        self._watcher: Watcher | None = None
        self.warned = False
        """Whether the program may have ended because of a warning."""
        self._in_doubt = False
        """Whether any of its processes was killed, perhaps with its work half done."""
        self._child: Child | None = None

    def run_program(self, fatal_warnings: tuple[int, ...]) -> int | None:
        """Its status, or None if it had to be killed at the deadline."""
        options, where = self._options, self._options.cwd or os.fsdecode(self._folder.path)
        env = os.environ | {SOCKET_VARIABLE: self._commit_socket.address, "PWD": where}
        # We may have inherited the evict signal as ignored, and a shell could then not trap it.
        actions = dict.fromkeys(fatal_warnings, signal.SIG_IGN) | {
            options.evict_signal: signal.SIG_DFL
        }
        with ExitStack() as stack:
            if options.watch:
                self._watcher = Watcher(self._folder, options.watch, self._warn_once, self._paused)
                stack.callback(self._watcher.close)
                stack.callback(setattr, self, "_watcher", None)
            self._child = child = Child(options.command, where, env, actions)
            stack.callback(child.kill)
            try:
                self._supervise(child)
                status = self._see_out(child)
            except CheckpointError:
                child.terminate()
                raise
            child.kill()
            self._check_watcher(last=True)
        return status

    def _paused(self) -> AbstractContextManager[None]:
        return self._child.paused() if self._child else nullcontext()

    def _see_out(self, child: Child) -> int | None:
        """End the program's other processes. Returns the status that stands for them all."""
        status, signals = child.poll(), self._signals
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

    def _supervise(self, child: Child) -> None:
        program, evict = self._options.command[0], self._options.evict_signal
        signals = self._signals

        def ended() -> bool:
            return child.poll() is not None

        self._wait(lambda: ended() or signals.first is not None)
        if signals.first is None or ended():
            return
        self._options.tell(
            f"got {signals.first.name}; {program} gets {evict.name}, and has "
            f"{format_time(signals.left or 0)} to stop and be stored"
        )
        child.note_members()
        if signals.first == evict:
            self._wait(ended, signals.first_at + min(_SPREAD_SECONDS, (signals.left or 0) / 4))
        child.signal_once(evict)
        if not self._wait(ended):
            self._options.warn(
                f"{program} had not stopped by the deadline, and is killed; check that it "
                f"stops on {evict.name} (--evict-signal) and that a wrapper script passes that on, "
                "or allow more with --deadline"
            )

    def store_now(self, meta: Mapping[str, str] | None = None) -> Result | None:
        """With the program ended. None means that the deadline came first."""
        results: list[Result] = []
        try:
            store = QueuedStore(self._take().steady(), meta=meta)
        except CheckpointError as error:
            self._saves.failed(error)
            self._options.warn(f"a checkpoint was not stored: {error}")
            return error
        if self._is_junk(store.snapshot, final=bool(meta)):
            store.snapshot.close()
            self._progress.repeats += 1
            return Emptied("the folder has only lost files")
        store.skip_if_stored = not meta
        # Finishing keeps one checkpoint besides the retained ones, and that is then the one before.
        store.retain = bool(meta and self._in_doubt and self._progress.newest)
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
            poll = select.poll()
            for source in filter(
                None, (self._signals, self._watcher, *self._commit_socket.sockets)
            ):
                poll.register(source, select.POLLIN)
            if not (self._watcher and self._watcher.due):
                tick = _QUICK_TICK_SECONDS if self._commit_socket.needs_polling else _TICK_SECONDS
                poll.poll(min(rest, tick) * 1000)
            self._check_watcher()
            for request in self._commit_socket.requests():
                self._commit(request)

    def _check_watcher(self, last: bool = False) -> None:
        hurry = last or self._signals.first is not None
        try:
            if self._watcher and (snapshot := self._watcher.look(self._take, hurry)):
                self._queue.submit(QueuedStore(snapshot.steady()))
        except CheckpointError as error:
            self._saves.failed(error)
            self._warn_once(f"a checkpoint was not stored: {error}")
        if self._watcher and (activity := self._watcher.activity):
            self._saves.missed = activity.likely_cause

    def _commit(self, request: CommitRequest) -> None:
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
            self._watcher.forget()
        store.waiting.append(request.answer)
        return self._queue.submit(store)
