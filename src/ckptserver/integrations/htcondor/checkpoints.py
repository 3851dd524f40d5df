"""HTCondor's numbered checkpoints. It alone decides which to restore, and when one goes."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import takewhile

from ...client.operations import Operations, store_request
from ...client.results import CheckpointInfo, read_result
from ...client.store.sources import Source
from ...model.errors import CheckpointError, Damaged, NoSpace, NotFound, Superseded, Unavailable
from ...protocol.requests import RemoveEmpty, Verify
from .files import NO_SUCH_FILE, Files, fetch

_ATTEMPT = "htcondor_attempt"
# How a server whose `verify` has no `io_error` words EIO, under glibc and musl.
_OLD_IO_ERROR = re.compile(r"cannot be read: (Input/output|I/O) error$")


class Lost(CheckpointError):
    """The server has answered that it cannot give this checkpoint, and asking again is no use."""

    def __init__(self, cause: CheckpointError) -> None:
        super().__init__(str(cause), cause.code)
        self.cause = cause


def save(ops: Operations, job: str, label: str, sources: list[Source], attempt: int | None) -> None:
    """HTCondor gives a number again after a failure, so this replaces any other with the label."""
    with suppress(NotFound):  # before the start too, which would stop the successor's upload
        _refuse_if_stale(ops.list(job), job, attempt)
    run = _start(ops, job)
    # No earlier run can commit from here on, so the list is complete.
    earlier = ops.list(job)
    _refuse_if_stale(earlier, job, attempt)
    meta = {} if attempt is None else {_ATTEMPT: str(attempt)}
    request = store_request(job, run, label=label, meta=meta, retain=True)
    ops.store(request, sources, ops.policy())
    with suppress(CheckpointError):  # the checkpoint stands, and clean-up takes all of a label
        if run is None:
            ops.start(job)
        _remove(ops, _labelled(earlier, label))


def _refuse_if_stale(checkpoints: list[CheckpointInfo], job: str, attempt: int | None) -> None:
    """An evicted job's plug-in lives on for a while, and may reach the server last."""
    if attempt is not None and any(_attempt_of(each) > attempt for each in checkpoints):
        raise Superseded(f"HTCondor has started {job} again elsewhere, and it has stored since")


def _start(ops: Operations, job: str) -> int | None:
    try:
        return ops.start(job).number
    except Damaged:
        # With only unusable checkpoints no run can start, until this one is stored beside them.
        return None


def _attempt_of(checkpoint: CheckpointInfo) -> int:
    with suppress(KeyError, ValueError):
        return int(checkpoint.meta[_ATTEMPT])
    return 0


def load(ops: Operations, job: str, label: str, files: Files) -> None:
    """Never another checkpoint in its place, not even an older one with the same label."""
    number = _usable_number(ops, job, label)
    try:
        fetch(ops, job, number, files)
    except CheckpointError as error:
        if error.code == NO_SUCH_FILE:
            raise Lost(error) from None
        if isinstance(error, Damaged):
            _usable_number(ops, job, label)  # raises Lost, unless the fault may pass
        raise


def _usable_number(ops: Operations, job: str, label: str) -> int:
    try:
        # Damaged from here is the job's record, which the admin can mend: nothing is lost.
        found = ops.list(job)
        # Any checkpoint whose label cannot be read may be the one.
        candidates = _labelled(found, label)[-1:] or filter(_lacks_manifest, found)
        labelled = _labelled([_examined(ops, each) for each in candidates], label)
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


def _examined(ops: Operations, checkpoint: CheckpointInfo) -> CheckpointInfo:
    """Damage is believed only once the server has read the checkpoint again, with no I/O error."""
    if checkpoint.damage is None:
        return checkpoint
    what = f"checkpoint {checkpoint.number} of {checkpoint.job}"
    try:
        verified = ops.items(Verify(job=checkpoint.job, number=checkpoint.number))
    except (NotFound, NoSpace) as error:  # it went just now, or its mark cannot be written
        raise Unavailable(f"the server could not check {what}: {error}") from None
    if not verified:
        raise Unavailable(f"the server could not check {what}: it was removed meanwhile")
    checkpoint = read_result(CheckpointInfo, verified[0])
    # The server counts an I/O error as damage, but a lost path to a disk mends.
    if verified[0].get("io_error", _OLD_IO_ERROR.search(checkpoint.damage or "")):
        raise Unavailable(f"the server's disk fails on {what}: {checkpoint.damage}")
    return checkpoint


def check_hashes(files: Files, expected: Mapping[bytes, str]) -> None:
    for path, local in files:
        if path in expected:
            with open(local, "rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != expected[path]:
                    text = f"{os.fsdecode(path)} on the server differs from HTCondor's MANIFEST"
                    raise Lost(Damaged(text))


def discard(ops: Operations, job: str, label: str) -> None:
    """Already gone is done. The job goes with its last checkpoint, as no call comes for it."""
    with suppress(NotFound):
        checkpoints = ops.list(job)
        _remove(ops, _labelled(checkpoints, label))
        # No call can name one whose label is lost, so it goes once it is the oldest.
        left = (each for each in checkpoints if each.label != label)
        unnamed = takewhile(_lacks_manifest, left)
        _remove(ops, (each for each in unnamed if _lacks_manifest(_examined(ops, each))))
        # Always, since another pass may have removed the others meanwhile.
        ops.ask(RemoveEmpty(job=job))


def _remove(ops: Operations, checkpoints: Iterable[CheckpointInfo]) -> None:
    for each in checkpoints:
        if not each.pins:
            with suppress(NotFound):
                ops.remove(each.job, each.number)
