"""Keeping a file's content for a store, while the program renames, deletes or rewrites it."""

import fcntl
import os
import resource
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import IO

from ...client.store.sources import Blocks, Source, describe
from ...model import paths
from ...model.blocks import BLOCK_SIZE
from ...model.errors import CheckpointError
from ...model.tree import FILE
from ...system.disk import durable, mounts
from ...system.disk.blockfile import read_into
from ...system.writers import is_mapped

CHANGED = "source-changed"
HELD_PREFIX = paths.STAGING_PREFIX + b"held-"
_MEMORY_BYTES = 32 << 20
_SPARE_DESCRIPTORS = 64
_FICLONE = 0x40049409
_AT_ONCE = 3  # one being stored, one waiting, one being taken


def changed_error(path: bytes) -> CheckpointError:
    return CheckpointError(
        f"{paths.shown(path)} changed after the program had said that its files were whole; name "
        "it in --append-only or --exclude, or call `ckpt commit` after the last write",
        CHANGED,
    )


class HeldSource(Source):
    """It fails if it is no longer as it was found, except that an append-only file may grow."""

    may_grow = False
    fd: int | None = None
    origin: Source | None = None
    """The file under its own name, if this is a hard link to it."""
    copy: list[tuple[bytes | int | None, int, bytes]] | None = None
    """Each block's content, or its offset in `fd`, with its size and its digest."""
    digests: list[bytes] | None = None
    """Of a mapped file, whose times do not show its changes."""
    is_clone = False
    """Whether `fd` is a clone, which shares the file's blocks until those are overwritten."""
    trusts_ctime = True
    on_change: Callable[[bytes], object] | None = None

    @property
    def is_fixed(self) -> bool:
        """Whether the program may now do with it what it likes."""
        return self.entry.kind != FILE or self.may_grow or self.is_clone or self.copy is not None

    @contextmanager
    def opened(self) -> Iterator[int]:
        with super().opened() if self.fd is None else nullcontext(self.fd) as fd:
            yield fd

    def blocks(self, buffer: memoryview) -> Blocks:
        if self.copy is None:
            for index, (block, size, digest) in enumerate(super().blocks(buffer)):
                if self.digests is not None and digest != self.digests[index]:
                    raise self.changed()
                yield block, size, digest
        for content, size, digest in self.copy or ():
            if isinstance(content, int):
                assert self.fd is not None
                yield read_into(self.fd, content, buffer[:size]), size, digest
            else:
                yield None if content is None else memoryview(content), size, digest

    def check(self, status: os.stat_result) -> None:
        if self.is_clone:
            return
        same_file = (status.st_dev, status.st_ino) == self.inode
        if self.may_grow and same_file and status.st_size >= self.entry.size:
            return
        super().check(status)
        if self.origin is not None:
            # FUSE keeps the times of each name apart, for a while.
            if (now := _still_there(self.origin)) and now.entry.mtime_ns != self.entry.mtime_ns:
                raise self.changed()
        elif self.trusts_ctime and status.st_ctime_ns != self.ctime_ns:
            # With no rename, link or chmod to explain it, the mtime was put back.
            now = _still_there(self)
            if now and now.entry == self.entry and now.links == self.links == 1:
                raise self.changed()

    def changed(self) -> CheckpointError:
        if self.on_change is not None:
            self.on_change(self.entry.path)
        return changed_error(self.entry.path)


def _still_there(source: Source) -> Source | None:
    with suppress(OSError):
        now = describe(source.location, source.entry.path)
        return now if now and now.inode == source.inode else None
    return None


def remove_leftovers(root: bytes) -> None:
    """The hard links of a run that was killed."""
    with suppress(OSError):
        for name in os.listdir(root):
            if name.startswith(HELD_PREFIX):
                shutil.rmtree(os.path.join(root, name), ignore_errors=True)


