"""Whether a job has progressed.

`ckpt run` stores unchanged content too. So it notes in each checkpoint's metadata what the
checkpoint before held, and which run last stored something new.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Self

from ..blocks import digest_of
from ..tree import FILE, Entry

NOTE_KEY = "ckpt-run.before"
# Two causes of an overdue checkpoint. A run's further checkpoints do not end the first, since they
# are what it complains of. The second says that it has ended.
UNCHANGED, OVER = "unchanged", "over"
# While a checkpoint is overdue, its run says so at least this often.
OVERDUE_REPEAT_SECONDS = 12 * 3600


def _digest(files: Iterable[tuple[bytes, bytes]]) -> str:
    each = (digest_of(path + b"\0" + fact) for path, fact in sorted(files))
    return digest_of(b"".join(each)).hex()[:16]


class Content(NamedTuple):
    """Digests of a checkpoint: of its append-only files, of the others, and of their mtimes."""

    logs: str = ""
    state: str = ""
    times: str = ""

    @classmethod
    def of(cls, entries: Iterable[Entry], append_only: Callable[[bytes], bool]) -> Self:
        files = [entry for entry in entries if entry.kind == FILE]
        others = [entry for entry in files if not append_only(entry.path)]
        return cls(
            _digest((each.path, each.digests) for each in files if append_only(each.path)),
            _digest((each.path, each.digests) for each in others),
            _digest((each.path, b"%d" % each.mtime_ns) for each in others),
        )

    def is_past(self, before: "Content") -> bool:
        """A longer log counts, unless the program has written its state again with no change."""
        return self.state != before.state or (
            self.logs != before.logs and self.times == before.times
        )


def progress_note(run: int, before: Content) -> dict[str, str]:
    return {NOTE_KEY: " ".join((str(run), *before))}


def last_progress(
    meta: Mapping[str, str], stored_by: int, is_repeat: Callable[[int, Content], bool]
) -> int:
    """The run that stored a checkpoint, or the one in its note if it holds nothing new."""
    run, *digests = meta.get(NOTE_KEY, "").split(" ")
    before = Content(*digests) if len(digests) == 3 else Content()
    noted = run.isdecimal() and len(run) < 19
    return int(run) if noted and is_repeat(int(run), before) else stored_by
