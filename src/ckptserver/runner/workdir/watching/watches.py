"""--watch and --watch-closed together, as the loop that serves the program sees them."""

import math
import os
import select
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from ....model import paths
from ...notes import SAVED
from ...options import RunOptions
from ..folder import Folder
from ..snapshot import Snapshot
from .closing.closes import Closes
from .closing.roster import StatusOf
from .closing.sample import Sample
from .taken import Taken
from .watcher import Watcher


class Watches(ExitStack):
    def __init__(
        self,
        folder: Folder,
        options: RunOptions,
        warn: Callable[[str], None],
        paused: Callable[[], AbstractContextManager[object]],
        status_of: StatusOf,
    ) -> None:
        """The program stands still inside `paused`."""
        super().__init__()
        self._folder = folder
        self._append_only = options.append_only
        self._warn = warn
        self._renames: Watcher | None = None
        self._closes: Closes | None = None
        self._names = {os.fsencode(os.path.normpath(each)) for each in options.watch_closed.texts}
        self._before: dict[bytes, Sample] = {}
        self._events = self.enter_context(select.epoll())
        if options.watch:
            self._renames = Watcher(folder, options.watch, warn, paused, options.watch_closed)
        if options.watch_closed:
            patterns = options.watch_closed, options.append_only
            self._closes = Closes(folder, *patterns, warn, paused, status_of)
        for each in (self._renames, self._closes):
            if each is not None:
                self.callback(each.close)
                self._events.register(each, select.EPOLLIN)
        self.saved_at = -math.inf
        """When `look` last returned a save, by `time.monotonic`."""
        self.began_at = -math.inf
        """When the program had begun that save."""

    def fileno(self) -> int:
        return self._events.fileno()

    @property
    def patience(self) -> float:
        """How long the next `look` can wait if nothing changes."""
        if self._renames and self._renames.due:
            return 0.0
        return self._closes.patience if self._closes else math.inf

    @property
    def likely_cause(self) -> str | None:
        """Why changes are not becoming checkpoints, with the cure, if that can be told."""
        activity = self._renames.activity if self._renames else None
        cause = self._closes.likely_cause if self._closes else None
        return cause or (activity.likely_cause if activity else None)

    @property
    def is_saving(self) -> bool:
        """Whether a watched file is open for writing, or a close awaits its verdict."""
        return self._closes is not None and self._closes.is_saving

    def expect_save(self) -> None:
        self._before = dict(self._closes.samples) if self._closes else {}

    @property
    def may_lack_files(self) -> bool:
        """Of the expected save, unless it has closed just those that were there, or are named."""
        if self._renames or not self._closes:
            return False
        closed = {p for p, each in self._closes.samples.items() if each != self._before.get(p)}
        return bool(closed) and closed != (self._before.keys() or self._names)

    @property
    def torn(self) -> list[bytes]:
        """The watched files whose writers have failed with them."""
        return self._closes.torn if self._closes else []

    def _take(self, moment_ns: int) -> Taken:
        if self._closes:
            return self._closes.taker.take(moment_ns)
        return Taken(self._folder, self._append_only, self._warn, moment_ns)

    def look(self, hurry: bool = False) -> Snapshot | None:
        """The folder as of a save, if one is due. It may be unsteady."""
        renames, closes = self._renames, self._closes
        if closes and renames:
            closes.read()
        if renames and (taken := renames.look(self._take, hurry)):
            assert isinstance(taken, Taken)
            if closes:
                closes.read()
            if not closes or closes.is_whole:
                self.saved_at = self.began_at = time.monotonic()
                taken.notes[SAVED] = paths.to_text(renames.saved)
                return taken
            taken.close()
            closes.renamed(renames.saved)
        if closes and (taken := closes.look()):
            self.saved_at, self.began_at = time.monotonic(), closes.last_began
            return taken
        return None

    def forget(self) -> dict[str, str]:
        """The save that waits, since the whole folder is being stored. Returns notes for that."""
        notes = self._closes.forget() if self._closes else {}
        if self._renames and (saved := self._renames.forget()):
            notes[SAVED] = paths.to_text(saved)
        return notes
