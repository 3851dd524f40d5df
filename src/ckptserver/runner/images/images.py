"""A run with --image: when images are taken, and how each becomes one checkpoint with the files."""

import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path

from ...config.units import format_time
from ...model.errors import CheckpointError, Incompatible, local_failure
from ...system.backoff import pauses
from ..options import RunOptions
from ..overdue.saves import Saves
from ..processes.child import Child
from ..processes.leftovers import Serve
from ..progress import JobProgress
from ..signals import Signals
from ..store_queue import QueuedStore, StoreQueue
from ..workdir.folder import IMAGE, TEMPORARY, Folder
from ..workdir.snapshot import Snapshot
from . import nodes, obstacles, pieces
from .checks import find_engine, rehearse
from .mark import mark_of
from .program import Ended, Program, Setting, remove
from .shield import LATELY_SECONDS

# A look at what the program has open comes early, and then ever more seldom.
_FIRST_LOOK, _RAREST_LOOK = 1.0, 30.0
_TRIAL_SECONDS = 3.0
_LAST_TRIES = 3

_Attempt = Callable[[Callable[[], object], str], None]
"""Does something, and warns with that text and the cause if it fails."""


class Images:
    """The constructor refuses what cannot work, and is for before the run starts."""

    _program: Program

    def __init__(self, options: RunOptions, folder: Folder, signals: Signals) -> None:
        self.engine = find_engine(options)
        self._options, self._folder, self._name = options, folder, options.command[0]
        self._warn = cache(options.warn)
        isolated = rehearse(self.engine)
        self._setting = Setting(
            self.engine,
            isolated,
            options.folder,
            options.cwd,
            self._warn,
            lambda: signals.first is not None,
        )
        self.has_finished = False
        """Whether the program has exited 0 just after a warning, and not because of it."""
        self._lock = threading.Lock()
        self._stands_still = False
        """Whether the program has not run since the latest image."""

    def start(self, env: Mapping[str, str], progress: JobProgress) -> Child:
        """From the image in the checkpoint that has just been restored, if there is one."""
        restored = Path(os.fsdecode(self._folder.locate(IMAGE)))
        try:
            if IMAGE in progress.entries:
                self._restart(env, f"checkpoint {progress.newest}", restored)
            else:
                self._program = Program(self._setting, self._options.command, env)
        except OSError as error:
            raise local_failure("use", error.filename or self._folder.name, error) from None
        finally:
            remove(restored)
        return self._program.child

    def _restart(self, env: Mapping[str, str], which: str, restored: Path) -> None:
        folder = self._setting.new_folder()
        try:
            note = pieces.join(restored, folder)
            nodes.remake(note, self._folder, folder)
            if not note["isolated"]:
                self._setting = self._setting._replace(isolated=False)
            self._program = Program(self._setting, self._options.command, env, (folder, note))
        except (CheckpointError, FileNotFoundError, ValueError) as error:
            raise Incompatible(
                f"the process image in {which} cannot be restarted: {error}; the job is as it was, "
                "so mend that or try another host, or go back one checkpoint with `ckpt reject`"
            ) from None
        finally:
            remove(folder)
        if note["command"] != self._program.command:
            self._warn("the image goes on with the command that it began with, not with this one")

    def close(self) -> None:
        self._program.close()
        if self._program.child.poll() == 0:
            with suppress(OSError):
                os.rmdir(self._folder.locate(TEMPORARY))

    def supervise(self, serve: Serve, queue: StoreQueue, signals: Signals, saves: Saves) -> None:
        """Returns when the program has ended, or its last image waits in the queue."""
        child = self._program.child

        def attempt(action: Callable[[], object], failure: str) -> None:
            try:
                action()
            except CheckpointError as error:
                # The program's end may be the cause, and may take a moment to show.
                patience = 5 if isinstance(error, Ended) else 0.1
                if not serve(lambda: child.poll() is not None, time.monotonic() + patience):
                    saves.failed(error)
                    self._options.warn(f"{failure}: {error}")

        self._until_warned(serve, attempt, queue, signals)
        if signals.first is not None and child.poll() is None:
            self._options.tell(
                f"got {signals.first.name}; taking an image of {self._name}, with "
                f"{format_time(signals.left or 0)} to store it"
            )
            save = partial(self._save_at_last, serve, queue, signals)
            attempt(save, f"{self._name} is stopped with no new image")
        if signals.first is not None and child.poll() == 0:
            is_recent = time.monotonic() - signals.first_at < LATELY_SECONDS / 2
            self.has_finished = is_recent and not self._program.may_have_heard()

    def _until_warned(
        self, serve: Serve, attempt: _Attempt, queue: StoreQueue, signals: Signals
    ) -> None:
        every, looks = self._options.every or math.inf, pauses(_FIRST_LOOK, _RAREST_LOOK)
        now = time.monotonic()
        due, look, trial = now + every, now + next(looks), now + _TRIAL_SECONDS

        def is_over() -> bool:
            return self._program.child.poll() is not None or signals.first is not None

        while not serve(is_over, min(due, look, trial)):
            if (now := time.monotonic()) >= look:
                attempt(self._look, f"cannot see what {self._name} has open")
                look = now + next(looks)
            elif now >= due:
                # One image at a time is enough for the disk, and for the link.
                serve(lambda: is_over() or (queue.tried and not self._stands_still), math.inf)
                if not is_over():
                    save = partial(self._save, queue, signals)
                    attempt(save, f"no image was taken, and {self._name} goes on")
                due, trial = time.monotonic() + every, math.inf
            elif now >= trial:
                attempt(self._try_out, f"an eviction would now lose the work of {self._name}")
                trial = math.inf

    def _save_at_last(self, serve: Serve, queue: StoreQueue, signals: Signals) -> None:
        with self._lock:
            if self._stands_still:
                return None
        for _ in range(_LAST_TRIES - 1):
            with suppress(CheckpointError):
                return self._save(queue, signals)
            # An earlier image may take up the room that this one needs.
            serve(lambda: queue.tried, time.monotonic() + (signals.left or 0) / 3)
        return self._save(queue, signals)

    def _look(self) -> None:
        for thing in () if self._stands_still else sorted(self._program.open_things()):
            if text := obstacles.warning(thing, self.engine, self._folder, self._setting.seen_as):
                self._warn(text)

    def _try_out(self) -> None:
        with ExitStack() as stack:
            self._program.dump(self._new_folder(stack))
            self._program.go_on()

    def _new_folder(self, stack: ExitStack) -> Path:
        try:
            stack.callback(remove, folder := self._setting.new_folder())
        except OSError as error:
            raise local_failure("write to", self._folder.name, error) from None
        return folder

    def _save(self, queue: StoreQueue, signals: Signals) -> None:
        """After a warning the program never runs again, so no file needs a copy."""
        program, options = self._program, self._options
        with ExitStack() as stack:
            note = program.dump(folder := self._new_folder(stack))
            self._stands_still = True
            with ExitStack() as on_failure:
                on_failure.callback(self._go_on, None)
                program.flush()
                most = -1 if signals.first else math.inf
                snapshot = Snapshot(
                    self._folder, options.append_only, self._warn, None, most, notes_fifos=True
                )
                on_failure.callback(snapshot.close)
                if is_fixed := snapshot.steady().is_fixed:
                    self._go_on(signals)
                note |= {"isolated": self._setting.isolated, "command": program.command}
                note |= nodes.describe(snapshot)
                with snapshot.closed_on_error():
                    snapshot.attach(pieces.cut(self.engine, folder, note), mark_of(self.engine))
                on_failure.pop_all()
            snapshot.on_close(stack.pop_all().close)
        if not (is_fixed or signals.first):
            self._warn(
                f"{options.folder} has no room for a copy of its files, so {self._name} waits "
                "while each image is stored; make room, or name what it only reads in --exclude"
            )
            snapshot.on_close(partial(self._go_on, signals))
        queue.submit(QueuedStore(snapshot))

    def _go_on(self, unless_warned: Signals | None) -> None:
        with self._lock:
            if self._stands_still and not (unless_warned and unless_warned.first):
                self._stands_still = False
                self._program.go_on()
