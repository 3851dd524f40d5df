"""Telling a checkpoint with progress from one without."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from ..model.blocks import digest_of
from ..model.tree import FILE, Entry
from .workdir.patterns import Patterns


def _digest(files: Iterable[tuple[bytes, bytes]]) -> str:
    each = (digest_of(path + b"\0" + fact) for path, fact in sorted(files))
    return digest_of(b"".join(each)).hex()[:16]


class Content(NamedTuple):
    """Digests of a checkpoint: of its append-only files, of the others, and of their mtimes."""

    logs: str = ""
    state: str = ""
    times: str = ""

    @classmethod
    def of(cls, entries: Iterable[Entry], append_only: Patterns) -> Self:
        files = [entry for entry in entries if entry.kind == FILE]
        others = [entry for entry in files if not append_only.cover(entry.path)]
        return cls(
            _digest((each.path, each.digests) for each in files if append_only.cover(each.path)),
            _digest((each.path, each.digests) for each in others),
            _digest((each.path, b"%d" % each.mtime_ns) for each in others),
        )

    def is_past(self, before: "Content") -> bool:
        """A longer log counts, unless the program has written its state again with no change."""
        return self.state != before.state or (
            self.logs != before.logs and self.times == before.times
        )
