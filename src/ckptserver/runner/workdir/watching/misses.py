"""Telling the user of saves that the watch cannot take for saves, with the cause and the cure."""

import math
import os
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from ....model import paths
from ....system.disk import mounts
from ..folder import Folder
from ..patterns import Patterns
from .changes import Change, Kind

# A temporary file may match the pattern too, and shows what it is by being renamed.
_RENAME_WITHIN = 2.0
_FILLED_WITHIN = 60.0
_FIRST_LISTING = 2.0
_LONGEST_BETWEEN_LISTINGS = 300.0

_IN_PLACE = (
    "{path} was written in place, and --watch sees only renames; name it in --watch-closed "
    "instead, write it under another name and rename it, or call `ckpt commit`"
)
_FILLED = (
    "the folder {path} was filled in place, and --watch sees only renames; name it in "
    "--watch-closed instead, fill it under another name and rename it, watch a file in it that is "
    "renamed last, or call `ckpt commit`"
)
_NEAR = (
    "the program has written {path}, which {option} {patterns} does not match; if that is its "
    "save, give {option} a pattern that does, or call `ckpt commit`"
)
_ELSEWHERE = (
    "{path} was changed from another host, and {option} sees only {event}s on this one; have "
    "a process on this host make the {event}, or call `ckpt commit` here"
)


class Misses:
    def __init__(
        self,
        folder: Folder,
        patterns: Patterns,
        warn: Callable[[str], None],
        there: list[bytes],
        closes: bool = False,
    ) -> None:
        self._option, self._event = ("--watch-closed", "close") if closes else ("--watch", "rename")
        self.likely_cause: str | None = None
        self._folder = folder
        self._patterns = patterns
        self._warn = warn
        self._has_seen_save = False
        self._last_save = b""
        self._said: set[str] = set()
        # By path: the message, when it is due, and how far further writes may put that off.
        self._suspects: dict[bytes, tuple[str, float, float]] = {}
        # Where inotify may be blind, the watched files are listed until it has seen a save.
        self._lists = mounts.may_be_shared(folder.path)
        self._listed = self._listing(there) if self._lists else {}
        self._touched: set[bytes] = set()
        self._touched_before: set[bytes] = set()
        self._began = time.monotonic()
        self._next_listing = self._began + _FIRST_LISTING

    def saved(self, path: bytes) -> None:
        self.likely_cause, self._has_seen_save, self._last_save = None, True, path
        self._lists = False
        self._suspects = {
            each: suspect
            for each, suspect in self._suspects.items()
            if suspect[0] != _NEAR and each not in paths.lineage(path)
        }

    def touch(self, path: bytes) -> None:
        """Of a change on this host that is no miss."""
        if self._lists:
            self._touched.update(paths.lineage(path))

    def note(self, change: Change) -> None:
        """Of a change that is no save."""
        kind, path = change.kind, change.path
        top = next(filter(self._patterns.match, paths.lineage(path)), None)
        if self._lists and top is not None:
            self._touched.update(paths.lineage(path), change.contents)
        if kind is Kind.GONE:
            for each in [each for each in self._suspects if path in paths.lineage(each)]:
                del self._suspects[each]
        elif top is None:
            is_done = kind in (Kind.RENAMED, Kind.CLOSED, Kind.FOUND)
            # Beside its restart file, a program writes others in place, such as restart.wfn.
            strict = self._event == "close"
            if is_done and len(self._suspects) < 8 and self._patterns.nearly_match(path, strict):
                self._suspect(path, _NEAR)
        elif top != path:
            if top != self._last_save:
                self._suspect(top, _FILLED, _FILLED_WITHIN)
        elif kind is Kind.CLOSED or (kind is not Kind.WRITTEN and self._is_done(change)):
            self._suspect(path, _IN_PLACE)

    def _is_done(self, arrival: Change) -> bool:
        """Whether no close will follow, as for a link."""
        with suppress(OSError):
            status = os.lstat(self._folder.locate(arrival.path))
            is_link = stat.S_ISLNK(status.st_mode) or status.st_nlink > 1
            return not stat.S_ISDIR(status.st_mode) and (is_link or arrival.kind is Kind.FOUND)
        return False

    def _suspect(self, path: bytes, message: str, patience: float = 0) -> None:
        due = time.monotonic() + _RENAME_WITHIN
        latest = self._suspects[path][2] if path in self._suspects else due + patience
        self._suspects[path] = message, min(due, latest), latest

    def _listing(self, among: Iterable[bytes]) -> dict[bytes, tuple[int, int]]:
        found = {}
        with suppress(OSError):
            for path in filter(self._patterns.match, among):
                with suppress(OSError):
                    status = os.lstat(self._folder.locate(path))
                    found[path] = status.st_mtime_ns, status.st_size
        return found

    def report(self, catch_up: Callable[[], object], last: bool = False) -> None:
        """`catch_up` gives us the changes so far."""
        now = math.inf if last else time.monotonic()
        if self._lists and now >= self._next_listing:
            self._compare_listings(catch_up)
        for path, (message, due, _) in list(self._suspects.items()):
            if due <= now:
                del self._suspects[path]
                self._say(message, path)

    def _compare_listings(self, catch_up: Callable[[], object]) -> None:
        began = time.monotonic()
        before, self._listed = self._listed, self._listing(path for path, _ in self._folder.walk())
        catch_up()
        for path, _ in self._listed.items() - before.items():
            if self._lists and path not in self._touched and path not in self._touched_before:
                self._say(_ELSEWHERE, path)
        self._touched_before, self._touched = self._touched, set()
        now = time.monotonic()
        pause = min((now - self._began) / 4, _LONGEST_BETWEEN_LISTINGS)
        self._next_listing = now + max(pause, _FIRST_LISTING, 20 * (now - began))

    def _say(self, message: str, path: bytes) -> None:
        patterns = ", ".join(self._patterns.texts)
        self.likely_cause = message.format(
            path=paths.shown(path), patterns=patterns, option=self._option, event=self._event
        )
        # Beside saves that do match, a near name is likely a backup.
        if message not in self._said and not (message == _NEAR and self._has_seen_save):
            self._said.add(message)
            self._warn(self.likely_cause)
