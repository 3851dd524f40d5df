"""Named pipes and hard links, which a checkpoint drops, and which a running program relies on."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from ...model import paths
from ...model.tree import FILE
from ..workdir.folder import Folder
from ..workdir.snapshot import Snapshot
from .engine import Note


def describe(snapshot: Snapshot) -> Note:
    names = defaultdict[tuple[int, int], list[str]](list)
    for each in snapshot.sources:
        if each.entry.kind == FILE and each.links > 1:
            names[each.inode].append(os.fsdecode(each.entry.path))
    return {
        "fifos": {os.fsdecode(path): mode for path, mode in (snapshot.fifos or {}).items()},
        "links": [each for each in names.values() if len(each) > 1],
    }


def remake(note: Note, folder: Folder, scratch: Path) -> None:
    """In a folder that has just been restored."""

    def place(path: str) -> bytes:
        return folder.locate(paths.check_path(os.fsencode(path)))

    for path, mode in note["fifos"].items():
        with suppress(FileExistsError):
            os.mkfifo(place(path), mode)
    spare = scratch / "link"
    for first, *others in note["links"]:
        for other in map(place, others):
            with suppress(PermissionError):  # in a read-only folder, or where there are no links
                os.link(place(first), spare, follow_symlinks=False)
                os.replace(spare, other)
            spare.unlink(missing_ok=True)
