"""The watched files: which are open, who writes them, and which have been closed."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ....notes import Doubt
from ...folder import Folder
from ..changes import Change, Kind
from .roster import Roster
from .sample import Growth, Sample, is_surely_closed, sample
from .writing import SETTLE_SHRUNK_SECONDS, Writing

_SIZES_REMEMBERED = 8
_FILES_REMEMBERED = 1 << 14
_LONGEST_BETWEEN_LOOKS = 0.1


class Files:
    def __init__(
        self, folder: Folder, roster: Roster, clock: Callable[[], float], there: list[bytes]
    ) -> None:
        self.open: dict[bytes, Writing] = {}
        """With those that were closed empty, and wait for their content."""
        self.closed: dict[bytes, Writing] = {}
        """The latest of each file."""
        self.cycle = 0
        """How many saves have begun."""
        self.outruns = 0
        """How many closes the program has followed with a write before we looked."""
        self._folder = folder
        self._roster = roster
        self._clock = clock
        self.known = {path: found for path in there if (found := sample(folder.locate(path)))}
        """Each file as it was last closed, or as it was found."""
        self._sizes: dict[bytes, deque[int]] = {}
        self._full_sizes = {path: each.size for path, each in self.known.items()}
        self._closing: set[bytes] = set()
        self._written: set[bytes] = set()
        self._next_look = 0.0

    def is_known(self, path: bytes) -> bool:
        return path in self.known

    def is_rewritten(self, path: bytes) -> bool:
        return path in self._sizes

    def note(self, change: Change) -> bool:
        """Returns whether a writing begins with it."""
        kind, path = change.kind, change.path
        if kind is Kind.GONE:
            self._closing.discard(path)
            self.open.pop(path, None)
            self.closed.pop(path, None)
            return False
        if (old := self.open.get(path)) and old.is_emptied and kind is not Kind.CLOSED:
            old.is_emptied = False
            if self._clock() > old.written_at + SETTLE_SHRUNK_SECONDS:
                del self.open[path]  # whoever emptied it has no part in this save
        begins = path not in self.open or path in self._closing
        if kind in (Kind.CREATED, Kind.WRITTEN):
            if kind is Kind.CREATED and self._needs_no_close(path):
                return False
            self.outruns += path in self._closing
            self._closing.discard(path)
        elif path in self.open:
            self._closing.add(path)
            return False
        elif sample(self._folder.locate(path)) in (None, self.known.get(path)):
            return False  # nothing was written, not even through a mapping
        else:
            self._closing.add(path)
        writing = self.open.setdefault(path, Writing(path, self._clock()))
        writing.written_at = self._clock()
        self._written.add(path)
        return begins

    def _needs_no_close(self, path: bytes) -> bool:
        with suppress(OSError):
            status = os.lstat(location := self._folder.locate(path))
            return status.st_nlink > 1 or sample(location) is None
        return True

    def move(self, writing: Writing, path: bytes) -> None:
        """For one whose file has been renamed."""
        writing.path = path
        self.open.pop(path, None)
        if writing.sample is None:
            self.open[path] = writing
            self._closing.add(path)
        else:
            self.closed[path], self.known[path] = writing, writing.sample

    def settle(self) -> list[Writing]:
        """After each batch of changes. Returns the writings that have been closed."""
        closing, written, self._closing, self._written = self._closing, self._written, set(), set()
        for path in written | closing:
            if (before := self.closed.get(path)) and before.sequel in (None, Growth.NONE):
                assert before.sample is not None
                before.sequel = before.sample.growth(self._folder.locate(path))
        in_doubt = {path for path in closing if not is_surely_closed(self._folder.locate(path))}
        is_new = any(
            path in self.open and not self.open[path].holders for path in written - closing
        )
        held = set()
        if in_doubt or (
            self.open.keys() - closing and (is_new or self._clock() >= self._next_look)
        ):
            held = self._find_holders(self.open.keys() - (closing - in_doubt))
        for writing in self.open.values():
            writing.bystanders = {each for each in writing.bystanders if each.status != 0}
            writing.bystanders.update(self._roster.members.values())
        return [done for path in sorted(closing - held) if (done := self._close(path))]

    def _find_holders(self, among: set[bytes]) -> set[bytes]:
        """Often at first, since a shell opens the file before it starts the command."""
        began, inodes, held = self._clock(), {}, set()
        for path in among:
            with suppress(OSError):
                inodes[os.lstat(self._folder.locate(path)).st_ino] = path
        names = {inode: os.path.basename(path) for inode, path in inodes.items()}
        for inode, process in self._roster.writers(names):
            self.open[inodes[inode]].add_holder(process)
            held.add(inodes[inode])
        now = self._clock()
        age = now - max(each.began for each in self.open.values())
        self._next_look = now + max(
            min(age / 4, _LONGEST_BETWEEN_LOOKS), min(age, 9 * (now - began))
        )
        return held

    def _close(self, path: bytes) -> Writing | None:
        found, known = sample(self._folder.locate(path)), self.known.get(path)
        if found and not found.size and known and known.size:
            self.open[path].is_emptied = True
            return None
        writing, before = self.open.pop(path), self.closed.pop(path, None)
        if found is None:
            return None
        self._remember(path, found)
        if not found.size:
            return None
        is_recent = before and writing.began < before.closed_at + SETTLE_SHRUNK_SECONDS
        if before and is_recent and (before.sequel is Growth.APPENDED or before.sample == found):
            writing.continues = [before]
        self._compare_sizes(writing, found.size, known)
        writing.close(found, self._clock(), self.cycle)
        self.closed[path] = writing
        return writing

    def _compare_sizes(self, writing: Writing, size: int, known: Sample | None) -> None:
        """Numbered files are compared with each other. A size that lasts counts as full."""
        key = writing.path if known else shape(writing.path)
        sizes = self._sizes.setdefault(key, deque(maxlen=_SIZES_REMEMBERED))
        if known and known.size and not sizes:
            sizes.append(known.size)
        writing.earlier_sizes = list(sizes)
        full = self._full_sizes.get(key, max(sizes, default=0))
        if size < min(full, max(sizes, default=0)):
            writing.doubt = Doubt.SHRUNK
        self._full_sizes[key] = max(full, size) if writing.doubt else size
        sizes.append(size)

    def discount(self, torn: Writing) -> None:
        """Its size says nothing of the next one's."""
        sizes = self._sizes.get(torn.path) or self._sizes.get(shape(torn.path))
        if sizes and torn.size in sizes:
            sizes.remove(torn.size)

    def _remember(self, path: bytes, found: Sample) -> None:
        self.known.pop(path, None)
        self.known[path] = found
        if len(self.known) > _FILES_REMEMBERED:
            oldest = next(iter(self.known))
            for each in (self.known, self._sizes, self._full_sizes, self.closed):
                each.pop(oldest, None)

    def has_changed(self, path: bytes) -> bool:
        """Since its close, by a write of which inotify has yet to tell, or never will."""
        location = self._folder.locate(path)
        if (found := sample(location)) != self.known.get(path):
            return True
        if found is None or is_surely_closed(location):
            return False
        return any(self._roster.writers({found.inode: os.path.basename(path)}))


def shape(path: bytes) -> bytes:
    """What numbered files have in common. It is no path, since it begins with a slash."""
    return b"/" + path.translate(None, b"0123456789")
