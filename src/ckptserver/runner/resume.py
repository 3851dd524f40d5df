"""Putting a checkpoint into the folder, and keeping whatever of the user's is in its way."""

import errno
import glob
import os
import shlex
import stat
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from ..client.restore.target import SAFE_MODE_BITS, naming
from ..client.results import Restored
from ..config.units import format_size
from ..model import paths
from ..model.errors import CheckpointError, NotFound, reason
from ..model.names import plural, some_names
from ..model.runs.copies import FINAL
from ..model.tree import FILE, FOLDER, Entry
from ..system.disk import folders
from .images.mark import check_checkpoint
from .progress import JobProgress
from .workdir.folder import Folder
from .workdir.stamp import Stamp
from .workdir.strays import MOST_BYTES, SMALL, Strays, Writer

_MOST_WARNINGS = 20


def _described(restored: Restored) -> str:
    label = f"{restored.label}, " if restored.label else ""
    size = f"{plural(restored.files, 'file')}, {format_size(restored.bytes)}"
    return f"checkpoint {restored.number} ({label}{size})"


def restore_results(progress: JobProgress, folder: Folder) -> None:
    """Of a job that has finished."""
    options = progress.options
    if not options.folder:
        options.tell(f"{options.job} has already finished; --reopen would run it again")
        return
    try:
        restored = _Restore(progress, folder, "results", None).run()
        if FINAL in restored.meta:
            results = f"its results, {_described(restored)}, are in {options.folder}"
        else:
            results = f"{_described(restored)}, the last before its end, is in {options.folder}"
    except NotFound:
        results = "it has no checkpoint"
    options.tell(f"{options.job} has already finished, and {results}; --reopen would run it again")


def restore_deleted(progress: JobProgress, folder: Folder) -> None:
    """Before a restart of a program that has cleaned up, and would start from the beginning."""
    restored = _Restore(progress, folder, f"run-{progress.run.number}", None).run()
    progress.options.tell(f"restored {_described(restored)} for the restart")


@contextmanager
def resumed(progress: JobProgress, folder: Folder) -> Iterator[None]:
    """The program runs inside this block."""
    options, run = progress.options, progress.run
    which = f"run {run.number} of {run.job}"
    if run.resume_from is None:
        options.tell(f"{which} starts from the beginning: there is no checkpoint")
    elif not options.folder:
        options.tell(
            f"{which} has checkpoint {run.resume_from}, for {options.command[0]} to restore"
        )
    if not options.folder:
        yield
        return
    stamp = Stamp(folder, run.job)
    if run.resume_from is not None:
        restored = _Restore(progress, folder, f"run-{run.number}", stamp).run()
        check_checkpoint(options.image, restored)  # it need not be the one that the start saw
        options.tell(f"{which} resumed from {_described(restored)}")
    with stamp.running(options.warn):
        yield


class _Moved(NamedTuple):
    """A file or a whole folder that is now among the strays."""

    writer: Writer
    changed_ns: int
    path: bytes
    files: int
    replaced: bool
    other_kind: bool
    """Whether only one of it and its replacement is a folder."""


