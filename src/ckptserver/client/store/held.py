"""Finding a block of the previous checkpoint by its digest, wherever it lies there."""

from array import array
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate

from ...model.blocks import DIGEST_SIZE

_FREE = -1


class BlockIndex:
    """A hash table of offsets into the joined digests. A dict would take five times the memory."""

    def __init__(self, files: Mapping[str, bytearray]) -> None:
        self._paths = list(files)
        self._starts = array("q", accumulate(map(len, files.values()), initial=0))
        self._digests = digests = b"".join(files.values())
        self._slots = array("q", [_FREE]) * (2 * len(digests) // DIGEST_SIZE + 1)
        for start in reversed(range(0, len(digests), DIGEST_SIZE)):  # so the first of equals stays
            self._slots[self._slot(digests[start : start + DIGEST_SIZE])] = start

    def _slot(self, digest: bytes) -> int:
        """The one that has this digest, or else the free one where it belongs."""
        slot = hash(digest) % len(self._slots)
        while (start := self._slots[slot]) != _FREE and not self._digests.startswith(digest, start):
            slot -= 1  # past the first slot comes the last
        return slot

    def find(self, digest: bytes) -> tuple[str, int] | None:
        """The path of a file that has this block, and the block's index in it."""
        if (start := self._slots[self._slot(digest)]) == _FREE:
            return None
        file = bisect_right(self._starts, start) - 1
        return self._paths[file], (start - self._starts[file]) // DIGEST_SIZE
