"""Taking the folder when its watched files have been closed, and deciding whether that was a save.

The folder is taken at once, before the program can write again. That candidate is then held back
until its writers have outlived their closes, and the watched files have rested.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from .....model import paths
from ....notes import DOUBT, SAVED, Doubt
from ....processes.child import WHOLE
from ...folder import Folder
from ...patterns import Patterns
from ..changes import Change, Changes, Kind
from ..misses import Misses
from ..save import status_of
from ..taken import Taken
from . import messages
from .files import Files
from .neighbours import Neighbours
from .pace import Pace
from .roster import Roster, StatusOf
from .sample import Growth, Sample
from .taker import Candidate, Clock, Taker
from .writing import SETTLE_SECONDS, Writing

_BUSY_TICK, _IDLE_TICK, _BREATHER = 0.02, 0.25, 0.002
# Of a fast saver's closes, only some are taken at once. The others wait for a lull.
_LULL_SECONDS = 0.1
_REST = 3
# How long a save waits for a file that is open, and for how many of the other files' closes.
_PATIENCE_SECONDS, _PATIENCE_CLOSES = 10.0, 3
_STARVED_SECONDS = 3.0


class Closes:
    def __init__(
        self,
        folder: Folder,
        patterns: Patterns,
        append_only: Patterns,
        warn: Callable[[str], None],
        paused: Callable[[], AbstractContextManager[object]],
        status_of: StatusOf,
    ) -> None:
        self.last_began = -math.inf
        """Of the last save that `look` has returned, by `time.monotonic`."""
        self._folder = folder
        self._patterns = patterns
        self._append_only = append_only
        self._warn = warn
        self._clock = Clock(paused)
        self._changes = Changes(folder, warn)
        self._misses = Misses(folder, patterns, warn, self._changes.at_start, closes=True)
        self._roster = Roster(status_of)
        there = list(filter(patterns.cover, self._changes.at_start))
        self._files = Files(folder, self._roster, self._clock, there)
        self._neighbours = Neighbours(folder, self._clock)
        on_outrun = partial(self._say, messages.PAUSES)
        self.taker = Taker(folder, append_only, warn, self._files, self._neighbours, on_outrun)
        self._pace = Pace()
        self._unjudged: list[Writing] = []
        self._leaving: Writing | None = None
        # The closes that are in no checkpoint yet, the latest last, and those in no candidate.
        self._unsaved: dict[bytes, Writing] = {}
        self._untaken = Counter[bytes]()
        self._renamed: bytes | None = None
        self._current: Candidate | None = None
        self._followed: Candidate | None = None
        self._began = self._active_at = self._spoiled_at = -math.inf
        self._waiting_since: float | None = None
        self._next_take = self._next_refresh = self._read_at = 0.0
        self._touched: set[bytes] = set()
        self._cause: str | None = None
        self._said: set[str] = set()

    def fileno(self) -> int:
        return self._changes.fileno()

    @property
    def is_saving(self) -> bool:
        lately = self._clock() - _PATIENCE_SECONDS
        is_writing = any(each.written_at > lately for each in self._awaited)
        return bool(is_writing or self._untaken or self._current or self._followed)

    @property
    def is_whole(self) -> bool:
        """Whether each watched file is known to be."""
        return not (self._open or self._unjudged or self.is_saving or self.torn)

    @property
    def samples(self) -> Mapping[bytes, Sample]:
        return self._files.known

    @property
    def _awaited(self) -> list[Writing]:
        return [each for each in self._open if not each.is_left_open]

    @property
    def _open(self) -> list[Writing]:
        """An append-only file is whole at any length."""
        return [
            each for path, each in self._files.open.items() if not self._append_only.cover(path)
        ]

    @property
    def torn(self) -> list[bytes]:
        closed = self._files.closed.items()
        failed = (
            path for path, w in closed if w.culprit and w.culprit in w.holders and w.culprit.status
        )
        emptied = (
            p
            for p, w in self._files.open.items()
            if any(e.status not in (None, *WHOLE) for e in w.holders)
        )
        return sorted({*failed, *emptied})

    @property
    def patience(self) -> float:
        return _BUSY_TICK if self.is_saving or self._unjudged else _IDLE_TICK

    @property
    def likely_cause(self) -> str | None:
        for path, each in self._files.open.items() if not self._cause else ():
            if self._clock() > each.began + SETTLE_SECONDS:
                message = messages.EMPTY if each.is_emptied else messages.NEVER_CLOSED
                return message.format(path=paths.shown(path))
        return self._cause or self._misses.likely_cause

    def _say(self, message: str, path: bytes) -> str:
        """Each kind once, since numbered files have no end."""
        text = message.format(path=paths.shown(path))
        if message not in self._said:
            self._said.add(message)
            self._warn(text)
        return text

    def read(self, earlier: Sequence[Change] = ()) -> bool:
        """Returns whether anything had changed."""
        now, ended = self._clock(), self._roster.ended
        changes = [*earlier, *self._changes.read()]
        for change in changes:
            self._note(change)
        for writing in self._files.settle():
            self._note_close(writing)
        self.taker.note_rewrites(self._neighbours.settle())
        self._roster.dismiss(ended)
        self._read_at = now
        return bool(changes)

    def _note(self, change: Change) -> None:
        kind, path, files = change.kind, change.path, self._files
        leaving, self._leaving = self._leaving, None
        if kind is not Kind.CLOSED:
            self._touched.add(path)
        if kind is Kind.OVERFLOW:
            self._warn(messages.OVERFLOW)
            return self._drop_candidates()
        if kind in (Kind.GONE, Kind.RENAMED):
            for each in change.contents:
                self._note(Change(Kind.GONE if kind is Kind.GONE else Kind.FOUND, each))
        if not self._patterns.cover(path):
            self._misses.note(change)
            if not self._append_only.cover(path):
                self._neighbours.note(change, since_mark=bool(self._untaken or files.open))
            return None
        self._misses.touch(path)
        if kind is Kind.GONE:
            self._leaving = files.open.get(path) or files.closed.get(path)
            self.taker.release(path)
            if self._leaving and self._unsaved.get(path) is self._leaving:
                del self._unsaved[path]
        elif kind is Kind.RENAMED and change.origin and self._patterns.cover(change.origin):
            return self._note_move(leaving, path)
        is_new, was_closing = not files.is_known(path), path in files.open
        if files.note(change):
            self._note_beginning(
                path, is_new, is_rest=files.open.keys() == {path} and not was_closing
            )
        if kind is Kind.CLOSED and path in files.open:
            self._neighbours.mark()
        return None

    def _note_move(self, writing: Writing | None, path: bytes) -> None:
        """To a backup, or from a temporary name that matches too."""
        if writing is not None:
            self._files.move(writing, path)
            if writing.sample and not writing.is_judged:
                self._unsaved[path] = writing
                self._untaken[path] += 1

    def _note_beginning(self, path: bytes, is_new: bool, is_rest: bool) -> None:
        now = self._clock()
        # The change may have waited ever since the last reading.
        rest = self._read_at - self._active_at if is_rest else 0.0
        is_next_save = self._pace.begin(path, is_new, rest, now)
        if is_next_save:
            self._files.cycle += 1
            self._began = time.monotonic()
        if (candidate := self._current) is not None:
            self._current = None
            may_be_ahead = not candidate.is_ahead or self._is_starved or rest >= SETTLE_SECONDS
            self._follow(candidate, is_save=is_next_save and may_be_ahead)

    def _follow(self, candidate: Candidate, is_save: bool) -> None:
        if is_save and self._followed is None:
            self._followed = candidate
        else:
            candidate.taken.close()

    def _note_close(self, writing: Writing) -> None:
        path, now = writing.path, self._clock()
        self._active_at = now
        self._unjudged.append(writing)
        self._unsaved.pop(path, None)
        self._unsaved[path] = writing
        self._untaken[path] += 1
        self._waiting_since = self._waiting_since or now
        self._misses.saved(path)

    def renamed(self, path: bytes) -> None:
        """A save by --watch, which has to wait for the files that are written in place."""
        self._renamed, self._began = path, time.monotonic()
        self._untaken[path] += 1
        self._neighbours.mark()

    @property
    def _is_starved(self) -> bool:
        return self._clock() > (self._waiting_since or math.inf) + _STARVED_SECONDS

    def look(self) -> Taken | None:
        if self._is_starved and self._files.open and not (self._followed or self.taker.copies):
            self._pounce()
        began = time.monotonic()
        if began >= self._next_refresh:
            self._roster.refresh()
            self._next_refresh = began + max(_BUSY_TICK, 20 * (time.monotonic() - began))
        self._touched.clear()
        has_changed = self.read()
        self._take_if_due()
        self._judge()
        self._misses.report(self.read)
        self._warn_if_outrun()
        if has_changed and not self._files.open:
            time.sleep(_BREATHER)
        return self._ripe()

    def _pounce(self) -> None:
        """A program that reopens its file at once must be stopped before anything is looked at."""
        changes = list(self._changes.read())
        is_closed = (
            changes and changes[-1].kind is Kind.CLOSED and changes[-1].path in self._files.open
        )
        with self._clock.paused() if is_closed else nullcontext():
            self.read(changes)
            if is_closed:
                self._take_if_due()

    def _warn_if_outrun(self) -> None:
        """With no rest at all, no close is ever seen to stand."""
        if self._files.outruns:
            self._files.outruns = 0
            self._waiting_since = self._waiting_since or self._clock()
        since = self._waiting_since or math.inf
        if self._began - self._clock.lost > since + _PATIENCE_SECONDS:
            for path in [*self._files.open, *self._unsaved][:1]:
                self._cause = self._say(messages.NO_REST, path)

    def _judge(self) -> None:
        now, cycle = self._clock(), self._files.cycle
        for writing in self._unjudged:
            writing.poll()
        if self._roster.ended:  # dismiss them, or they would be suspected of the next save too
            self.read()
        for writing in self._unjudged:
            writing.judge(now, cycle)
            if writing.culprit is not None:
                self._cause = messages.spoiled(writing)
                if (kind := f"{writing.culprit.name} {writing.culprit.status}") not in self._said:
                    self._said.add(kind)
                    self._warn(self._cause)
                self._spoiled_at = writing.closed_at
                self._files.discount(writing)
        self._unjudged = [each for each in self._unjudged if not each.is_judged]
        # The other files of that save are whole, but do not belong with the ones from before.
        if any(each.began <= self._spoiled_at for each in self._unsaved.values()):
            self._unsaved = {p: w for p, w in self._unsaved.items() if w.began > self._spoiled_at}
            self._untaken = Counter(self._unsaved.keys())
            self._waiting_since = None

    def _ripe(self) -> Taken | None:
        for candidate in filter(None, (self._current, self._followed)):
            is_current = candidate is self._current
            verdict = self._verdict(candidate, is_current)
            if verdict is None:
                continue
            if is_current:
                self._current = None
            else:
                self._followed = None
            if verdict:
                if is_current:
                    self._drop_candidates()
                return self._accept(candidate)
            candidate.taken.close()
        return None

    def _verdict(self, candidate: Candidate, is_current: bool) -> bool | None:
        writings = candidate.writings
        if any(each.culprit for each in writings):
            return False
        if not all(each.is_good for each in writings):
            return None
        if is_current:
            rest = max((each.settle_seconds for each in writings), default=0)
            return True if self._read_at >= self._active_at + rest else None
        closed, opened = self._files.closed, self._files.open
        if any(
            w.sequel is Growth.NONE and closed.get(w.path) is w and w.path in opened
            for w in writings
        ):
            return None  # it may yet be appended to
        return not any(map(self._pace.is_piece, writings))

    def _accept(self, candidate: Candidate) -> Taken:
        for warning in candidate.warnings:
            self._warn(warning)
        self._unsaved = {p: w for p, w in self._unsaved.items() if w not in candidate.writings}
        self._cause = self._waiting_since = None
        self._next_take = max(self._next_take, self._clock() + _LULL_SECONDS)
        self.last_began = candidate.began
        candidate.taken.notes = self._notes(candidate.saved, candidate.writings, candidate.doubt)
        return candidate.taken

    def _notes(self, saved: bytes, writings: list[Writing], doubt: Doubt) -> dict[str, str]:
        top = [saved, *filter(self._patterns.match, paths.lineage(saved))][-1]
        doubt = max([doubt, *(each.doubt for each in writings)])
        notes = {DOUBT: f"{doubt.name.lower()} {time.time_ns()}"} if doubt else {}
        return {SAVED: paths.to_text(top), **notes}

    def _take_if_due(self) -> None:
        if not (self._unsaved or self._renamed):
            self._untaken.clear()
        if not self._untaken:
            return
        now, overlaps = self._clock(), max(self._untaken.values()) > 1
        if self._awaited and (overlaps or self.taker.copies):
            self.taker.copy_each(self._unsaved.values(), self._clock)
        if not all(map(self._can_do_without, self._awaited)):
            return
        rest = now - self._active_at
        if rest < _LULL_SECONDS and (self._followed or now < self._next_take):
            return
        if self._neighbours.half_written and rest < _PATIENCE_SECONDS and not self._is_starved:
            return
        began, is_careful = time.monotonic(), bool(self.taker.outrunners)
        with self._clock.paused() if is_careful else nullcontext():
            if is_careful:
                self.read()
            if (self._unsaved or self._renamed) and all(map(self._can_do_without, self._awaited)):
                self._take_candidate()
        self._next_take = self._clock() + _REST * (time.monotonic() - began)

    def _can_do_without(self, writing: Writing) -> bool:
        """Whether a save is to be taken although this file is open."""
        now, closes = self._clock(), max(self._untaken.values(), default=0)
        if writing.path in self._unsaved and writing.path not in self.taker.copies:
            return False
        if writing.path in self.taker.copies:
            return any(path not in self._files.open for path in self._untaken)
        first = min((each.began for each in self._unsaved.values()), default=now)
        writing.is_left_open = (
            closes > _PATIENCE_CLOSES
            or writing.began < first - _PATIENCE_SECONDS
            or now > max(writing.written_at, self._active_at) + _PATIENCE_SECONDS
        )
        return writing.is_left_open

    def _take_candidate(self) -> None:
        files, unsaved = self._files, dict(self._unsaved)
        torn = {path for path, each in files.closed.items() if each.culprit and not each.is_excused}
        unwhole = torn | {each.path for each in self._open}
        borrowed = {p: w for p, w in self.taker.copies.items() if p in unwhole and not w.culprit}
        saves = [path for path in unsaved if path not in unwhole]
        if not (saves or self._renamed):
            return
        self.taker.note_rewrites(self._neighbours.settle(thorough=True))
        ahead, new = self._neighbours.ahead, self._neighbours.new.copy()
        new -= {each for path in (*saves, self._renamed or b"") for each in paths.lineage(path)}
        writings = {*borrowed.values(), *map(unsaved.__getitem__, saves)}
        writings |= {
            w for w in self._unjudged if files.closed.get(w.path) is w and w.path not in unwhole
        }
        saved = self._renamed or saves[-1]
        candidate = Candidate(self.taker.take(), saved, list(writings), self._began)
        self._touched.clear()
        with (taken := candidate.taken).closed_on_error():
            self._untaken, untaken = Counter(), self._untaken  # an error is not tried again
            self.taker.fill(taken, saves, unwhole | new)
            for path, each in borrowed.items():
                assert each.copy is not None
                taken.borrow(path, each.copy)
            spoilers = [*filter(files.has_changed, saves), *taken.unsteady]
            self.read()
        for path in self._touched - unwhole:
            is_log = self._neighbours.is_log(path) or self._append_only.cover(path)
            if path in taken and not is_log and status_of(self._folder, path):
                spoilers.append(path)
        if spoilers or saved not in taken:
            taken.close()
            self._untaken += untaken if spoilers else Counter()
            self._renamed = self._renamed if spoilers else None
            for path in spoilers:
                self.taker.outrun(path)
            return
        self._renamed = None
        candidate.lacks(unwhole - borrowed.keys(), files)
        candidate.is_ahead_in(ahead, self._patterns)
        if self._current is not None:
            self._current.taken.close()
            self._current = None
        if borrowed or self._awaited:
            self._follow(candidate, is_save=True)
        else:
            self._current = candidate

    def _drop_candidates(self) -> None:
        for candidate in filter(None, (self._current, self._followed)):
            candidate.taken.close()
        self._current = self._followed = None

    def forget(self) -> dict[str, str]:
        """The save that waits, since the whole folder is being stored. Returns its notes."""
        self.read()
        self._judge()
        closed = self._files.closed
        spoiled = [each for each in closed.values() if each.culprit and not each.is_excused]
        torn = self.torn
        writings = [*(each for each in spoiled if each.path not in torn), *self._unsaved.values()]
        writings.sort(key=lambda each: each.closed_at)
        saved = self._renamed or (writings[-1].path if writings else None)
        for each in spoiled:
            each.is_excused = True
        self._drop_candidates()
        self._unsaved, self._untaken, self._renamed = {}, Counter(), None
        self._cause = self._waiting_since = None
        return self._notes(saved, writings, Doubt(bool(spoiled))) if saved else {}

    def close(self) -> None:
        self._misses.report(self.read, last=True)
        self._drop_candidates()
        for path in list(self.taker.copies):
            self.taker.release(path)
        self._changes.close()