class _Restore:
    """With no `stamp`, it is laid over the folder, as the results of a finished job are."""

    def __init__(
        self, progress: JobProgress, folder: Folder, name: str, stamp: Stamp | None
    ) -> None:
        self._progress = progress
        self._options = progress.options
        self._folder = folder
        self._finished = stamp is None
        self._own = stamp is not None and stamp.is_own
        self._last_run = stamp.last_run if stamp else None
        self._strays = Strays(folder, name)
        self._moved: list[_Moved] = []
        self._not_kept: list[bytes] = []
        self._room = MOST_BYTES

    def run(self) -> Restored:
        if deleted := self._strays.prune():  # first, since the restore may need the room
            self._options.warn(
                f"deleted {self._names(deleted)}, which earlier resumes had set aside, to keep "
                "their folder small; move what you want to keep out of it"
            )
        on_stray = self._on_stray if self._own else None
        force = self._finished or self._options.force
        try:
            return self._progress.restore(self._folder, on_stray, self._on_replace, force)
        finally:
            self._report()

    def _writer(self, path: bytes, status: os.stat_result, entry: Entry | None) -> Writer:
        """Linux does not say who wrote a file, so this goes by when it was changed."""
        if (run := self._last_run) is None:
            return Writer.UNKNOWN if self._own else Writer.USER
        if not run.began <= status.st_ctime_ns < run.over:
            return Writer.USER
        # Users edit files while a job runs, too. So it must be one that the job is known to write.
        known = (
            entry is None or entry.mtime_ns >= run.first or self._options.append_only.cover(path)
        )
        return Writer.PROGRAM if known and status.st_ctime_ns < run.seen else Writer.UNKNOWN

    def _on_replace(self, found: list[tuple[Entry, bool]]) -> None:
        try:
            for entry, differs in found:
                with naming(entry.path):
                    self._replace(entry, differs)
        finally:
            self._strays.sync()

    def _replace(self, entry: Entry, differs: bool) -> None:
        status = os.lstat(self._folder.locate(entry.path))
        writer = self._writer(entry.path, status, entry)
        if not differs:
            # `chmod +x` is an edit too.
            mode = entry.kind == FILE and (status.st_mode ^ entry.mode) & SAFE_MODE_BITS
            if mode and self._last_run and status.st_ctime_ns >= self._last_run.seen:
                with suppress(OSError):
                    self._set_aside(entry.path, entry)
            return
        if writer == Writer.PROGRAM and stat.S_ISREG(status.st_mode) and status.st_size > SMALL:
            # A second copy of its state could leave the job no room to save.
            if status.st_size > self._room:
                if not self._options.append_only.cover(entry.path):  # that asks to be cut back
                    self._not_kept.append(entry.path)
                return
            self._room -= status.st_size
        try:
            self._set_aside(entry.path, entry)
        except OSError as error:  # it is a mount point, or someone else's
            raise CheckpointError(
                f"{self._shown(entry.path)} differs from the checkpoint, and cannot be moved "
                f"aside: {reason(error)}; to use it as it is, add `{_preferring(entry.path)}`",
                "local-io",
            ) from None

    def _on_stray(self, parent: int, name: bytes, path: bytes) -> None:
        self._set_aside(path, None)

    def _set_aside(self, top: bytes, entry: Entry | None) -> None:
        """All of what `entry` replaces; or with none, as much of a stray as may and can go."""
        folder, pending, full = self._folder, [top], []
        moved: list[tuple[Writer, int]] = []
        try:
            while pending:
                location = folder.locate(path := pending.pop())
                if not entry and (
                    folder.leaves_alone(path) or self._options.prefer_local.cover(path)
                ):
                    continue
                with nullcontext() if entry else self._if_movable(path):
                    is_folder = stat.S_ISDIR((status := os.lstat(location)).st_mode)
                    if is_folder and (names := folders.names_in(location)):
                        _check_no_mount_point(location)
                        pending += (path + b"/" + name for name in names)
                        full.append(location)
                    else:
                        self._strays.keep(path, writer := self._writer(path, status, entry))
                        moved += [] if is_folder else [(writer, status.st_ctime_ns)]
            for location in reversed(full):
                with suppress(OSError):  # it holds something that stays
                    os.rmdir(location)
        finally:
            if moved:
                other_kind = entry is not None and (entry.kind == FOLDER) != bool(full)
                self._moved.append(_Moved(*max(moved), top, len(moved), bool(entry), other_kind))

    @contextmanager
    def _if_movable(self, stray: bytes) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.ENOENT):  # a mount point is there by design
                self._options.warn(
                    f"{self._shown(stray)} is not in the checkpoint, but cannot be moved aside: "
                    f"{reason(error)}; name it in --exclude if it is no part of the job's state"
                )

    def _shown(self, path: bytes) -> str:
        return os.path.join(self._folder.name, paths.shown(path))

    def _names(self, found: list[bytes]) -> str:
        return some_names([self._shown(path) for path in found])

    def _report(self) -> None:
        with suppress(OSError):
            self._strays.sync()
        tell, warn, where = self._options.tell, self._options.warn, self._shown(self._strays.path)
        # A user's edit mostly comes after the program's last write, so the latest go first.
        moved = sorted(self._moved, reverse=True)
        edits = [each for each in moved if each.writer != Writer.PROGRAM]
        for each in edits[:_MOST_WARNINGS]:
            warn(self._advice(each))
        if rest := [each.path for each in edits[_MOST_WARNINGS:]]:
            warn(f"{self._names(rest)} did not match the checkpoint either, and are in {where}")
        for replaced, what in (
            (False, "the checkpoint lacks"),
            (True, "changed after the checkpoint"),
        ):
            if left := [each for each in moved[len(edits) :] if each.replaced == replaced]:
                files = plural(sum(each.files for each in left), "file")
                tell(f"moved {files} that {what} to {where}: {self._names([e.path for e in left])}")
        if self._not_kept:
            warn(
                f"the last run went on writing to {self._names(self._not_kept)} after its "
                f"checkpoint; that is undone with no copy, being over {format_size(MOST_BYTES)}"
            )

    def _advice(self, moved: _Moved) -> str:
        name, copy = self._shown(moved.path), self._shown(self._strays.path + b"/" + moved.path)
        what = "differed from" if moved.replaced else "is not in"
        if self._options.image:  # which refuses --prefer-local
            return (
                f"{name} {what} the checkpoint, and has been moved to {copy}; an image goes on "
                "only with its own files"
            )
        # Absolute, so that the command works from anywhere.
        places = (self._strays.path + b"/" + moved.path, moved.path)
        move = ["mv", "-bT" if moved.other_kind else "-T"]
        move += (os.fsdecode(self._folder.locate(each)) for each in places)
        when = "" if self._finished else "wait until the job has stopped, "
        return (
            f"{name} {what} the checkpoint, and has been moved to {copy}; if that is your edit and "
            f"you want it back, {when}run `{shlex.join(move)}`, and give `ckpt run` the option "
            f"`{_preferring(moved.path)}`"
        )


def _preferring(path: bytes) -> str:
    return shlex.join(["--prefer-local", "./" + glob.escape(paths.shown(path))])


def _check_no_mount_point(full_folder: bytes) -> None:
    try:
        os.rmdir(full_folder)
    except OSError as error:
        if error.errno == errno.EBUSY:  # unlike st_dev, this answer also shows a bind mount
            raise
