"""Reading one checkpoint's folder."""

import os
from collections.abc import Collection, Iterator
from functools import cached_property, lru_cache

from ...model import paths
from ...model.blocks import BLOCK_SIZE
from ...model.errors import Damaged
from ...model.limits import MAX_MESSAGE_BYTES, MAX_PATH_BYTES
from ...model.manifest import checked_chunks
from ...model.summary import Summary, decode_summary
from ...model.tree import Entry
from ...system.disk import durable
from ...system.disk.blockfile import BlockFile, blocks_of
from ...system.disk.buffers import aligned
from ..interface import Steps, as_damage
from .layout import FILES, MANIFEST, part_folder
from .trash import Trash

_FILE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW
_USUAL_TAIL = 4096
# Keyed by the bytes themselves, so it can never be stale.
_decode_usual = lru_cache(256)(decode_summary)


def read_summary(folder: str, dir_fd: int | None = None) -> Summary:
    """Reads only the end of the manifest, so its cost does not grow with the checkpoint."""
    path = f"{folder}/{MANIFEST}"
    with as_damage("the manifest"), durable.opened(path, os.O_RDONLY, dir_fd=dir_fd) as fd:
        size = os.fstat(fd).st_size
        tail = os.pread(fd, _USUAL_TAIL, max(size - _USUAL_TAIL, 0))
        if size > _USUAL_TAIL and tail.count(b"\n") < 3:
            return decode_summary(os.pread(fd, MAX_MESSAGE_BYTES, max(size - MAX_MESSAGE_BYTES, 0)))
    return _decode_usual(tail)


class SpoolReader:
    """Works through descriptors, so a rename into the trash does not disturb it."""

    def __init__(
        self, folder: str, part: int | None, trash: Trash, dir_fd: int | None = None
    ) -> None:
        self._trash = trash
        self._inside = part_folder(".", part)
        self._files = os.fsencode(f"{self._inside}/{FILES}/")
        with as_damage("its folder"):
            self._folder = os.open(folder, durable.FOLDER_FLAGS, dir_fd=dir_fd)
        try:
            self.summary = read_summary(self._inside, self._folder)
            self._inode = os.fstat(self._folder).st_ino
        except BaseException:
            os.close(self._folder)
            raise
        trash.hold(self._inode)

    def manifest(self, afresh: bool = False) -> Iterator[bytes]:
        return checked_chunks(self._manifest_chunks(), self.summary.entries_digest)

    def _manifest_chunks(self) -> Iterator[bytes]:
        path, length = f"{self._inside}/{MANIFEST}", self.summary.entries_bytes
        for offset in range(0, length, BLOCK_SIZE):
            # Opened for each chunk, so that an abandoned iterator holds no descriptor.
            with (
                as_damage("the manifest"),
                durable.opened(path, os.O_RDONLY, dir_fd=self._folder) as fd,
            ):
                chunk = os.pread(fd, min(BLOCK_SIZE, length - offset), offset)
            if not chunk:
                raise Damaged("the manifest is broken: it is cut short")
            yield chunk

    def open_file(self, path: bytes) -> int:
        try:
            if len(whole := self._files + path) <= MAX_PATH_BYTES:
                return os.open(whole, _FILE_FLAGS, dir_fd=self._folder)
            files = os.open(self._files, durable.FOLDER_FLAGS, dir_fd=self._folder)
            try:
                return os.open(path, _FILE_FLAGS, dir_fd=files)
            finally:
                durable.let_go(files)  # an error here would lose the file's descriptor
        except OSError:
            with as_damage(paths.shown(path)):  # entered only now, since it would slow each file
                raise

    def sibling(self, part: int) -> "SpoolReader":
        return SpoolReader(".", part, self._trash, self._folder)

    def fetch(self, path: bytes, offset: int, length: int) -> int:
        return length

    @cached_property
    def _buffer(self) -> memoryview:
        return aligned()

    def verify(self, entry: Entry, blocks: Collection[int]) -> Steps:
        name, buffer = paths.shown(entry.path), self._buffer
        fd = self.open_file(entry.path)
        try:
            with as_damage(name):
                if (size := os.fstat(fd).st_size) != entry.size:
                    raise Damaged(f"{name} has {size} bytes in place of {entry.size}")
                file = BlockFile(fd)
                for index, (offset, length, hole) in enumerate(blocks_of(fd, size)):
                    if index not in blocks:
                        continue
                    if (length, file.digest(offset, buffer[:length], hole)) != entry.block(index):
                        raise Damaged(f"{name} has a bad block at byte {offset}")
                    yield length
            if not size:
                yield 0  # so that a run of empty files can be paced and stopped too
        finally:
            os.close(fd)

    def close(self) -> None:
        self._trash.release(self._inode)
        durable.let_go(self._folder)
