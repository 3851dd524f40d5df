"""Finding the files of a store, named as `cp -r PATH... checkpoint/` would name them."""

import os
import stat
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from ...model import paths
from ...model.blocks import BLOCK_SIZE, digest_of, zero_digest
from ...model.errors import CheckpointError, Invalid, local_failure
from ...model.tree import FILE, FOLDER, LINK, Entry
from ...system.disk import durable, filesystem
from ...system.disk.blockfile import blocks_of, read_into
from ...system.writers import is_mapped
from ..net.retry import check_cancelled
from ..restore.marker import check_no_marker_above, marked_error

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Warn = Callable[[str], object]
Blocks = Generator[tuple[memoryview | None, int, bytes], None, None]
"""Each block of a file, or None for a hole, with its size and its digest."""

# A page is read in an instant, and small files are too many to ask about each.
_ONE_PAGE = 4096
_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}


class Sendable(Protocol):
    """An entry whose content can be read as often as a store has to begin again."""

    @property
    def entry(self) -> Entry: ...

    @property
    def allocated(self) -> int: ...

    def blocks(self, buffer: memoryview) -> Blocks: ...


class Source(NamedTuple):
    entry: Entry
    location: bytes
    inode: tuple[int, int] = (0, 0)
    """The device, and the number on it."""
    allocated: int = 0
    """An estimate of the file's size without its holes."""
    ctime_ns: int = 0
    links: int = 1

    @contextmanager
    def opened(self) -> Iterator[int]:
        # O_NONBLOCK, in case a FIFO has taken its place.
        with durable.opened(self.location, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK) as fd:
            yield fd
            # The files of /proc and their kind have content, and a size of 0.
            if not self.entry.size and os.read(fd, 1):
                raise self.changed()

    def blocks(self, buffer: memoryview) -> Blocks:
        """Fails if the file is not, from first to last, the one that we found."""
        try:
            with self.opened() as fd:
                self.check(before := os.fstat(fd))
                was_mapped = self.entry.size > BLOCK_SIZE and is_mapped(fd)
                digests = []
                for block, size, digest in self.read(fd, buffer):
                    digests.append(digest)
                    yield block, size, digest
                self.check(after := os.fstat(fd))
                # The ctime shows an mtime that was put back, but also a rename or a new link.
                touched = after.st_ctime_ns != before.st_ctime_ns
                in_doubt = touched and after.st_mtime_ns == self.entry.mtime_ns
                if in_doubt or was_mapped or (self.entry.size > _ONE_PAGE and is_mapped(fd)):
                    self._read_again(fd, digests)
        except FileNotFoundError:
            raise self.changed() from None
        except OSError as error:
            raise local_failure("read", self.location, error) from None

    def read(self, fd: int, buffer: memoryview) -> Blocks:
        for offset, size, hole in blocks_of(fd, self.entry.size):
            block = None if hole else read_into(fd, offset, buffer[:size])
            if block is not None and len(block) < size:
                raise self.changed()
            yield block, size, zero_digest(size) if block is None else digest_of(block)

    def _read_again(self, fd: int, digests: list[bytes]) -> None:
        buffer = memoryview(bytearray(min(self.entry.size, BLOCK_SIZE)))
        for first, (_, _, second) in zip(digests, self.read(fd, buffer), strict=True):
            check_cancelled.get()()
            if first != second:
                raise self.changed()

    def check(self, status: os.stat_result) -> None:
        found = self.inode, self.entry.size, self.entry.mtime_ns
        if ((status.st_dev, status.st_ino), status.st_size, status.st_mtime_ns) != found:
            raise self.changed()

    def changed(self) -> CheckpointError:
        return CheckpointError(
            f"{os.fsdecode(self.location)} changed while it was being stored, so nothing was "
            "committed; store when the job has finished writing it",
            "source-changed",
        )


def scan(
    given: Iterable[AnyPath], warn: Warn, skip: Callable[[bytes], bool] = lambda _: False
) -> list[Source]:
    """Each folder comes before its contents. `skip` is asked with paths in the checkpoint."""
    found: dict[bytes, Source] = {}
    locations = [os.fsencode(path) for path in given]
    if not locations or any(b"\0" in location for location in locations):
        raise Invalid("name at least one path to store, with no NUL in it")
    for location in locations:
        for source in _scan_one(location, warn, skip):
            path = paths.check_path(source.entry.path)
            first = found.setdefault(path, source)
            if first.inode != source.inode and {first.entry.kind, source.entry.kind} != {FOLDER}:
                raise Invalid(
                    f"{os.fsdecode(first.location)} and {os.fsdecode(source.location)} would both "
                    f"be stored as {paths.shown(path)}; store a folder that holds both"
                )
    # It would push a real checkpoint out.
    if not found and not all(map(os.path.isdir, locations)):
        raise Invalid("nothing is left to store; for a pipe's data, use --name FILE --size N -")
    if all(os.path.islink(location) and os.path.exists(location) for location in locations):
        raise Invalid(
            f"{os.fsdecode(locations[0])} is a link, and only the link would be stored; end a "
            "folder's name with /, name a file itself, or use --name FILE --size N - for a pipe"
        )
    if all(source.entry.kind == FOLDER for source in found.values()):
        warn(f"{os.fsdecode(locations[0])} holds no files, so the checkpoint is empty")
    return list(found.values())


def _scan_one(top: bytes, warn: Warn, skip: Callable[[bytes], bool]) -> Iterator[Source]:
    name = top.rstrip(b"/").rpartition(b"/")[2]
    pending = [(top, b"" if name in (b".", b"..") else name)]
    check_no_marker_above(top)
    while pending:
        check_cancelled.get()()
        location, path = pending.pop()
        try:
            source = describe(location, path)
            is_folder = source is not None and source.entry.kind == FOLDER
            names = sorted(os.listdir(location), reverse=True) if is_folder else []
        except OSError as error:
            raise local_failure("read", location, error) from None
        if source is None:
            warn(f"skipped {os.fsdecode(location)}: it is a FIFO, a socket or a device")
        elif path:
            if source.entry.kind == LINK and location == top:
                warn(f"{os.fsdecode(top)} is stored as a link, without what it points to")
            yield source
        if paths.MARKER in names:
            raise marked_error(location)
        for child in names:
            child_path = path + b"/" + child if path else child
            if paths.is_reserved(child):
                warn(f"skipped {os.fsdecode(os.path.join(location, child))}: a restore's own name")
            elif not (skip(child_path) or filesystem.is_its_own(os.path.join(location, child))):
                pending.append((os.path.join(location, child), child_path))


def describe(location: bytes, path: bytes) -> Source | None:
    status = os.lstat(location)
    kind = _KINDS.get(stat.S_IFMT(status.st_mode))
    if kind is None:
        return None
    size = status.st_size if kind == FILE else 0
    target = os.readlink(location) if kind == LINK else b""
    entry = Entry(kind, path, stat.S_IMODE(status.st_mode), status.st_mtime_ns, size, target)
    allocated = -(-status.st_blocks * 512 // BLOCK_SIZE) * BLOCK_SIZE
    inode = status.st_dev, status.st_ino
    return Source(entry, location, inode, min(size, allocated), status.st_ctime_ns, status.st_nlink)