class Holder(ExitStack):
    """Holds the files of one snapshot, until it is closed.

    A small file is copied into memory, and a large one is kept open. Where an open file would keep
    the program from removing its folder, it is reached through a hard link instead.
    """

    def __init__(self, root: bytes, program_runs: bool) -> None:
        super().__init__()
        self.uses_links = mounts.hides_deleted_files(root)
        self._root = root
        self._program_runs = program_runs
        self._highest_fd = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
        self._most = self._highest_fd // _AT_ONCE
        # Small and large files count apart, so that many small ones cannot crowd out a large one.
        self._counts = Counter[bool]()
        self._memory_left = _MEMORY_BYTES
        self._buffer = memoryview(bytearray(BLOCK_SIZE))

    def hold(self, file: HeldSource, copy: bool) -> HeldSource:
        """Files beyond the limit on descriptors are opened when their turn comes, and checked."""
        file.trusts_ctime = not self.uses_links  # our own links change it
        size = file.entry.size
        in_memory = not file.may_grow and size <= min(self._memory_left, BLOCK_SIZE)
        copy = copy and not file.may_grow
        self._counts[size <= BLOCK_SIZE] += 1
        if self._counts[size <= BLOCK_SIZE] > self._most and not copy:
            return file
        if self.uses_links and (self._program_runs or not in_memory):
            file = self._linked(file)
        with ExitStack() as stack:
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            file.fd = fd = os.open(file.location, flags)
            stack.callback(durable.let_go, fd)
            if not size:
                # A truncation shows in the size before it shows in the times or to inotify.
                # This call takes the file's lock, and so waits for one that is under way.
                with suppress(OSError):
                    os.lseek(fd, 0, os.SEEK_DATA)
            file.check(os.fstat(fd))
            if in_memory:
                self._memory_left -= size
                file.copy = [
                    (None if block is None else bytes(block), length, digest)
                    for block, length, digest in file.blocks(self._buffer)
                ]
            elif copy and (self._clone(file, fd) or self._copy_to_disk(file)):
                return file
            elif not file.may_grow and is_mapped(fd):
                file.digests = [digest for _, _, digest in file.read(fd, self._buffer)]
            if in_memory or self.uses_links or fd >= self._highest_fd:
                file.fd = None
            else:
                self.push(stack.pop_all())
        return file

    def _linked(self, file: HeldSource) -> HeldSource:
        """Unchanged where there can be no link."""
        with suppress(OSError):
            link = b"%s/%d" % (self._links, self._counts.total())
            os.link(file.location, link, follow_symlinks=False)
            status = os.lstat(link)
            linked = HeldSource(*file._replace(location=link, inode=(status.st_dev, status.st_ino)))
            vars(linked).update(vars(file), origin=file)
            return linked
        return file

    @cached_property
    def _links(self) -> bytes:
        folder = tempfile.mkdtemp(prefix=HELD_PREFIX, dir=self._root)
        self.callback(_remove, folder)
        return folder

    @cached_property
    def _copies(self) -> IO[bytes]:
        folder = None if self.uses_links else self._root
        return self.enter_context(_nameless_file(folder))

    def _clone(self, file: HeldSource, fd: int) -> bool:
        """XFS, Btrfs and ZFS can. A small file is not worth a descriptor."""
        if self.uses_links or file.entry.size <= BLOCK_SIZE or fd >= self._highest_fd // 2:
            return False
        with suppress(OSError), ExitStack() as stack:
            clone = stack.enter_context(_nameless_file(self._root)).fileno()
            fcntl.ioctl(clone, _FICLONE, fd)
            file.check(os.fstat(fd))
            file.fd, file.is_clone = clone, True
            self.push(stack.pop_all())
        return file.is_clone

    def _copy_to_disk(self, file: HeldSource) -> bool:
        """Not where it would take half of the room that the program has left."""
        with suppress(OSError):
            fd, copy = self._copies.fileno(), list[tuple[bytes | int | None, int, bytes]]()
            room = os.fstatvfs(fd)
            if room.f_bavail * room.f_frsize > 2 * file.allocated:
                for block, size, digest in file.blocks(self._buffer):
                    copy.append((None if block is None else self._copies.tell(), size, digest))
                    durable.write_all(fd, block or b"")
                file.fd, file.copy = fd, copy
        return file.copy is not None


def _nameless_file(folder: bytes | None) -> IO[bytes]:
    return tempfile.TemporaryFile(buffering=0, prefix=HELD_PREFIX, dir=folder)


def _remove(folder: bytes) -> None:
    # FUSE hears a moment late that a file has been closed, and hides it until then.
    for _ in range(10):
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.lexists(folder):
            return
        time.sleep(0.02)
