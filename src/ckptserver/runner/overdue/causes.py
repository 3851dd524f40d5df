"""The likely reasons why no checkpoint comes, each with its cure."""

import os
import re
import time
from contextlib import suppress
from typing import NamedTuple

from ...config.units import format_size, format_time
from ...model import paths
from ...model.runs.progress import UNCHANGED
from ..options import RunOptions
from ..workdir.folder import Folder
from .activity import files_being_written
from .saves import Saves

_IF_RARE = "(if it saves this seldom on purpose, raise --warn-after)"
_FRAMEWORKS = [
    (rb"checkpoint-\d+/trainer_state\.json$", "transformers", "train(resume_from_checkpoint"),
    (rb"(epoch=\d[^/]*|(^|/)last(-v\d+)?)\.ckpt$", "lightning", "fit(model, ckpt_path"),
]


class Cause(NamedTuple):
    code: str
    sentence: str


def store_trouble(saves: Saves) -> Cause | None:
    if (progress := saves.progress) and progress.phase == "queued":
        return Cause(
            "store-waits",
            f"a store waits in the server's queue, at place {progress.position}; see "
            "`ckpt status`, and ask the server's admin for more --max-stores",
        )
    if error := saves.error:
        return Cause("store-fails", f"its saves are not being stored: {error}")
    return None


def slow_store(saves: Saves, began: float) -> Cause:
    progress = saves.progress
    sent = f"{format_size(progress.done)} of {format_size(progress.total or 0)}" if progress else ""
    return Cause(
        "store-slow",
        f"a store has run for {format_time(time.monotonic() - began)} and sent "
        f"{sent or 'nothing'}; check the folder's disk, and the link with `ckpt doctor`",
    )


def unchanged(options: RunOptions, folder: Folder, since_ns: int) -> Cause:
    advice = _elsewhere(options, folder, since_ns)
    return Cause(UNCHANGED, f"its checkpoints hold nothing new, so {advice}")


def nothing_stored(options: RunOptions) -> Cause:
    return Cause(
        "no-save",
        f"with no --dir, {options.command[0]} must store for itself, and has not; if it saves to "
        f"files, add --dir {_IF_RARE}",
    )


def seldom_asked(options: RunOptions, saves: Saves) -> Cause:
    if saves.unanswered or saves.missed:
        return Cause("no-save", saves.unanswered or saves.missed or "")
    what = "an image is taken" if options.image else f"{options.command[0]} is asked to save"
    if options.every:
        when = f"every {format_time(options.every)}; lower --every, or raise --warn-after"
    else:
        when = "at an eviction, and a node may die with no warning; add --every"
    return Cause("no-save", f"{what} only {when}")


def outside(options: RunOptions, folder: Folder, since_ns: int) -> Cause:
    advice = _elsewhere(options, folder, since_ns)
    return Cause("outside", f"nothing in {options.folder} has changed, so {advice} {_IF_RARE}")


def _elsewhere(options: RunOptions, folder: Folder, since_ns: int) -> str:
    written = (path for path in files_being_written(since_ns) if not folder.holds(path))
    example = next((f" (it writes {paths.shown(path)})" for path in written), "")
    excluded = ", and not under --exclude" if options.exclude else ""
    return (
        f"{options.command[0]} saves nothing or writes outside {options.folder}{example}; have "
        f"it keep its state in that folder{excluded}, or correct --dir"
    )


def unsaved_changes(options: RunOptions, folder: Folder, since_ns: int) -> Cause | None:
    """None if no file has changed. This walks the folder, so it is for rare use."""
    changed, line, matched, watch = None, None, False, options.watch
    with suppress(OSError):
        for path, is_folder in folder.walk():
            watched = watch.cover(path)
            matched |= watched
            if (cure := _line_for(path)) and not line and _changed(folder, path, since_ns):
                line = cure
            if not is_folder and (watched or not changed) and _changed(folder, path, since_ns):
                changed = paths.shown(path)
                if watched:
                    return Cause(
                        "watch",
                        f"{changed} is written in place, and --watch sees only renames; use "
                        f"--watch-closed, or call `ckpt commit` {_IF_RARE}",
                    )
            if changed and line and not watch:
                break
    if changed is None:
        return None
    if line and not options.watch_closed:
        return Cause("no-save", f"{line} {_IF_RARE}")
    changes = f"files in {options.folder} change, such as {changed}, but"
    if closed := ", ".join(options.watch_closed.texts):
        return Cause(
            "watch",
            f"{changes} nothing that matches --watch-closed {closed} has been written and closed; "
            f"correct the pattern, or call `ckpt commit` {_IF_RARE}",
        )
    if not watch:
        return Cause(
            "no-save",
            f"{changes} {options.command[0]} does not say when they are whole; have it call "
            "`ckpt commit` or exit 85, name what it saves in --watch or --watch-closed, or use "
            f"--image {_IF_RARE}",
        )
    how = "has been renamed onto" if matched else "matches"
    return Cause(
        "watch",
        f"{changes} nothing {how} --watch {', '.join(watch.texts)}; correct the pattern, or "
        f"call `ckpt commit` {_IF_RARE}",
    )


def _line_for(path: bytes) -> str | None:
    """If a training framework has written this, the line that would have it stored."""
    for pattern, module, call in _FRAMEWORKS:
        if re.search(pattern, path):
            return (
                f"checkpoints such as {paths.shown(path)} are not committed; import Checkpointer "
                f"from ckptserver.integrations.{module}, and write "
                f"`Trainer(..., callbacks=[saver := Checkpointer()]).{call}=saver.resume_from)`"
            )
    return None


def _changed(folder: Folder, path: bytes, since_ns: int) -> bool:
    try:
        return os.lstat(folder.locate(path)).st_ctime_ns > since_ns
    except OSError:
        return True  # it was there a moment ago
