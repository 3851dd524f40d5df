"""Noticing a rename onto a watched name, and taking the folder as it was just then.

The files that the program has written lately are held at once, since it may soon write them again.
The rest of the folder can then take its time, however many saves come meanwhile. Each time that
the program still outruns a save, the next ones are taken with more care.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import NamedTuple

from ....model import paths
from ....model.blocks import BLOCK_SIZE
from ..folder import Folder
from ..patterns import Patterns
from ..snapshot import Snapshot
from .changes import Change, Changes, Kind
from .misses import Misses
from .save import Save, looks_renamed, status_of

# The levels of care: the program is paused while its latest files are copied, or while all are.
_COPY_LATEST, _COPY_ALL = 1, 2
_LATEST_FILES = 256
_OLDER_SAVES = 16
_OVERTAKEN_IN_A_ROW = 3
# After a long look at the folder, the program and the store get this many times as long.
_REST = 3
_LONG_SECONDS = 0.1
# Each of the program's writes is an event. The kernel merges those that gather meanwhile.
_BREATHER = 0.002

Take = Callable[[int], Snapshot]


class Activity(NamedTuple):
    """The last change to a file of the job's that the watcher has seen."""

    at: float
    """By `time.monotonic`."""
    path: bytes
    likely_cause: str | None
    """Why changes are not becoming checkpoints, with the cure, if the watcher can tell."""


