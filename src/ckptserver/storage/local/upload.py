"""One upload's folder, which becomes a checkpoint by one rename."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ...model import blocks, paths
from ...model.blocks import BLOCK_SIZE, Buffer, digest_at, digest_of, zero_digest
from ...model.errors import Damaged, failure
from ...model.manifest import blocks_line
from ...system.disk import durable, folders
from ...system.disk.blockfile import BlockFile, blocks_of
from ...system.disk.buffers import BufferPool
from ...system.disk.syncbatch import SyncBatch
from ..interface import Origin, as_damage
from ..usage import FILE_COST, FOLDER_COST, NOTHING, Usage, padding
from .layout import FILES, MANIFEST

# What earlier connections left is moved here, and each file comes back when it is named again.
# So nothing gets into the checkpoint that the last connection did not announce.
_EARLIER = "earlier"
_HELD_BLOCKS_PER_LINE = 256


class UploadClaim(NamedTuple):
    folder: str
    earlier: Usage
    pool: BufferPool
    release: Callable[[bool, bool], None]
    """Is told whether to keep the folder, and whether it has been handed over."""


class SpoolUpload:
    def __init__(self, claim: UploadClaim) -> None:
        self.folder, self.earlier, self._pool, self._release = claim
        self._handed_over = False
        self._batch = SyncBatch()
        self._folders = [b"."]
        self._earlier: dict[bytes, tuple[int, bytearray]] = {}
        self._resumed = False
        self._fds: list[int] = []
        self._files_fd: int | None = None
        self._manifest: int | None = None
        self._borrowed: list[memoryview] = []
        self._path = self._base_path = b""
        self._file: BlockFile | None = None
        self._base_file: BlockFile | None = None
        self._in_place = bytearray()
        self._needs_sizing = False

    def open(self) -> None:
        try:
            os.mkdir(self.folder, 0o700)
        except FileExistsError:
            self._resumed = True
            os.makedirs(f"{self.folder}/{_EARLIER}", 0o700, exist_ok=True)
            with suppress(FileNotFoundError):
                moved = f"{self.folder}/{_EARLIER}/{os.urandom(8).hex()}"
                os.rename(f"{self.folder}/{FILES}", moved)
        os.mkdir(f"{self.folder}/{FILES}")
        self._manifest = self._open(MANIFEST, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def _open(self, name: str, flags: int) -> int:
        return os.open(f"{self.folder}/{name}", flags, 0o666)

    @property
    def _files(self) -> int:
        if self._files_fd is None:
            self._files_fd = self._open(FILES, durable.FOLDER_FLAGS)
        return self._files_fd

    def resume(self) -> Iterator[bytes]:
        if not self._resumed:
            return
        for name in os.listdir(f"{self.folder}/{_EARLIER}"):
            self._fds.append(root := self._open(f"{_EARLIER}/{name}", durable.FOLDER_FLAGS))
            earlier = len(self._earlier)
            for path, status in folders.walk(root):
                if stat.S_ISREG(status.st_mode) and path not in self._earlier:
                    yield from self._hash_earlier(root, path, status.st_size)
            if len(self._earlier) == earlier:
                os.close(self._fds.pop())

    def _hash_earlier(self, root: int, path: bytes, size: int) -> Iterator[bytes]:
        digests = bytearray()
        self._earlier[path] = root, digests
        line_bytes = _HELD_BLOCKS_PER_LINE * blocks.DIGEST_SIZE
        buffer = self._borrow()
        with durable.opened(path, os.O_RDONLY, dir_fd=root) as fd:
            # After a failed write the cache still shows the data, but calls it clean; drop that.
            durable.start_writeback(fd)
            file = BlockFile(fd)
            for offset, length, hole in blocks_of(fd, size):
                digests += file.digest(offset, buffer[:length], hole)
                if len(digests) % line_bytes == 0:
                    yield blocks_line(path, digests[-line_bytes:])
        self._give_back()
        if rest := len(digests) % line_bytes:
            yield blocks_line(path, digests[-rest:])

    def add_folder(self, path: bytes) -> None:
        os.mkdir(path, dir_fd=self._files)
        self._folders.append(path)

    def begin_file(self, path: bytes, size: int | None) -> None:
        root, self._in_place = self._earlier.pop(path, (None, bytearray()))
        if root is not None:
            os.rename(path, path, src_dir_fd=root, dst_dir_fd=self._files)
        flags = os.O_WRONLY if root is not None else os.O_WRONLY | os.O_CREAT | os.O_EXCL
        self._file = BlockFile(os.open(path, flags, 0o666, dir_fd=self._files))
        self._path = path
        self._needs_sizing = root is not None

    @property
    def _open_file(self) -> BlockFile:
        if self._file is None:  # after a rest
            self._file = BlockFile(os.open(self._path, os.O_WRONLY, dir_fd=self._files))
        return self._file

    def write(self, offset: int, block: Buffer, digest: bytes) -> None:
        self._open_file.write(offset, block)

    def write_zeros(self, offset: int, size: int) -> None:
        self._needs_sizing = True
        if digest_at(self._in_place, offset // BLOCK_SIZE) not in (b"", zero_digest(size)):
            self._open_file.write(offset, blocks.ZEROS[:size])

    def reuse(self, offset: int, size: int, digest: bytes, origin: Origin | None) -> None:
        if digest_at(self._in_place, offset // BLOCK_SIZE) == digest:
            return
        block = None if origin is None else self._read_base(origin, size)
        if block is None or len(block) != size or digest_of(block) != digest:
            name = paths.shown(self._path)
            raise failure("stale-block", f"the server no longer holds a block of {name}")
        self._open_file.write(offset, block)

    def _read_base(self, origin: Origin, size: int) -> memoryview | None:
        base, path, offset = origin
        if path != self._base_path:
            self._close_base_file()
        with suppress(Damaged), as_damage("the base"):
            if self._base_file is None:
                self._base_file, self._base_path = BlockFile(base.open_file(path)), path
            base.fetch(path, offset, size)
            return self._base_file.read(offset, self._borrow()[:size])
        return None

    def end_file(self, size: int) -> None:
        if self._needs_sizing:
            self._open_file.flush()
            os.ftruncate(self._open_file.fd, size)
        self._close_file()

    def _close_file(self) -> None:
        if (file := self._file) is not None:
            file.flush()
            self._file = None
            self._batch.add(file.fd)
        self._close_base_file()

    def _close_base_file(self) -> None:
        base_file, self._base_file = self._base_file, None
        if base_file is not None:
            durable.let_go(base_file.fd)

    def add_manifest(self, lines: Buffer) -> None:
        if self._manifest is None:
            self._manifest = self._open(MANIFEST, os.O_WRONLY | os.O_APPEND)
        durable.write_all(self._manifest, lines)

    def _close_manifest(self) -> None:
        manifest, self._manifest = self._manifest, None
        if manifest is not None:
            self._batch.add(manifest)

    def flush(self) -> None:
        if self._file is not None:
            self._file.flush()
        self._give_back()

    def rest(self) -> None:
        self._close_file()
        self._close_manifest()
        self._batch.sync()
        files, self._files_fd = self._files_fd, None
        durable.let_go(files)

    def seal(self) -> None:
        if self._resumed:
            folders.delete(f"{self.folder}/{_EARLIER}")
        self._close_manifest()
        for path in self._folders:
            self._batch.add(os.open(path, durable.FOLDER_FLAGS, dir_fd=self._files))
        self._batch.add(os.open(self.folder, durable.FOLDER_FLAGS))
        self._batch.sync()

    @contextmanager
    def handing_over(self) -> Iterator[str]:
        """For moving the sealed folder away. Once that has succeeded, `close` leaves it alone."""
        yield self.folder
        self._handed_over = True

    def close(self, keep: bool) -> None:
        keep = self._batch.abandon() and keep
        self._give_back()
        self._fds += [file.fd for file in (self._file, self._base_file) if file is not None]
        durable.let_go(self._files_fd, self._manifest)
        self._file = self._base_file = self._files_fd = self._manifest = None
        while self._fds:
            durable.let_go(self._fds.pop())
        self._release(keep, self._handed_over)

    def _borrow(self) -> memoryview:
        self._borrowed.append(self._pool.take())
        return self._borrowed[-1]

    def _give_back(self) -> None:
        while self._borrowed:
            self._pool.give(self._borrowed.pop())


def disk_usage(folder: str) -> Usage:
    """Of an upload's folder; nothing where that cannot be told."""
    data, overhead = 0, FOLDER_COST
    with suppress(OSError), durable.opened(folder, durable.FOLDER_FLAGS) as fd:
        for path, status in folders.walk(fd):
            size = min(status.st_size, status.st_blocks * 512)
            if not stat.S_ISREG(status.st_mode):
                overhead += FOLDER_COST
            elif path == MANIFEST.encode():
                overhead += FILE_COST + size + padding(size)
            else:
                data, overhead = data + size, overhead + FILE_COST + padding(size)
        return Usage(data, overhead)
    return NOTHING
