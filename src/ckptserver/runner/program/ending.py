"""What the program leaves behind: its other processes, and a folder that may be worth nothing."""

from collections.abc import Mapping
from typing import NamedTuple

from ...model import paths
from ...model.names import some_names
from ...model.tree import FOLDER, Entry
from ..options import RunOptions
from ..processes.child import RESTART_STATUS, WHOLE, Child
from ..processes.leftovers import Leftovers, Serve
from ..signals import Signals
from ..workdir.folder import Folder
from ..workdir.junk import is_emptied, lost_files
from ..workdir.snapshot import Snapshot


class Ending(NamedTuple):
    status: int | None
    """The one that stands for all its processes, or None if it was stopped for an eviction."""
    warned: bool
    """Whether it may have ended because of a warning."""
    in_doubt: bool = False
    """Whether any of its processes was killed, perhaps with its work half done."""
    asked: bool = False
    """Whether it may have ended because the timer asked it to save."""


def _some(found: list[bytes]) -> str:
    return some_names([paths.shown(path) for path in found])


def see_out(
    child: Child, folder: Folder, options: RunOptions, signals: Signals, serve: Serve
) -> Ending:
    """End the program's other processes."""
    status = child.poll()
    # The program may have had the scheduler's signal before us, and been quicker.
    warned = any(map(child.has_had, signals.warnings)) or signals.first is not None
    if status is None:
        return Ending(None, warned)
    rest = Leftovers(child, folder, options, signals, serve)
    if status in WHOLE and not warned:
        rest.wait()
        warned = signals.first is not None
    may_save = status not in WHOLE or warned
    if may_save:
        rest.stop()
    if warned and status not in WHOLE and rest.has_saved:
        status = RESTART_STATUS
    elif warned and status not in WHOLE and rest.answered:
        options.warn(
            f"{options.folder} was not stored at the end: one process exited 0, but "
            "another died, and may have left files half-written; have the program exit 85 or "
            "call `ckpt commit` when it has saved, or start it with `exec`"
        )
    if status in WHOLE and (torn := rest.torn()):
        options.warn(
            f"{_some(torn)} may be half-written, since a process that "
            f"{options.command[0]} left behind was stopped while writing; "
            f"{options.folder} is stored all the same, and `ckpt reject` goes back to "
            "the checkpoint before; have the program wait for what it starts, or name a log "
            "in --append-only"
        )
    if not may_save:
        child.terminate()
    return Ending(status, warned, bool(rest.killed))


def is_junk(
    snapshot: Snapshot,
    options: RunOptions,
    stored: Mapping[bytes, Entry],
    torn: list[bytes],
    final: bool,
    pending: bool,
) -> bool:
    """Warns if so. A program that has finished may well delete its state and keep the rest."""
    sources, warn = snapshot.sources, options.warn
    program, folder = options.command[0], options.folder
    if is_emptied(sources, stored, pending):
        warn(
            f"{program} has left {folder} empty, so its last checkpoint stands; have it keep "
            "its state and its results there, and not clean up as it exits"
        )
        return True
    if torn:
        stands = "is kept beside its results" if final else "stands"
        warn(f"{_some(torn)} may be half-written, so the last checkpoint {stands}")
        if not final:
            return True
    if not final and (lost := lost_files(sources, stored)):
        warn(
            f"{program} has only deleted {_some(lost)}, so its last checkpoint stands; have it "
            "not clean up as it exits, or call `ckpt commit` if the deletion is progress"
        )
        return True
    if final and all(each.entry.kind == FOLDER for each in sources):
        warn(f"{program} has left {folder} empty, so the job's results hold no files")
    return False