class Watcher:
    def __init__(
        self,
        folder: Folder,
        patterns: Patterns,
        warn: Callable[[str], None],
        paused: Callable[[], AbstractContextManager[object]] = nullcontext,
        in_place: Patterns | None = None,
    ) -> None:
        """The program stands still inside `paused`. --watch-closed sees to what is `in_place`."""
        self.saved = b""
        """The watched path of the last save that `look` has returned."""
        self._in_place = in_place
        self._folder = folder
        self._patterns = patterns
        self._warn = warn
        self._paused = paused
        self._changes = Changes(folder, warn)
        self._misses = Misses(folder, patterns, warn, self._changes.at_start)
        self._latest: Save | None = None
        self._in_hand: list[Save] = []
        # The watched paths that have been saves, and the name that one was last moved away to.
        self._saves = dict.fromkeys(filter(patterns.match, self._changes.at_start))
        self._retired = b""
        found = filter(None, (status_of(folder, path) for path in self._saves))
        self._saved_ns = max((status.st_ctime_ns for status in found), default=0)
        # What has changed since the last save and the one before, and whether it was in place.
        self._written: dict[bytes, bool] = {}
        self._written_before: dict[bytes, bool] = {}
        self._spoilers: set[bytes] = set()
        self._care = 0
        self._overtaken = 0
        self._rest = self._rest_ends = 0.0
        self._last_change: tuple[float, bytes] | None = None
        self._has_warned_of_loss = False

    def fileno(self) -> int:
        return self._changes.fileno()

    @property
    def due(self) -> bool:
        """After a rest, a save that is yet to come is more likely whole than one that waits."""
        save = self._latest
        rest_ends = self._rest_ends + (self._rest if save and save.snapshot else 0)
        return save is not None and time.monotonic() >= rest_ends

    @property
    def activity(self) -> Activity | None:
        """None does not prove that nothing has changed: inotify sees only this host's writes."""
        cause = self._misses.likely_cause
        last = self._last_change or (cause and (time.monotonic(), b""))
        return Activity(*last, cause) if last else None

    def forget(self) -> bytes | None:
        """The save that waits, since a later state is being stored. Returns its path."""
        saved = self._latest.watched if self._latest else None
        self._replace_latest(None)
        return saved

    def _replace_latest(self, save: Save | None) -> None:
        if self._latest is not None:
            self._latest.close()
        self._latest = save

    def _read(self) -> bool:
        """Returns whether anything had changed."""
        before = self._last_change
        # A second reading has all that came while new folders were being listed.
        for _ in range(2):
            for change in self._changes.read():
                self._note(change)
            if self._latest is None or self._latest.in_order:
                break
        if self._latest is not None:
            self._latest.in_order = True
        return self._last_change is not before

    def _note(self, change: Change) -> None:
        kind, path = change.kind, change.path
        self._last_change = time.monotonic(), path
        if kind is Kind.GONE:
            self._written.pop(path, None)
        elif kind is Kind.OVERFLOW:
            self._warn("files changed too fast to follow, so a checkpoint may be missed")
        elif kind is not Kind.CLOSED:
            self._written.pop(path, None)
            self._written[path] = kind is Kind.WRITTEN
        if change.origin is not None and self._patterns.match(change.origin):
            self._retired = path
        for save in filter(None, (*self._in_hand, self._latest)):
            save.note(change)
        if kind is Kind.RENAMED and (watched := self._brought_by(change)):
            status = status_of(self._folder, path)
            self._found_save(path, status.st_ctime_ns if status else 0, watched, observed=True)
        elif kind is Kind.FOUND and self._patterns.match(path):
            status = status_of(self._folder, path)
            if status is None or (path in self._saves and status.st_mtime_ns <= self._saved_ns):
                return
            if not looks_renamed(self._folder, path, status):
                self._note_miss(change)
            elif status.st_ctime_ns >= self._saved_ns:
                self._found_save(path, status.st_ctime_ns, [path], observed=False)
        elif kind is not Kind.FOUND or self._saves.keys().isdisjoint(paths.lineage(path)):
            self._note_miss(change)

    def _note_miss(self, change: Change) -> None:
        if self._in_place and self._in_place.cover(change.path):
            self._misses.touch(change.path)
        else:
            self._misses.note(change)

    def _brought_by(self, rename: Change) -> list[bytes]:
        """The watched paths that it has put in place. A folder with an old save in it has none."""
        if self._patterns.match(rename.path):
            return [rename.path]
        watched = [*filter(self._patterns.match, rename.contents)]
        if rename.origin is not None:
            old = (rename.origin + path[len(rename.path) :] for path in watched)
            if not self._saves.keys().isdisjoint(old):
                self._retired = rename.path
                self._remember(watched)
                return []
        return watched

    def _remember(self, watched: list[bytes]) -> None:
        self._saves.update(dict.fromkeys(watched))
        if len(self._saves) > 1 << 16:
            self._saves = dict.fromkeys(islice(self._saves, 1 << 15, None))

    def _found_save(
        self, path: bytes, moment_ns: int, watched: list[bytes], observed: bool
    ) -> None:
        self._remember(watched)
        self._saved_ns = moment_ns or self._saved_ns
        self._misses.saved(path)
        self._replace_latest(Save(self._folder, path, watched[0], moment_ns, observed))

    def look(self, take: Take, hurry: bool = False) -> Snapshot | None:
        """The folder as of the latest watched rename, if that is due. It may be unsteady."""
        has_changed = self._read()
        self._misses.report(self._read)
        if self._latest is None or not (hurry or self.due):
            self._begin_latest(take)
            time.sleep(_BREATHER * has_changed)
            return None
        began, thorough = time.monotonic(), self._care >= _COPY_ALL
        with ExitStack() as stack:
            if self._care:
                stack.enter_context(self._paused())
                self._read()
            save, self._latest = self._latest, None
            with self._working_on(save):
                snapshot = save.snapshot or self._begin(save, take)
                if not thorough:
                    stack.close()
                with snapshot.closed_on_error():
                    self._complete(save, snapshot, take, thorough)
        seconds = time.monotonic() - began
        if not self._is_worth_returning(save, snapshot, thorough):
            snapshot.close()
            return None
        if seconds > _LONG_SECONDS and not snapshot.unsteady and (thorough or self._latest):
            self._rest = _REST * seconds
            self._rest_ends = time.monotonic() + self._rest
        self.saved = save.watched
        return snapshot

    @contextmanager
    def _working_on(self, save: Save) -> Iterator[None]:
        self._in_hand.append(save)
        try:
            yield
        finally:
            self._in_hand.remove(save)

    def _begin_latest(self, take: Take) -> None:
        """For a save that has to wait its turn."""
        if self._latest is None or self._latest.snapshot is not None:
            return
        with self._paused() if self._care else nullcontext():
            self._read()
            save, self._latest = self._latest, None
            with self._working_on(save):
                self._begin(save, take)
        if self._latest is None:
            self._latest = save
        else:
            save.close()

    def _begin(self, save: Save, take: Take) -> Snapshot:
        """Hold what the program is likely to change soon."""
        save.snapshot = snapshot = take(save.moment_ns)
        save.care = self._care
        snapshot.on_change = partial(self._outrun, save)
        written = self._written_before | self._written
        latest = [*reversed(self._written), *reversed(self._written_before)]
        self._written_before, self._written = self._written, {}
        spoilers = self._spoilers.copy()
        with snapshot.closed_on_error():
            for path in (save.path, *spoilers, *latest[: None if save.care else _LATEST_FILES]):
                rewritten = path in spoilers or written.get(path)
                self._add(save, path, (math.inf if rewritten else BLOCK_SIZE) if save.care else -1)
            for path in self._below(save.path):
                self._add(save, path)
        save.is_spent |= not save.gone.isdisjoint(paths.lineage(save.path))
        return snapshot

    def _complete(self, save: Save, snapshot: Snapshot, take: Take, thorough: bool) -> None:
        snapshot.leave_out(save.is_new)
        later_at = 0.0
        # The program will soon delete its older saves, so those come before the limit on files.
        for path in () if save.is_spent or snapshot.unsteady else self._older_saves_first():
            self._add(save, path, BLOCK_SIZE if thorough else -1)
            # Later saves get at most half of the time.
            if not thorough and self._latest and (now := time.monotonic()) >= later_at:
                self._begin_latest(take)
                later_at = 2 * time.monotonic() - now
        self._read()
        snapshot.leave_out(save.is_new)

    def _older_saves_first(self) -> Iterator[bytes]:
        for older in list(islice(reversed(self._saves), _OLDER_SAVES)):
            yield older
            yield from self._below(older)
        yield from self._below(b"")

    def _below(self, top: bytes) -> Iterator[bytes]:
        if not os.path.islink(self._folder.locate(top)):
            yield from (path for path, _ in self._folder.walk(top))

    def _add(self, save: Save, path: bytes, copy_up_to: float = -1) -> None:
        snapshot = save.snapshot
        if snapshot is not None and path not in snapshot and not save.is_new(path):
            snapshot.add(path, copy_up_to)
            self._read()
            # The order of events shows what a coarse clock hides, and the clock shows mmap.
            if save.has_changed(path):
                snapshot.note_change(path)

    def _is_worth_returning(self, save: Save, snapshot: Snapshot, thorough: bool) -> bool:
        missing = sorted(path for path in save.gone if path not in snapshot)
        is_overtaken = self._latest is not None
        # Unless it was written in place, a newer rename has replaced it, or is about to.
        replaced = save.path in snapshot.unsteady and (
            is_overtaken or not save.has_changed(save.path)
        )
        if (
            save.is_spent
            or replaced
            or save.path not in snapshot
            or any(save.path in paths.lineage(path) for path in missing)
        ):
            self._overtaken += 1
            if self._overtaken >= _OVERTAKEN_IN_A_ROW:
                self._outrun(save, save.path)
            return False
        self._overtaken = 0
        needed = self._without_older_saves(save, missing)
        spoilers = snapshot.unsteady or (needed if is_overtaken else [])
        for path in spoilers:
            self._outrun(save, path)
        if spoilers and is_overtaken and not thorough:
            return False
        if needed and not self._has_warned_of_loss:
            self._has_warned_of_loss = True
            self._warn(
                f"{paths.shown(needed[0])} was deleted just after the watched rename, so the "
                "checkpoint lacks it; if a resumed run needs it, use `ckpt commit`"
            )
        return True

    def _without_older_saves(self, save: Save, missing: list[bytes]) -> list[bytes]:
        """Deleting an older checkpoint just then is usual, and no loss."""
        homes = {paths.parent(path) for path in self._saves} if missing else set()
        older = {self._retired, *homes}.difference(paths.lineage(save.path))
        return [
            path
            for path in missing
            if not self._patterns.cover(path) and older.isdisjoint(paths.lineage(path))
        ]

    def _outrun(self, save: Save, path: bytes) -> None:
        """The thread that stores calls this too."""
        self._spoilers.add(path)
        if not self._care:
            self._warn(
                f"the program changed {paths.shown(path)} before it had been read, so from now on "
                "the program is paused at each save while its files are copied"
            )
        self._care = max(self._care, save.care + 1)

    def close(self) -> None:
        self._misses.report(self._read, last=True)
        self._replace_latest(None)
        self._changes.close()
