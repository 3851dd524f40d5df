"""HTCondor's numbered checkpoints. It alone decides which to restore, and when one goes."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ..client.results import CheckpointInfo
from ..client.sources import Source
from ..model.errors import CheckpointError, Damaged, NotFound, Superseded
from .client import NO_SUCH_FILE, PluginClient

_ATTEMPT = "htcondor_attempt"


class Lost(CheckpointError):
    """The server has answered that it cannot give this checkpoint, and asking again is no use."""

    def __init__(self, cause: CheckpointError) -> None:
        super().__init__(str(cause), cause.code)
        self.cause = cause


def save(
    client: PluginClient, job: str, label: str, sources: list[Source], attempt: int | None
) -> None:
    """HTCondor gives a number again after a failure, so this replaces any other with the label."""
    run = _start(client, job)
    # No earlier run can commit from here on, so the list is complete.
    earlier = client.list(job)
    if attempt is not None and any(_attempt_of(each) > attempt for each in earlier):
        # An evicted job's plug-in lives on for a while, and may reach the server last.
        raise Superseded(f"HTCondor has started {job} again elsewhere, and it has stored since")
    meta = {} if attempt is None else {_ATTEMPT: str(attempt)}
    client.retain(job, sources, label, meta, run)
    with suppress(CheckpointError):  # the checkpoint stands, and clean-up takes all of a label
        if run is None:
            client.start(job)
        _remove_labelled(client, earlier, label)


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
    try:
        # Damaged from here is the job's record, which the admin can mend: nothing is lost.
        labelled = [each for each in client.list(job) if each.label == label]
    except NotFound as error:
        raise Lost(error) from None
    if not labelled:
        raise Lost(NotFound(f"{job} has no checkpoint labelled {label}"))
    if (newest := labelled[-1]).state != "good":
        why = f": {newest.damage}" if newest.damage else ""
        raise Lost(Damaged(f"the checkpoint labelled {label} of {job} is {newest.state}{why}"))
    try:
        client.fetch(job, newest.number, files)
    except CheckpointError as error:
        if isinstance(error, Damaged) or error.code == NO_SUCH_FILE:
            raise Lost(error) from None
        raise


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
        # Always, since another pass may have removed the others meanwhile.
        client.remove_empty(job)


def _remove_labelled(client: PluginClient, checkpoints: list[CheckpointInfo], label: str) -> None:
    for each in checkpoints:
        if each.label == label:
            with suppress(NotFound):
                client.remove(each.job, number=each.number)
