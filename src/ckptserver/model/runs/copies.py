"""The metadata of a checkpoint that is copied to another job."""

from collections.abc import Mapping
from contextlib import suppress

from .. import limits
from ..errors import CheckpointError
from ..names import check_pairs
from .progress import NOTE_KEY

FINAL = "ckpt-run.final"
"""The checkpoint holds its job's results, so a `ckpt run` that finds it has nothing left to do."""
WORK = "ckpt-run.work"
COPIED_FROM = "ckpt.copied-from"
"""The source's number, a space, and its job."""
OF_RESULTS = "ckpt.copied-results"
"""The source held its job's results."""


def copied_meta(
    meta: Mapping[str, str], job: str, number: int, more: Mapping[str, str]
) -> dict[str, str]:
    """Without what `ckpt run` has noted about the other job, which is untrue of the new one."""
    kept = {key: text for key, text in meta.items() if key not in (FINAL, WORK, NOTE_KEY)}
    notes = {COPIED_FROM: f"{number} {job}", **({OF_RESULTS: "yes"} if FINAL in meta else {})}
    with suppress(CheckpointError):  # the user's own metadata comes first
        return check_pairs("metadata", kept | notes | dict(more), limits.MAX_META_BYTES)
    return kept
