"""What `ckpt run` notes in a checkpoint's metadata about the save that made it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import IntEnum

from ..client.results import CheckpointInfo
from ..model import paths
from ..model.errors import CheckpointError

SAVED = "ckpt-run.saved"
"""The path for CKPT_SAVED, from the job's folder."""
DOUBT = "ckpt-run.doubt"
"""A Doubt's name, and a word that tells this save from others."""


class Doubt(IntEnum):
    """Why a checkpoint must not push out the one before."""

    NONE = 0
    UNSEEN = 1
    SHRUNK = 2


def doubt_of(meta: Mapping[str, str]) -> Doubt:
    return Doubt.__members__.get(meta.get(DOUBT, "").partition(" ")[0].upper(), Doubt.NONE)


def saved_path(meta: Mapping[str, str]) -> bytes | None:
    """Empty for the folder itself."""
    with suppress(CheckpointError):
        return paths.from_text(meta[SAVED]) if SAVED in meta else None
    return None


def spare(checkpoints: Sequence[CheckpointInfo]) -> list[int]:
    """The doubtful checkpoints that are no longer needed.

    They are stored as retained, so that no server of any version counts them or prunes for them.
    Of those since the last sure one, two saves stay, and the newest that has not shrunk.
    """
    saves: dict[str, int] = {}
    full: list[int] = []
    for each in checkpoints:
        if each.state == "good" and not doubt_of(each.meta):
            saves, full = {}, []
        elif each.state == "good":
            saves[each.meta[DOUBT]] = each.number
            full = [each.number] if doubt_of(each.meta) < Doubt.SHRUNK else full
    kept = {*sorted(saves.values())[-2:], *full}
    return [each.number for each in checkpoints if doubt_of(each.meta) and each.number not in kept]
