"""The folder as it was at one moment, held so that the program can go on while it is stored."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Self

from ...client.restore.marker import marked_error
from ...client.store.sources import Source, describe
from ...model import paths
from ...model.errors import CheckpointError, local_failure
from ...model.tree import FILE, FOLDER, LINK, Entry
from . import links
from .folder import Folder
from .held import CHANGED, HeldSource, Holder, changed_error
from .patterns import Patterns


class Snapshot:
    def __init__(
        self,
        folder: Folder,
        append_only: Patterns,
        warn: Callable[[str], None],
        moment_ns: int | None = None,
        copy_up_to: float = -1,
        *,
        notes_fifos: bool = False,
        fixes: Callable[[Entry], bool] | None = None,
    ) -> None:
        """Of the whole folder as it is now, with the program waiting.

        With a `moment_ns`, by the file system's clock, it starts empty: `add` each path.
        Files of up to `copy_up_to` bytes are cloned or copied, as far as there is room, and so
        are those that `fixes` picks.
        """
        if os.path.lexists(folder.locate(paths.MARKER)):
            raise marked_error(folder.path)
        self.unsteady: list[bytes] = []
        """What changed while it was being taken, or after the moment that it stands for."""
        self.on_change: Callable[[bytes], object] | None = None
        """Hears of a file that changes before it has been read."""
        self.fifos: dict[bytes, int] | None = {} if notes_fifos else None
        """Their modes. No checkpoint holds them, so they are either noted or warned of."""
        self._folder = folder
        self._append_only = append_only
        self._warn = warn
        self._fixes = fixes
        self._moment_ns = moment_ns
        self._meta: dict[str, str] = {}
        self._held: dict[bytes, HeldSource] = {}
        self._holder = Holder(folder.path, program_runs=moment_ns is not None)
        if moment_ns is None:
            with self.closed_on_error():
                for path, _ in folder.walk():
                    self.add(path, copy_up_to)

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise local_failure("read", error.filename or self._folder.name, error) from None
            raise

    def __contains__(self, path: bytes) -> bool:
        return path in self._held

    @property
    def sources(self) -> list[HeldSource]:
        return [self._held[path] for path in sorted(self._held)]

    @property
    def meta(self) -> dict[str, str]:
        entries = (each.entry for each in self._held.values())
        return self._meta | links.folder_note(entries, self._folder.path)

    @property
    def is_fixed(self) -> bool:
        """Whether the program can no longer spoil its files, or those that `fixes` has picked."""
        loose = (each.entry for each in self._held.values() if not each.is_fixed)
        return not any(map(self._fixes or (lambda _: True), loose))

    def attach(self, sources: Iterable[HeldSource], meta: Mapping[str, str]) -> None:
        """What is no file of the folder, but belongs to the same checkpoint."""
        self._held |= {each.entry.path: each for each in sources}
        self._meta |= meta

    def on_close(self, callback: Callable[[], object]) -> None:
        """The last to be given is called first, on whichever thread closes it."""
        self._holder.callback(callback)

    def add(self, path: bytes, copy_up_to: float = -1) -> None:
        """With the folders above it. What has been deleted is left out."""
        if parent := paths.parent(path):
            if parent not in self._held:
                self.add(parent)
            if parent not in self._held or self._held[parent].entry.kind != FOLDER:
                return
        with suppress(FileNotFoundError, NotADirectoryError):
            if source := describe(location := self._folder.locate(paths.check_path(path)), path):
                picked = self._fixes is not None and self._fixes(source.entry)
                self._hold(source, copy=picked or source.entry.size <= copy_up_to)
            elif self.fifos is not None and stat.S_ISFIFO(mode := os.lstat(location).st_mode):
                self.fifos[path] = stat.S_IMODE(mode)
            else:
                self._warn(f"skipped {paths.shown(path)}: it is a FIFO, a socket or a device")

    def _hold(self, source: Source, copy: bool) -> None:
        entry, folder = source.entry, self._folder
        held = HeldSource(links.by_real_path(entry, folder.path), *source[1:])
        held.may_grow = self._append_only.cover(entry.path)
        changed_ns = entry.mtime_ns if self._holder.uses_links else source.ctime_ns
        is_late = self._moment_ns is not None and self._moment_ns < min(changed_ns, source.ctime_ns)
        if is_late and entry.kind != FOLDER and not held.may_grow:
            self.unsteady.append(entry.path)
        elif entry.kind == FILE:
            try:
                held = self._holder.hold(held, copy)
            except CheckpointError as error:
                if error.code != CHANGED:
                    raise
                self.unsteady.append(entry.path)
        elif (
            entry.kind == LINK and os.path.isdir(held.location) and not folder.holds(held.location)
        ):
            self._warn(
                f"{paths.shown(entry.path)} is stored as a link, without the folder that it "
                f"leads to; keep the job's state inside {folder.name}"
            )
        held.on_change = self.on_change
        self._held[entry.path] = held

    def note_change(self, path: bytes) -> None:
        if path in self._held and not self._held[path].may_grow and path not in self.unsteady[-1:]:
            self.unsteady.append(path)

    def leave_out(self, unwanted: Callable[[bytes], bool]) -> None:
        self._held = {path: each for path, each in self._held.items() if not unwanted(path)}
        self.unsteady = [path for path in self.unsteady if not unwanted(path)]

    def steady(self) -> Self:
        """Closes it and raises, if anything is unsteady."""
        for path in self.unsteady[:1]:
            self.close()
            raise changed_error(path)
        return self

    def close(self) -> None:
        self._held = {}
        self._holder.close()
