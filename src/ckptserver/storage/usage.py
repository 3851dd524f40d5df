"""What things take on a disk. These are ext4's figures, so that every server counts alike."""

from functools import lru_cache

from attrs import define, setters

from ..model.job import JobState
from ..model.limits import FREE_OVERHEAD
from ..model.summary import Summary
from . import history

DISK_BLOCK = 4096
FILE_COST = 512
"""An inode and a name."""
FOLDER_COST = FILE_COST + DISK_BLOCK
# A summary without its metadata, or a line of a history.
_LINE_BYTES = 512


@define(unsafe_hash=True, on_setattr=setters.NO_OP)
class Usage:
    """Never changed. It is not frozen, since a commit makes dozens and that is far slower."""

    data: int = 0
    overhead: int = 0
    """Manifests, records, folders, inodes, and the unused ends of files' last disk blocks."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(self.data + other.data, self.overhead + other.overhead)

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(self.data - other.data, self.overhead - other.overhead)

    def at_least(self, other: "Usage") -> "Usage":
        return Usage(max(self.data, other.data), max(self.overhead, other.overhead))

    @property
    def total(self) -> int:
        return self.data + self.overhead

    @property
    def counted(self) -> int:
        """What a quota counts, if this is all that one owner has."""
        return self.data + max(self.overhead - FREE_OVERHEAD, 0)


NOTHING = Usage()


def padding(size: int) -> int:
    return -size % DISK_BLOCK


def _file(size: int) -> int:
    return FILE_COST + size + padding(size)


def checkpoint_overhead(manifest_bytes: int) -> int:
    """Its two folders and its manifest, but nothing for the files in it."""
    return 2 * FOLDER_COST + _file(manifest_bytes + _LINE_BYTES)


def checkpoint_usage(summary: Summary) -> Usage:
    if summary.overhead is not None:
        return Usage(summary.stored_bytes, summary.overhead)
    # The first release noted no overhead, so each file is taken to waste a disk block.
    pairs = (*summary.meta.items(), *summary.require.items())
    each_part = checkpoint_overhead(summary.entries_bytes + sum(len(k + v) for k, v in pairs))
    estimate = each_part * (summary.parts or 1) + summary.files * FOLDER_COST
    return Usage(summary.stored_bytes, estimate)


def checkpoints_usage(summaries: list[Summary]) -> Usage:
    overhead = sum(each.overhead or checkpoint_usage(each).overhead for each in summaries)
    return Usage(sum(each.stored_bytes for each in summaries), overhead)


@lru_cache(16)
def job_overhead(events: int = 1) -> Usage:
    """Its folder, its record and its history."""
    lines = min(max(events, 1) * _LINE_BYTES, history.MAX_BYTES)
    return Usage(0, FOLDER_COST + _file(_LINE_BYTES) + _file(lines))


def job_usage(state: JobState) -> Usage:
    """Without what is pending. A tombstone is not counted, since its owner cannot free it."""
    own = job_overhead(state.record.run + state.highest) if state.exists else NOTHING
    return own + checkpoints_usage([*state.summaries.values()])
