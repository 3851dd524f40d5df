"""Between HTCondor's local files and the paths of a checkpoint."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial

from ...client.operations import Operations
from ...client.restore.folder import restore_into
from ...client.results import CheckpointInfo
from ...client.store.sources import Source, scan
from ...model import paths
from ...model.errors import CheckpointError, local_failure
from ...model.tree import FILE, FOLDER, Entry
from ...protocol.requests import Restore

NO_SUCH_FILE = "no-such-file"
Files = Sequence[tuple[bytes, bytes]]
"""Paths of a checkpoint, each with its local name."""


def fetch(ops: Operations, job: str, number: int | None, files: Files) -> int:
    """No file is put in place until all are here and checked. Returns the checkpoint's number."""
    select = partial(_only, [path for path, _ in files])
    opener = ops.opener(Restore(job=job, number=number), ops.policy(), select=select)
    try:
        with tempfile.TemporaryDirectory(prefix=".ckpt-download-", dir=".") as staged:
            restored = restore_into(staged, opener, ops.warn, on_stray=None, fall_back=False)
            _hand_over(os.fsencode(staged), files)
    except OSError as error:
        raise local_failure("write", error.filename2 or error.filename or ".", error) from None
    return restored.number


def describe(files: Mapping[bytes, bytes]) -> list[Source]:
    """The sources of a checkpoint, from the local name of each of its paths."""
    found: dict[bytes, Source] = {}
    for path, local in sorted(files.items()):
        # HTCondor hashes what a link points to, and expects that back.
        real = os.path.realpath(local)
        # Among a job's outputs, HTCondor 23.9 names folders too. Their files follow, and win.
        for source in scan([real], warn=lambda _: None):
            _, slash, below = source.entry.path.partition(b"/")
            entry = source.entry._replace(path=path + slash + below)
            found[entry.path] = source._replace(entry=entry)
        for folder in paths.lineage(paths.parent(path)):
            above = Entry(FOLDER, folder, 0o700, found[path].entry.mtime_ns)
            found.setdefault(folder, Source(above, b""))
    return [found[path] for path in sorted(found)]


def _only(wanted: list[bytes], info: CheckpointInfo, entries: list[Entry]) -> list[Entry]:
    files = {entry.path: entry for entry in entries if entry.kind == FILE}
    for path in wanted:
        if path not in files:
            text = f"checkpoint {info.number} of {info.job} has no file {paths.shown(path)}"
            raise CheckpointError(text, NO_SUCH_FILE)
    folders = {folder for path in wanted for folder in paths.lineage(paths.parent(path))}
    return [
        *(Entry(FOLDER, folder, 0o700, 0) for folder in sorted(folders)),
        *map(files.__getitem__, dict.fromkeys(wanted)),
    ]


def _hand_over(staged: bytes, files: Files) -> None:
    moved: dict[bytes, bytes] = {}
    for path, local in files:
        os.makedirs(os.path.dirname(local) or b".", exist_ok=True)
        if path not in moved:
            os.replace(os.path.join(staged, path), local)
            moved[path] = local
        elif moved[path] != local:
            shutil.copy2(moved[path], local)
