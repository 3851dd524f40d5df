"""Absolute links into the job's folder, which may lie elsewhere in the next run."""

import os
from collections.abc import Iterable, Mapping

from ...model import paths
from ...model.tree import LINK, Entry

# A key in a checkpoint's metadata, which only a checkpoint with such links has.
_FOLDER = "ckpt-run.dir"


def _below(root: bytes, target: bytes) -> bytes | None:
    return target[len(root) :] if (target + b"/").startswith(root + b"/") else None


def by_real_path(entry: Entry, root: bytes) -> Entry:
    """For a link that reaches the folder by another way, as through a link `/scratch`."""
    if entry.kind == LINK and os.path.isabs(entry.target) and _below(root, entry.target) is None:
        for start in reversed([*paths.lineage(entry.target)]):
            if (inside := _below(root, os.path.realpath(start))) is not None:
                return entry._replace(target=root + inside + entry.target[len(start) :])
    return entry


def folder_note(entries: Iterable[Entry], root: bytes) -> dict[str, str]:
    needed = any(each.kind == LINK and _below(root, each.target) is not None for each in entries)
    return {_FOLDER: paths.to_text(root)} if needed else {}


def moved_to(root: bytes, entries: list[Entry], meta: Mapping[str, str]) -> list[Entry]:
    if _FOLDER not in meta:
        return entries
    old = paths.from_text(meta[_FOLDER])

    def moved(entry: Entry) -> Entry:
        rest = _below(old, entry.target) if entry.kind == LINK else None
        return entry if rest is None else entry._replace(target=root + rest)

    return list(map(moved, entries))
