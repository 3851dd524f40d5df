"""Putting a checkpoint into the folder, before the program starts or in its place."""

import os

from ..client.results import Restored
from ..config.units import format_size
from ..model.errors import NotFound
from ..model.names import plural
from .progress import JobProgress
from .workdir.folder import Folder


def _described(restored: Restored) -> str:
    label = f"{restored.label}, " if restored.label else ""
    size = f"{plural(restored.files, 'file')}, {format_size(restored.bytes)}"
    return f"checkpoint {restored.number} ({label}{size})"


def restore_results(progress: JobProgress, folder: Folder) -> None:
    """Of a job that has finished."""
    options = progress.options
    try:
        restored = progress.restore(folder, None, force=True)
        results = f"its results, {_described(restored)}, are in {options.folder}"
    except NotFound:
        results = "it has no checkpoint"
    options.tell(f"{options.job} has already finished, and {results}; --reopen would run it again")


def resume(progress: JobProgress, folder: Folder) -> None:
    options, run = progress.options, progress.run
    which = f"run {run.number} of {run.job}"
    strays, moved = folder.new_strays_folder(run.number), []

    def on_stray(parent: int, name: bytes, path: bytes) -> None:
        moved.append(folder.move_stray(path, strays))

    if run.resume_from is None:
        options.tell(f"{which} starts from the beginning: there is no checkpoint")
    else:
        own = folder.has_stamp(run.job)
        restored = progress.restore(folder, on_stray if own else None, options.force)
        options.tell(f"{which} resumed from {_described(restored)}")
    if any(moved):
        options.tell(
            f"moved {plural(sum(moved), 'file')} that the checkpoint lacks to "
            f"{os.path.join(folder.name, os.fsdecode(strays))}; delete that when you like"
        )
    folder.stamp(run.job)
