"""What the service needs of a place that keeps checkpoints.

Every method blocks, may be called from any thread, and raises OSError or CheckpointError.
An Upload or a Reader is used by one thread at a time.
"""

import errno
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from ..model.blocks import Buffer
from ..model.errors import Damaged, reason
from ..model.fields import Fields
from ..model.job import JobState
from ..model.names import Job
from ..model.parts import Group
from ..model.summary import Summary
from ..model.tree import Entry
from .arrivals import Arrivals
from .usage import Usage

Transition = Callable[[JobState], JobState]
CommitRule = Callable[[JobState, Summary], JobState]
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


class Origin(NamedTuple):
    """Where an earlier checkpoint is said to have a block."""

    base: Reader
    path: bytes
    offset: int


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

    def reuse(self, offset: int, size: int, digest: bytes, origin: Origin | None) -> None:
        """Take a block from an earlier connection or from `origin`, or raise `stale-block`."""

    def end_file(self, size: int) -> None: ...

    def add_manifest(self, lines: Buffer) -> None: ...

    def flush(self) -> None: ...

    def rest(self) -> None:
        """Close its files. They are opened again when more comes."""

    def seal(self) -> None:
        """Make all of it durable."""

    def close(self, keep: bool) -> None:
        """Let go of it. Unless committed, it is kept for a later connection or deleted."""


class PendingGroups(Protocol):
    """Sealed uploads that wait for their commit. A whole upload is a group with one member."""

    def groups(self, state: JobState) -> Sequence[Group]:
        """In the order in which they began. It is cheap, and waits for no change under way."""

    def arrivals(self, job: Job, group: Group, max_age: float, exact: bool = False) -> Arrivals:
        """What the group has. Unless `exact`, a large group's size and time may be estimates."""

    def add(self, job: Job, group: Group, rank: int, summary: Summary, upload: Upload) -> JobState:
        """Keep an upload durably, if its run may write, and only then let go of one it replaces.

        The group is begun unless one of its name waits.
        """

    def find(self, state: JobState, name: str, rank: int = 0) -> Summary | None:
        """A member that is as safe as `add` leaves it."""

    def open(self, state: JobState, name: str) -> Reader:
        """Reads a whole upload. Raises NotFound if there is none."""

    def is_whole(self, job: Job, group: Group) -> bool:
        """Of several that ask after adding the last members, at least one is told so."""

    def commit(self, job: Job, group: Group, last: str, rule: CommitRule) -> JobState:
        """Make a checkpoint of a group that still waits and is whole, and drop what it overtakes.

        The checkpoint gets the upload id `last`.
        """

    def drop(self, job: Job, group: Group) -> bool:
        """Whether it was still there."""

    def adopt(self) -> Iterator[tuple[JobState, Group, Summary]]:
        """Take in the groups that an earlier format kept elsewhere. Yields each, and a member."""


class Storage(Protocol):
    store_id: str

    @property
    def pending(self) -> PendingGroups: ...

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

    def jobs(self, owner: str, wanted: Callable[[str], bool] = ...) -> Iterator[JobState]:
        """An owner's jobs, tombstones too. It may leave out those whose name is not `wanted`."""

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

    def append_history(self, job: Job, event: Fields) -> None:
        """Add to the bounded history of a job that is known. It need not be durable."""

    def history(self, job: Job) -> list[Fields]: ...

    def latest_events(self, jobs: Sequence[Job]) -> list[dict[str, Fields] | None]:
        """The telling ones, by kind, from each job's history. None where that cannot be read.

        Several jobs must come from `jobs`, and the answer may be as old as that listing.
        """

    def takes_turn(self, chore: str, seconds: float) -> bool:
        """Whether this server should do a chore that one server in each such period could do."""

    def space(self) -> Space: ...

    def reclaim(self) -> None:
        """Give back now the space of all that was deleted."""


def every_job(storage: Storage) -> Iterator[JobState]:
    return (state for owner in storage.owners() for state in storage.jobs(owner))
