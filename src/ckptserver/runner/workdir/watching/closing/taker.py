"""Taking the folder at a close, with as much care as the program has shown to need."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from weakref import WeakSet

from .....model import paths
from ....notes import Doubt
from ...folder import Folder
from ...patterns import Patterns
from ..save import status_of
from ..taken import Taken
from . import messages
from .files import Files
from .neighbours import Neighbours
from .writing import Writing

# So much is copied at each save. The rest is only held open, until the program outruns a store.
_COPY_BYTES = 64 << 20
_FOR_EVER_NS = 1 << 63


class Clock:
    """It stands still with the program."""

    def __init__(self, paused: Callable[[], AbstractContextManager[object]]) -> None:
        self.lost = 0.0
        """How far it is behind `time.monotonic`."""
        self._pause = paused
        self._stopped_at: float | None = None

    def __call__(self) -> float:
        return (self._stopped_at or time.monotonic()) - self.lost

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._stopped_at is not None:
            yield
            return
        self._stopped_at = began = time.monotonic()
        try:
            with self._pause():
                yield
        finally:
            self.lost, self._stopped_at = self.lost + time.monotonic() - began, None


class Candidate:
    """The folder as it was at a close that may be a save."""

    def __init__(self, taken: Taken, saved: bytes, writings: list[Writing], began: float) -> None:
        self.taken = taken
        self.saved = saved
        self.writings = writings
        self.began = began
        self.doubt = Doubt.NONE
        self.warnings: list[str] = []
        self.is_ahead = False
        """Whether a file that is not watched has changed since the close."""

    def lacks(self, unwhole: set[bytes], files: Files) -> None:
        for path in sorted(unwhole)[:1]:
            is_open = path in files.open and not files.open[path].is_emptied
            message = messages.LEFT_OPEN if is_open else messages.LEFT_TORN
            self.warnings.append(message.format(path=paths.shown(path)))
            self.doubt = Doubt.SHRUNK

    def is_ahead_in(self, changed: list[bytes], patterns: Patterns) -> None:
        for path in [each for each in changed if each in self.taken][:1]:
            self.is_ahead, self.doubt = True, max(self.doubt, Doubt.UNSEEN)
            saved = ", ".join(patterns.texts)
            self.warnings.append(messages.AHEAD.format(path=paths.shown(path), saved=saved))


class Taker:
    def __init__(
        self,
        folder: Folder,
        append_only: Patterns,
        warn: Callable[[str], None],
        files: Files,
        neighbours: Neighbours,
        on_outrun: Callable[[bytes], object],
    ) -> None:
        self.outrunners: set[bytes] = set()
        """The files that have changed before they were read."""
        self.copies: dict[bytes, Writing] = {}
        """Where one watched file is always open, each is kept as it was at its own last close."""
        self._folder = folder
        self._append_only = append_only
        self._warn = warn
        self._files = files
        self._neighbours = neighbours
        self._on_outrun = on_outrun
        self._in_hand = WeakSet[Taken]()

    def take(self, moment_ns: int = _FOR_EVER_NS) -> Taken:
        """It starts empty."""
        taken = Taken(self._folder, self._append_only, self._warn, moment_ns)
        taken.is_log = self._neighbours.is_log
        self._in_hand.add(taken)
        return taken

    def note_rewrites(self, rewritten: list[bytes]) -> None:
        for path in rewritten:
            for taken in self._in_hand:
                taken.note_rewrite(path)

    def outrun(self, path: bytes) -> None:
        """The thread that stores calls this too."""
        self.outrunners.add(path)
        self._on_outrun(path)

    def fill(self, taken: Taken, saves: list[bytes], unwanted: set[bytes]) -> None:
        """What the program has written lately is copied, since it may soon write that again."""
        taken.on_change = self.outrun
        room, outrunners = _COPY_BYTES, self.outrunners.copy()
        watched = [*reversed(saves), *reversed(self._files.closed)]
        is_outrun = any(map(self._files.is_known, outrunners))
        for path in dict.fromkeys((*watched, *outrunners, *self._neighbours.latest)):
            status = status_of(self._folder, path)
            if status and unwanted.isdisjoint(paths.lineage(path)):
                is_needed = path in outrunners or (is_outrun and self._files.is_rewritten(path))
                taken.add(path, math.inf if is_needed else room)
                room -= status.st_size if status.st_size <= room else 0
        for path, _ in self._folder.walk():
            if path not in taken and unwanted.isdisjoint(paths.lineage(path)):
                taken.add(path)

    def copy_each(self, writings: Iterable[Writing], clock: Clock) -> None:
        for writing in writings:
            path = writing.path
            if path not in self._files.open and self.copies.get(path) is not writing:
                copy = self.take()
                with clock.paused(), copy.closed_on_error():
                    copy.add(path, math.inf)
                    is_good = path in copy and not (copy.unsteady or self._files.has_changed(path))
                if is_good:
                    self.release(path)
                    writing.copy, self.copies[path] = copy, writing
                else:
                    copy.close()

    def release(self, path: bytes) -> None:
        if (writing := self.copies.pop(path, None)) and writing.copy:
            writing.copy.close()
