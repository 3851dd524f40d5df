"""When the program is asked to save, and what its user is told if it does not answer."""

import math
import time
from collections.abc import Callable

from ...config.units import format_time
from ..options import RunOptions
from .ways import Way

_RETRY_SECONDS = 0.2
# A second request in the middle of a save ends many programs, so an answer gets this long at least.
_PATIENCE = 10.0
_LONGEST_SILENCE = 300.0
# A program that stops when it is asked may tidy up for this share of --every after its save.
_TIDYING_SHARE = 0.1


class Asker:
    def __init__(self, way: Way, options: RunOptions, is_saving: Callable[[], bool]) -> None:
        self._way = way
        self._options = options
        self._is_saving = is_saving
        self._every = options.every or math.inf
        self._patience = _PATIENCE
        self._due = time.monotonic() + self._every
        self._last = self._by_another = False
        self._wanted_at: float | None = None
        self._told: set[str | None] = set()
        self.asked_at: float | None = None
        """When the request went out that has had no answer yet."""
        self.answers = 0
        self.answered_request = -math.inf
        """When the request went out that was answered last."""
        self._stops_by = -math.inf

    @property
    def wake_at(self) -> float:
        return min(self._due, time.monotonic() + _RETRY_SECONDS) if self._wanted_at else self._due

    @property
    def is_waiting(self) -> bool:
        return self._wanted_at is not None

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @property
    def may_have_stopped_it(self) -> bool:
        """Whether an exit just now may be how the program answers. Two answers show it goes on."""
        is_open = self.asked_at is not None and not self.answers
        return is_open or (self.answers == 1 and time.monotonic() < self._stops_by)

    def ask_last(self, moment: float) -> None:
        """From now on there is no timer. A request that is under way has until `moment`."""
        self._last, self._every, self._wanted_at = True, math.inf, time.monotonic()
        if self.asked_at is None or self._way.trouble():
            self.asked_at, self._due = None, 0
        else:
            self._due = min(moment, self.asked_at + self._patience)

    def note_asked(self) -> None:
        """By someone else."""
        self.asked_at, self._by_another = time.monotonic(), True

    def serve(self, store_is_busy: bool) -> None:
        """A save that the store has no time for would only stop the program."""
        now = time.monotonic()
        if now >= self._due:
            self._due = now + _RETRY_SECONDS
            if self._last or not store_is_busy:
                self._wanted_at = self._wanted_at or now
                if not self._is_saving():
                    self._ask(now)
        if self._wanted_at and not self._last:
            self._check_silence(now - self._wanted_at)

    def _ask(self, now: float) -> None:
        if self._way.ask():
            self.asked_at, self._due = now, now + max(self._every, self._patience)

    def answered(self, began_at: float) -> None:
        """The program has saved, be it unasked. The timer counts from here, so that it can work."""
        now = time.monotonic()
        if self.asked_at is not None and began_at < self.asked_at and not self._by_another:
            return
        self._by_another = False
        if self.asked_at is not None:
            self._patience = max(_PATIENCE, 3 * (now - self.asked_at))
            self.answers, self.answered_request = self.answers + 1, self.asked_at
            self._stops_by = now + max(self._patience, _TIDYING_SHARE * self._every)
        elif self._last and self._due < math.inf:
            self._due = 0
            return
        self.asked_at = self._wanted_at = None
        self._told.clear()
        self._due = now + self._every

    def _check_silence(self, seconds: float) -> None:
        trouble = self._way.trouble()
        limit = min(max(self._every, self._patience), _LONGEST_SILENCE)
        is_late = seconds >= limit and not self._is_saving()
        if (is_late or (trouble and self.asked_at)) and trouble not in self._told:
            self._told.add(trouble)
            self._options.warn(f"no save has come: {self.cause()}")

    @property
    def has_failed(self) -> bool:
        """Whether waiting for an answer has no point."""
        waited = time.monotonic() - (self._wanted_at or math.inf)
        return bool(self._way.trouble()) and waited > _PATIENCE / 2 and not self._is_saving()

    def cause(self) -> str:
        if trouble := self._way.trouble():
            return trouble
        options = self._options
        waited = format_time(time.monotonic() - (self._wanted_at or time.monotonic()))
        asked = f"{options.command[0]} was asked {waited} ago"
        if self._is_saving():
            return f"{asked}, and is still saving; allow more with --deadline"
        if not options.folder:
            return f"{asked}, and has stored nothing; if it saves to files, add --dir"
        if patterns := ", ".join(options.watch.texts + options.watch_closed.texts):
            return f"{asked}, and has not saved {patterns}; check the pattern, and how it is asked"
        return (
            f"{asked}, but nothing says when it has saved; name its file in --watch-closed or "
            "--watch, or have it or --save-command call `ckpt commit`"
        )
