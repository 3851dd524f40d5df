"""The folder as it was at one moment, held so that the program can go on while it is stored."""

import os
import resource
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Self

from ...client.restore.marker import marked_error
from ...client.store.sources import Blocks, Source, describe
from ...model import paths
from ...model.blocks import BLOCK_SIZE, digest_of
from ...model.errors import CheckpointError, local_failure
from ...model.tree import FILE, LINK
from ...system.disk import durable
from .folder import Folder
from .patterns import Patterns

CHANGED = "source-changed"
_COPIED_BYTES = 32 << 20
_SPARE_DESCRIPTORS = 64
_AT_ONCE = 3  # one being stored, one waiting, one being taken


class _HeldSource(Source):
    """A file that may be renamed over or deleted meanwhile, and may grow if it is append-only."""

    fd: int | None = None
    content: bytes | None = None
    may_grow = False

    def hold(self, copy: bool) -> None:
        fd = os.open(self.location, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        self.fd = fd
        self.check(os.fstat(fd))
        if copy:
            # A copy survives even a rewrite in place.
            buffer = memoryview(bytearray(self.entry.size))
            self.content = b"".join(block or b"" for block, _, _ in self.blocks(buffer))

    def blocks(self, buffer: memoryview) -> Blocks:
        if self.content is None:
            yield from super().blocks(buffer)
        elif self.content:
            yield memoryview(self.content), len(self.content), digest_of(self.content)

    @contextmanager
    def opened(self) -> Iterator[int]:
        with super().opened() if self.fd is None else nullcontext(self.fd) as fd:
            yield fd

    def check(self, status: os.stat_result) -> None:
        same_file = (status.st_dev, status.st_ino) == self.inode
        grown = self.may_grow and same_file and status.st_size >= self.entry.size
        if not grown:
            super().check(status)

    def changed(self) -> CheckpointError:
        return _changed_error(self.entry.path)


def _changed_error(path: bytes) -> CheckpointError:
    return CheckpointError(
        f"{paths.shown(path)} changed after the program had said that its files were whole; name "
        "it in --append-only or --exclude, or call `ckpt commit` after the last write",
        CHANGED,
    )


class Snapshot:
    def __init__(
        self,
        folder: Folder,
        append_only: Patterns,
        warn: Callable[[str], None],
        moment_ns: int | None = None,
    ) -> None:
        """`moment_ns` is by the file system's clock."""
        self._moment_ns = moment_ns
        self.sources: list[_HeldSource] = []
        self.unsteady: list[bytes] = []
        """What changed while it was being taken, or after the moment that it stands for."""
        if os.path.lexists(folder.locate(paths.MARKER)):
            raise marked_error(folder.path)
        try:
            self._measure(folder, append_only, warn)
            self._hold()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise local_failure("read", error.filename or folder.name, error) from None
            raise

    def _measure(self, folder: Folder, append_only: Patterns, warn: Callable[[str], None]) -> None:
        known = {b""}
        for path, is_folder in folder.walk():
            location = folder.locate(paths.check_path(path))
            with suppress(FileNotFoundError, NotADirectoryError):
                if (source := describe(location, path)) is None:
                    warn(f"skipped {paths.shown(path)}: it is a FIFO, a socket or a device")
                elif paths.parent(path) in known:
                    held = _HeldSource(*source)
                    held.may_grow = append_only.cover(path)
                    settled = self._moment_ns is None or is_folder or held.may_grow
                    if not settled and os.lstat(location).st_ctime_ns > (self._moment_ns or 0):
                        self.unsteady.append(path)
                    if (
                        held.entry.kind == LINK
                        and os.path.isdir(location)
                        and not folder.holds(location)
                    ):
                        warn(
                            f"{paths.shown(path)} is stored as a link, without the folder that it "
                            f"leads to; keep the job's state inside {folder.name}"
                        )
                    self.sources.append(held)
                    known.add(path)

    def _hold(self) -> None:
        """Files beyond the limit on descriptors are opened when their turn comes, and checked."""
        most = (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS) // _AT_ONCE
        files = [each for each in self.sources if each.entry.kind == FILE]
        room, gone = _COPIED_BYTES, set()
        for file in files[: max(most, 0)]:
            copy = not file.may_grow and file.entry.size <= min(room, BLOCK_SIZE)
            room -= file.entry.size * copy
            try:
                file.hold(copy)
            except (FileNotFoundError, NotADirectoryError):
                gone.add(file.entry.path)
            except CheckpointError:
                self.unsteady.append(file.entry.path)
        self.leave_out(gone.__contains__)

    def steady(self) -> Self:
        """Closes it and raises, if anything is unsteady."""
        for path in self.unsteady[:1]:
            self.close()
            raise _changed_error(path)
        return self

    def note_changes(self, changed: Container[bytes]) -> None:
        rigid = (each.entry.path for each in self.sources if not each.may_grow)
        self.unsteady += [path for path in rigid if path in changed]

    def leave_out(self, unwanted: Callable[[bytes], bool]) -> None:
        durable.let_go(*(each.fd for each in self.sources if unwanted(each.entry.path)))
        self.sources = [each for each in self.sources if not unwanted(each.entry.path)]
        self.unsteady = [path for path in self.unsteady if not unwanted(path)]

    def close(self) -> None:
        self.leave_out(lambda _: True)
