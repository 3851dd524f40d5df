"""HTCondor's numbered checkpoints. It alone decides which to restore, and when one goes."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile

from ...client.results import CheckpointInfo
from ...client.store.sources import Source
from ...model.errors import CheckpointError, Damaged, NoSpace, NotFound, Superseded, Unavailable
from .client import NO_SUCH_FILE, PluginClient

_ATTEMPT = "htcondor_attempt"
# EIO, as glibc and musl word it. The server counts it as damage, but a lost path to a disk mends.
_IO_ERROR = re.compile(r"cannot be read: (Input/output|I/O) error$")


class Lost(CheckpointError):
    """The server has answered that it cannot give this checkpoint, and asking again is no use."""

    def __init__(self, cause: CheckpointError) -> None:
        super().__init__(str(cause), cause.code)
        self.cause = cause


def save(
    client: PluginClient, job: str, label: str, sources: list[Source], attempt: int | None
) -> None:
    """HTCondor gives a number again after a failure, so this replaces any other with the label."""
    with suppress(NotFound):  # before the start too, which would stop the successor's upload
        _refuse_if_stale(client.list(job), job, attempt)
    run = _start(client, job)
    # No earlier run can commit from here on, so the list is complete.
    earlier = client.list(job)
    _refuse_if_stale(earlier, job, attempt)
    meta = {} if attempt is None else {_ATTEMPT: str(attempt)}
    client.retain(job, sources, label, meta, run)
    with suppress(CheckpointError):  # the checkpoint stands, and clean-up takes all of a label
        if run is None:
            client.start(job)
        _remove_labelled(client, earlier, label)


def _refuse_if_stale(checkpoints: list[CheckpointInfo], job: str, attempt: int | None) -> None:
    """An evicted job's plug-in lives on for a while, and may reach the server last."""
    if attempt is not None and any(_attempt_of(each) > attempt for each in checkpoints):
        raise Superseded(f"HTCondor has started {job} again elsewhere, and it has stored since")


def _start(client: PluginClient, job: str) -> int | None:
    try:
        return client.start(job).number
    except Damaged:
        # With only unusable checkpoints no run can start, until this one is stored beside them.
        return None


def _attempt_of(checkpoint: CheckpointInfo) -> int:
    with suppress(KeyError, ValueError):
        return int(checkpoint.meta[_ATTEMPT])
    return 0


def load(client: PluginClient, job: str, label: str, files: Sequence[tuple[bytes, bytes]]) -> None:
    """Never another checkpoint in its place, not even an older one with the same label."""
    number = _usable_number(client, job, label)
    try:
        client.fetch(job, number, files)
    except CheckpointError as error:
        if error.code == NO_SUCH_FILE:
            raise Lost(error) from None
        if isinstance(error, Damaged):
            _usable_number(client, job, label)  # raises Lost, unless the fault may pass
        raise


def _usable_number(client: PluginClient, job: str, label: str) -> int:
    try:
        # Damaged from here is the job's record, which the admin can mend: nothing is lost.
        found = client.list(job)
        # Any checkpoint whose label cannot be read may be the one.
        candidates = _labelled(found, label)[-1:] or filter(_lacks_manifest, found)
        labelled = _labelled([_examined(client, each) for each in candidates], label)
    except NotFound as error:
        raise Lost(error) from None
    if not labelled:
        raise Lost(NotFound(f"{job} has no checkpoint labelled {label}"))
    if (newest := labelled[-1]).state != "good":
        why = f": {newest.damage}" if newest.damage else ""
        raise Lost(Damaged(f"the checkpoint labelled {label} of {job} is {newest.state}{why}"))
    return newest.number


def _labelled(checkpoints: list[CheckpointInfo], label: str) -> list[CheckpointInfo]:
    return [each for each in checkpoints if each.label == label]


def _lacks_manifest(checkpoint: CheckpointInfo) -> bool:
    return checkpoint.time is None


def _examined(client: PluginClient, checkpoint: CheckpointInfo) -> CheckpointInfo:
    """Damage is believed only once the server has read the checkpoint again, with no I/O error."""
    if checkpoint.damage is None:
        return checkpoint
    what = f"checkpoint {checkpoint.number} of {checkpoint.job}"
    try:
        verified = client.verify(checkpoint.job, number=checkpoint.number)
    except (NotFound, NoSpace) as error:  # it went just now, or its mark cannot be written
        raise Unavailable(f"the server could not check {what}: {error}") from None
    checkpoint = next(iter(verified), checkpoint)
    if _IO_ERROR.search(checkpoint.damage or ""):
        raise Unavailable(f"the server's disk fails on {what}: {checkpoint.damage}")
    return checkpoint


def check_hashes(files: Sequence[tuple[bytes, bytes]], expected: Mapping[bytes, str]) -> None:
    for path, local in files:
        if path in expected:
            with open(local, "rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != expected[path]:
                    text = f"{os.fsdecode(path)} on the server differs from HTCondor's MANIFEST"
                    raise Lost(Damaged(text))


def discard(client: PluginClient, job: str, label: str) -> None:
    """Already gone is done. The job goes with its last checkpoint, as no call comes for it."""
    with suppress(NotFound):
        checkpoints = client.list(job)
        _remove_labelled(client, checkpoints, label)
        # No call can name one whose label is lost, so it goes once it is the oldest.
        left = (each for each in checkpoints if each.label != label)
        for each in takewhile(_lacks_manifest, left):
            if _lacks_manifest(_examined(client, each)):
                _remove(client, each)
        # Always, since another pass may have removed the others meanwhile.
        client.remove_empty(job)


def _remove_labelled(client: PluginClient, checkpoints: list[CheckpointInfo], label: str) -> None:
    for each in _labelled(checkpoints, label):
        _remove(client, each)


def _remove(client: PluginClient, checkpoint: CheckpointInfo) -> None:
    with suppress(NotFound):
        client.remove(checkpoint.job, number=checkpoint.number)
