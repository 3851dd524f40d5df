"""What the client's calls return. Later releases may add attributes.

These are namespaces, since importing attrs or dataclasses would slow every run of `ckpt`.
"""

from types import SimpleNamespace
from typing import Any, TypeVar, dataclass_transform


@dataclass_transform(kw_only_default=True)
class _Result(SimpleNamespace): ...


R = TypeVar("R", bound=_Result)


def read_result(kind: type[R], fields: dict[str, Any], **more: Any) -> R:
    fields = {"pins": [], **fields}  # an older server has none
    return kind(**{name: fields.get(name) for name in kind.__annotations__} | more)


class Stored(_Result):
    """A checkpoint that is durable on the server; or with no `number`, a part that waits there."""

    job: str
    number: int | None
    run: int
    label: str | None
    files: int
    bytes: int
    bytes_transferred: int


class Restored(_Result):
    """A checkpoint that is checked, in place and synced."""

    job: str
    number: int
    label: str | None
    meta: dict[str, str]
    files: int
    bytes: int
    bytes_transferred: int
    finished: bool


class CheckpointInfo(_Result):
    """One checkpoint of a job. `state` is "good", "damaged" or "rejected"."""

    job: str
    number: int
    state: str
    damage: str | None
    label: str | None
    pins: list[str]
    files: int
    bytes: int
    overhead_bytes: int | None
    time: float | None
    run: int | None
    parts: int | None
    meta: dict[str, str]
    platform: dict[str, str]
    require: dict[str, str]


class FileInfo(_Result):
    """One entry of a checkpoint. `type` is "file", "folder" or "link"."""

    path: str
    type: str
    size: int
    mode: int
    mtime: float
    target: str | None
    """Where a link points."""
    part: int | None


class JobInfo(_Result):
    """One job. `state` is "open", "finished" or "damaged"; `bytes` is the data of its checkpoints.

    The other sizes count toward the quota too. `pending` has the oldest steps whose parts wait, or
    from `finish` those that it dropped. An older server leaves all of these None.
    """

    job: str
    state: str
    activity: str | None
    """One of running, silent, evicted, failed, interrupted, finished and no-run, if it is known."""
    started: float | None
    """When its run began, unless it has finished."""
    heard: float | None
    """When its run last gave a sign of life, or said that it had ended."""
    host: str | None
    detail: str | None
    """Why the run failed."""
    trouble: str | None
    """Why its latest work may not be in a good checkpoint, if the server knows a reason."""
    saved: float | None
    """The time of its newest good checkpoint."""
    run: int
    checkpoints: int
    newest: int | None
    pins: list[str]
    keep: int | None
    """The job's own count of checkpoints to keep, if it has asked for one."""
    bytes: int
    time: float
    pending_bytes: int | None
    under_way_bytes: int | None
    reserved_bytes: int | None
    overhead_bytes: int | None
    pending: list[dict[str, Any]] | None


class Run(_Result):
    """A run that has started, and the number of the checkpoint that it should resume from."""

    job: str
    number: int
    resume_from: int | None


class RunInfo(_Result):
    """One run in a job's history. `ending` is None while it is open."""

    run: int
    host: str | None
    platform: dict[str, str]
    started: float
    resumed_from: int | None
    checkpoints: list[int]
    ending: str | None
    ended: float | None
    lost_at_least: float | None
    lost_at_most: float | None
    """Bounds on the seconds of work that it has lost, if it ended unfinished."""
    events: list[dict[str, Any]]


class TransferInfo(_Result):
    """A store or a restore that is under way.

    `state` is "starting", "queued", "moving", "idle", "committing" or "cancelled".
    """

    id: str
    server: str
    job: str
    direction: str
    user: str
    token_id: str | None
    read_only: bool
    host: str
    peer: str
    state: str
    position: int | None
    done: int
    total: int | None
    bytes_transferred: int
    rate: int
    """By how many bytes a second `done` has lately grown."""
    started: float
    seconds: float
    run: int | None
    number: int | None
    label: str | None
    part: int | None


class Progress(_Result):
    """How a transfer stands. `phase` is "queued", "moving" or "retrying"."""

    phase: str
    done: int
    total: int | None
    position: int | None
    """The place in the server's queue, while queued."""
    error: str | None
    """What failed, while retrying."""
