"""Serving the running program: its commits and watched saves, and the stores of them."""

import json
import math
import os
import select
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING

from ...client.results import Stored
from ...model import paths
from ...model.errors import CheckpointError, Invalid
from ...model.tree import Entry
from ..commit import SIGNALS_VARIABLE, SOCKET_VARIABLE
from ..commit_socket import CommitRequest, CommitSocket
from ..notes import SAVED, saved_path
from ..processes.child import Child
from ..progress import JobProgress
from ..signals import Signals
from ..store_queue import QueuedStore, Result, StoreQueue
from ..workdir.folder import Folder
from ..workdir.held import remove_leftovers
from ..workdir.junk import looks_same
from ..workdir.snapshot import Snapshot
from ..workdir.watching.watches import Watches
from .ending import Ending, is_junk, see_out
from .supervisor import Supervisor

if TYPE_CHECKING:
    from ..images.images import Images

_TICK_SECONDS = 1.0
_QUICK_TICK_SECONDS = 0.05


class Emptied(CheckpointError):
    """The program has deleted its files, and that is not stored."""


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
        self._ending = Ending(None, warned=False)
        self._child: Child | None = None
        self._supervisor: Supervisor | None = None

    def _environment(self) -> dict[str, str]:
        env = self._progress.program_env() | {SOCKET_VARIABLE: self._commit_socket.address}
        env[SIGNALS_VARIABLE] = json.dumps(self._meanings())
        if self._options.folder:
            env["CKPT_DIR"] = os.fsdecode(self._folder.path)
        else:
            env.pop("CKPT_DIR", None)
        return env

    def _meanings(self) -> dict[str, list[int]]:
        """A program that is asked to save is shielded from the warnings."""
        options = self._options
        stop = {*(() if options.asks else self._signals.warnings), options.stop_signal}
        save = [options.save_signal] if options.save_signal else []
        return {"stop": sorted(stop - {*save, signal.SIGKILL, signal.SIGSTOP}), "save": [*save]}

    def run_program(self, fatal_warnings: tuple[int, ...]) -> int | None:
        """Its status, or None if it was stopped for an eviction."""
        options, watches = self._options, None
        with ExitStack() as stack:
            if options.watch or options.watch_closed:
                watches = Watches(
                    self._folder, options, self._warn_once, self._paused, self._status_of
                )
                self._watcher = stack.enter_context(watches)
                stack.callback(setattr, self, "_watcher", None)
            supervisor = Supervisor(
                self._progress, self._folder, self._signals, self._queue, watches, self._wait
            )
            self._child = child = supervisor.start(self._environment(), fatal_warnings)
            stack.callback(child.kill)
            self._supervisor = supervisor
            stack.callback(setattr, self, "_supervisor", None)
            self._ending = supervisor.run()
            child.kill()
            self._check_watcher(last=True)
            if watches:
                self._notes, self._torn = watches.forget(), watches.torn
        return self._ending.status

    def run_with_images(self, images: "Images") -> int | None:
        """As `run_program`. Here the keeper shields the program, and nothing asks it to save."""
        self._child = child = images.start(self._environment(), self._progress)
        with closing(images):
            images.supervise(self._wait, self._queue, self._signals, self._saves)
            self._ending = see_out(child, self._folder, self._options, self._signals, self._wait)
        return self._ending.status

    @property
    def warned(self) -> bool:
        return self._ending.warned

    @property
    def asked(self) -> bool:
        return self._ending.asked

    def _status_of(self, pid: int) -> int | None:
        return self._child.status_of(pid) if self._child else None

    def _paused(self) -> AbstractContextManager[None]:
        return self._child.paused() if self._child else nullcontext()

    def store_now(self, meta: Mapping[str, str] | None = None) -> Result | None:
        """With the program ended. None means that the deadline came first."""
        results: list[Result] = []
        try:
            store = QueuedStore(self._take().steady(), meta=meta)
        except CheckpointError as error:
            self._saves.failed(error)
            self._options.warn(f"a checkpoint was not stored: {error}")
            return error
        state = self._options, self._last_save(), self._torn, bool(meta), not self._queue.idle
        if not self._options.image and is_junk(store.snapshot, *state):
            store.snapshot.close()
            self._progress.repeats += 1
            return Emptied("the folder has only lost files")
        store.skip_if_stored, store.notes = not meta, self._notes
        # Finishing keeps one checkpoint besides the retained ones, and that is then the one before.
        store.retain = bool(
            meta and (self._ending.in_doubt or self._torn) and self._progress.newest
        )
        store.waiting.append(results.append)
        self._queue.submit(store)
        self._wait(lambda: bool(results))
        return results[0] if results else None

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
            if self._supervisor:
                rest = max(min(rest, self._supervisor.tend() - time.monotonic()), 0)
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

    def _submit(self, store: QueuedStore, began_at: float = math.inf) -> None:
        self._queue.submit(store)
        if self._supervisor:
            self._supervisor.saved(began_at)

    def _check_watcher(self, last: bool = False) -> None:
        hurry = last or self._signals.first is not None
        try:
            if self._watcher and (snapshot := self._watcher.look(hurry)):
                self._submit(QueuedStore(snapshot.steady()), self._watcher.began_at)
        except CheckpointError as error:
            self._saves.failed(error)
            self._warn_once(f"a checkpoint was not stored: {error}")
            if self._supervisor:
                self._supervisor.saved()
        if self._watcher:
            self._saves.missed = self._watcher.likely_cause

    def _commit(self, request: CommitRequest) -> None:
        if self._options.image:
            why = "with --image, every checkpoint is an image; use --every in place of `commit`"
            return request.answer(Invalid(why))
        if not self._options.folder:
            why = "`ckpt run` has no --dir, so there is nothing to commit"
            return request.answer(Invalid(f"{why}; add --dir, or use `ckpt store`"))
        if request.trial:
            return request.answer(None)
        try:
            snapshot = self._take(fixes=self._to_fix(request)).steady()
        except CheckpointError as error:
            self._saves.failed(error)
            self._options.warn(f"a checkpoint was not stored: {error}")
            return request.answer(error)
        # If the caller was killed, its program may have gone on writing before we looked.
        if not request.caller.is_waiting():
            snapshot.close()
            return request.caller.reply(b"")
        store = QueuedStore(snapshot, request.label, request.meta)
        if self._watcher:
            store.notes = self._watcher.forget()
        is_named = request.label is not None or bool(request.meta.keys() - {SAVED})
        store.pin = request.pin
        store.is_special = request.pin is not None or (is_named and not request.routine)
        has_room = self._queue.has_room or not store.is_special
        store.is_promised = not request.wait and snapshot.is_fixed and has_room
        if store.is_promised:
            unheard = None if request.routine else self._queue.take_unheard()
            self._submit(store)
            return request.answer(unheard)
        if not (request.wait or snapshot.is_fixed):
            self._warn_once(
                f"there is no room for a copy of the files in {self._options.folder}, so a commit "
                "waits for its store; free twice their size, or --exclude what is not state"
            )
        store.waiting.append(partial(self._answer, request))
        return self._submit(store)

    def _answer(self, request: CommitRequest, result: Result) -> None:
        request.answer((isinstance(result, Stored) and self._queue.take_unheard()) or result)

    def _to_fix(self, request: CommitRequest) -> Callable[[Entry], bool] | None:
        if not request.routine:
            return None if request.wait else lambda _: True
        before, saved = self._last_save(), saved_path(request.meta) or b""
        return lambda entry: not (saved in paths.lineage(entry.path) or looks_same(entry, before))

    def _last_save(self) -> Mapping[bytes, Entry]:
        return self._queue.owed or self._progress.entries

    @property
    def owes_a_save(self) -> bool:
        """Whether the last save that did not wait has yet to be stored."""
        return self._queue.owed is not None

    def take_unheard(self) -> CheckpointError | None:
        return self._queue.take_unheard()
