"""What the service needs of a place that keeps checkpoints.

Every method blocks, may be called from any thread, and raises OSError or CheckpointError.
An Upload or a Reader is used by one thread at a time.
"""

import errno
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from ..model.blocks import Buffer
from ..model.errors import Damaged, reason
from ..model.fields import Fields
from ..model.job import JobState
from ..model.names import Job
from ..model.summary import Summary
from ..model.tree import Entry
from .usage import Usage

Transition = Callable[[JobState], JobState]
Steps = Generator[int, None, None]
"""Work that yields the bytes of each step, so that it can be paced and stopped."""

# A shortage of descriptors or a wrong permission says nothing about the data.
_DAMAGE_ERRNOS = {
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.ELOOP,
    errno.EIO,
    errno.EBADMSG,
    errno.EUCLEAN,
}


class ReadFault(Damaged):
    """Damage by an I/O error. It may pass, as when a lost path to a disk comes back."""


@contextmanager
def as_damage(what: str) -> Iterator[None]:
    """Turn the errors that show stored data to be lost into Damaged."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DAMAGE_ERRNOS:
            raise
        kind = ReadFault if error.errno == errno.EIO else Damaged
        raise kind(f"{what} cannot be read: {reason(error)}") from None


class Space(NamedTuple):
    free: int
    total: int


class Pending(NamedTuple):
    """A sealed upload that waits for its commit: the whole of its group, or one part of it."""

    group: str
    part: int | None
    summary: Summary


class Reader(Protocol):
    """One checkpoint, or one part of one. It stays readable until closed, even if removed.

    A fault in the stored data raises Damaged.
    """

    summary: Summary

    def manifest(self, afresh: bool = False) -> Iterator[bytes]:
        """Its entry lines, in chunks of at most one block. `afresh` does not trust a cache."""

    def open_file(self, path: bytes) -> int:
        """A descriptor of a stored file, which the caller closes. Call `fetch` before reading."""

    def fetch(self, path: bytes, offset: int, length: int) -> int:
        """Bring the start of this range into the file, at least its first block. Says how much."""

    def sibling(self, part: int) -> "Reader":
        """Another part of the same checkpoint, which can be had even if that has been removed."""

    def verify(self, entry: Entry, blocks: Collection[int]) -> Steps:
        """Compare these blocks of a file with its entry, not trusting a cache."""

    def close(self) -> None: ...


class Upload(Protocol):
    """A checkpoint in the making. Nobody sees it until `Storage.update` takes it."""

    earlier: Usage
    """The room that earlier connections have already taken."""

    def open(self) -> None: ...

    def resume(self) -> Iterator[bytes]:
        """Hash what earlier connections left. Yields manifest `blocks` lines."""

    def add_folder(self, path: bytes) -> None: ...

    def begin_file(self, path: bytes, size: int | None) -> None: ...

    def write(self, offset: int, block: Buffer, digest: bytes) -> None:
        """Add a checked block to the open file. The buffer is in use until `flush`."""

    def write_zeros(self, offset: int, size: int) -> None: ...

    def reuse(self, offset: int, size: int, digest: bytes, base: Reader | None) -> None:
        """Take a block from an earlier connection or from `base`, or raise `stale-block`."""

    def end_file(self, size: int) -> None: ...

    def add_manifest(self, lines: Buffer) -> None: ...

    def flush(self) -> None: ...

    def rest(self) -> None:
        """Close its files. They are opened again when more comes."""

    def seal(self) -> None:
        """Make all of it durable."""

    def close(self, keep: bool) -> None:
        """Let go of it. Unless committed, it is kept for a later connection or deleted."""


class Storage(Protocol):
    store_id: str

    @property
    def outage(self) -> str | None:
        """Why the storage cannot be reached just now, if it cannot. This does not block."""

    def load(self, job: Job) -> JobState: ...

    def update(self, job: Job, transition: Transition, upload: Upload | None = None) -> JobState:
        """Apply a transition atomically, and return only when its result is durable.

        The transition may be called more than once. If it adds a checkpoint, that is `upload`,
        which has been sealed.
        """

    def owners(self) -> list[str]: ...

    def jobs(self, owner: str) -> Iterator[JobState]:
        """All of an owner's jobs, tombstones too."""

    def claim_upload(self, job: Job, upload_id: str) -> Upload:
        """A new upload, or the one kept under this id. It holds no descriptor until opened."""

    def drop_uploads(self, older_than: float, owner: str | None = None) -> int:
        """Delete the kept uploads that nobody has open. Returns how many."""

    def kept_uploads(self, owner: str | None) -> Usage:
        """Of one owner, or of all."""

    def upload_owners(self) -> list[str]:
        """Those who have a kept upload."""

    def open_checkpoint(self, job: Job, number: int, part: int | None = None) -> Reader:
        """Raises NotFound if it has gone."""

    def add_pending(self, job: Job, group: str, part: int | None, upload: Upload) -> None:
        """Keep a sealed upload of a known job durably, in place of any earlier one of that name.

        A group is a checkpoint with no number yet, named by up to 32 of `a-z0-9`. It is no part of
        the job's state, and only this server sees it. A job's groups have one caller at a time.
        """

    def list_pending(self, job: Job) -> list[Pending]:
        """It follows every update, so it must cost little when there is nothing."""

    def open_pending(self, job: Job, group: str, part: int | None = None) -> Reader:
        """Raises NotFound if there is no such group."""

    def commit_pending(
        self, job: Job, group: str, transition: Transition, manifest: bytes | None
    ) -> JobState:
        """Like `update`, where the checkpoint that the transition adds is the group.

        Parts come with the `manifest` that goes above their own.
        """

    def drop_pending(self, job: Job, group: str) -> None:
        """Delete a group, if it is there."""

    def append_history(self, job: Job, event: Fields) -> None:
        """Add to the bounded history of a job that is known. It need not be durable."""

    def history(self, job: Job) -> list[Fields]: ...

    def space(self) -> Space: ...

    def reclaim(self) -> None:
        """Give back now the space of all that was deleted."""


def every_job(storage: Storage) -> Iterator[JobState]:
    return (state for owner in storage.owners() for state in storage.jobs(owner))
