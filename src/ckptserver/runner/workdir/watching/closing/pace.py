"""Where one save ends and the next begins, for a program that hardly rests between them."""

from collections import deque
from itertools import pairwise

from .files import shape
from .sample import Growth
from .writing import SETTLE_SECONDS, Writing

_REMEMBERED = 16
_FILES_OF_A_SAVE = 4096
# For so long, a file that grows with each close is taken for one save that comes in pieces.
_LONGEST_IN_PIECES = 10.0


class Pace:
    def __init__(self) -> None:
        self._first = b""
        self._since_first = 0
        self._rests: deque[float] = deque(maxlen=_REMEMBERED)
        self._busy_since = 0.0

    def begin(self, path: bytes, is_new: bool, rest: float, now: float) -> bool:
        """Whether a save begins with this file: after a long rest, or with the usual first one."""
        if rest >= SETTLE_SECONDS or self._since_first > _FILES_OF_A_SAVE:
            self._first, self._since_first, self._busy_since = path, 0, now
            self._rests.clear()
            return True
        self._rests.append(rest)
        self._since_first += 1
        if path != self._first and not (is_new and shape(path) == shape(self._first)):
            # The first file may have been written only once.
            if self._since_first > _REMEMBERED and not is_new and rest == max(self._rests):
                self._first, self._since_first = path, 0
            return False
        self._since_first = 0
        return rest >= max(self._rests) / 2

    def is_piece(self, writing: Writing) -> bool:
        """Whether more of the same save is likely to have followed its close."""
        sizes = [*writing.earlier_sizes, writing.size]
        if writing.sequel is Growth.APPENDED:
            only_grows = sizes == sorted(sizes)
            return not (only_grows and writing.closed_at > self._busy_since + _LONGEST_IN_PIECES)
        return writing.size < max(sizes) and any(a < b for a, b in pairwise(sizes))
