"""The folder inside the target where a restore gathers its files.

Each has a number as its name. A folder that the target lacks is built here with all that it holds,
under their own names, so that one rename can move it.
"""

import fcntl
import itertools
import os
import threading
from contextlib import ExitStack, suppress

from ...model import paths
from ...model.blocks import Buffer
from ...model.errors import Unavailable
from ...model.limits import MAX_PATH_BYTES
from ...model.tree import Entry
from ...system.disk import durable, folders
from ...system.disk.blockfile import BlockFile
from ...system.disk.syncbatch import SyncBatch
from .target import Target, creation_mode, is_folder, naming

# O_NONBLOCK, in case a FIFO has taken the file's place.
READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class Staging:
    """Its name comes from the job, so the next restore clears what a killed one left.

    `add_small` may be called while another thread writes the other files.
    """

    def __init__(self, target: Target, key: bytes) -> None:
        self._target = target
        self._root = target.fd
        self.name = paths.STAGING_PREFIX + key
        self._names: dict[bytes, bytes] = {}
        self._count = itertools.count()
        self._batch = SyncBatch()
        self._batch_lock = threading.Lock()
        self._open: tuple[Entry, BlockFile] | None = None
        self.fd = self._claim()

    def _claim(self) -> int:
        while True:
            made = False
            with suppress(FileExistsError):
                os.mkdir(self.name, 0o700, dir_fd=self._root)
                made = True
            try:
                fd = folders.open_writable_folder(self.name, self._root)
            except NotADirectoryError:
                os.unlink(self.name, dir_fd=self._root)
                continue
            except FileNotFoundError:  # another restore has just ended
                continue
            with ExitStack() as unless_kept:
                unless_kept.callback(os.close, fd)
                if self._lock(fd):
                    if made and not os.listdir(fd):
                        unless_kept.pop_all()
                        return fd
                    # Others may have rights to a folder that we did not make.
                    folders.delete(self.name, self._root)

    def _lock(self, fd: int) -> bool:
        """False if its last holder has deleted the folder meanwhile."""
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Unavailable("another restore of this job is writing to the same folder") from None
        except OSError:
            pass  # some network file systems have no locks
        try:
            return os.path.samestat(os.fstat(fd), os.lstat(self.name, dir_fd=self._root))
        except FileNotFoundError:
            return False

    def name_of(self, entry: Entry) -> bytes:
        return self._names[entry.path]

    def _new_name(self, entry: Entry) -> bytes:
        parent, _, own = entry.path.rpartition(b"/")
        folder = self._names.get(parent)
        if folder is None or len(name := b"%s/%s" % (folder, own)) > MAX_PATH_BYTES:
            name = b"%d" % next(self._count)
        self._names[entry.path] = name
        return name

    def is_inside_its_folder(self, entry: Entry) -> bool:
        return b"/" in self._names.get(entry.path, b"")

    def add_folder(self, entry: Entry) -> None:
        """Before anything that it holds. One that the target has is not staged."""
        with naming(entry.path):
            if paths.parent(entry.path) not in self._names:
                try:
                    if is_folder(entry.path, self._root):
                        return
                except (PermissionError, NotADirectoryError):
                    return
            os.mkdir(self._new_name(entry), creation_mode(entry, 0o700), dir_fd=self.fd)

    def has(self, entry: Entry) -> bool:
        return entry.path in self._names

    def _open_file(self, entry: Entry) -> int:
        flags = os.O_WRONLY | os.O_NOFOLLOW
        if (name := self._names.get(entry.path)) is None:
            # Where names ignore case, two entries must not become one file.
            name, flags = self._new_name(entry), os.O_WRONLY | os.O_CREAT | os.O_EXCL
        return os.open(name, flags, creation_mode(entry, 0o600), dir_fd=self.fd)

    def _sync_later(self, fd: int) -> None:
        with self._batch_lock:
            self._batch.add(fd)

    def _file(self, entry: Entry) -> BlockFile:
        if self._open is None or self._open[0] is not entry:
            self._put_down()
            with naming(entry.path):
                self._open = entry, BlockFile(self._open_file(entry))
        return self._open[1]

    def _put_down(self) -> None:
        if self._open is not None:
            self.flush()
            fd, self._open = self._open[1].fd, None
            self._sync_later(fd)

    def write(self, entry: Entry, offset: int, block: Buffer) -> None:
        file = self._file(entry)
        with naming(entry.path):
            file.write(offset, block)

    def flush(self) -> None:
        if self._open is not None:
            with naming(self._open[0].path):
                self._open[1].flush()

    def finish(self, entry: Entry) -> None:
        """All of the file's blocks are written, or are zeros."""
        file = self._file(entry)
        with naming(entry.path):
            file.flush()
            if os.fstat(file.fd).st_size != entry.size:
                os.ftruncate(file.fd, entry.size)
            self._target.set_metadata(file.fd, entry)
        self._put_down()

    def add_small(self, entry: Entry, content: Buffer) -> None:
        """A whole file, which is shorter than a block."""
        with naming(entry.path):
            fd = self._open_file(entry)
            try:
                durable.write_all(fd, content)
                self._target.set_metadata(fd, entry)
            except BaseException:
                durable.let_go(fd)
                raise
        self._sync_later(fd)

    def add_link(self, entry: Entry) -> None:
        with naming(entry.path):
            self._target.make_link(entry, self._new_name(entry), self.fd)

    def sync_in_place(self, entry: Entry) -> None:
        """A file of the target's that is right, but that its writer may never have synced."""
        with naming(entry.path):
            fd = os.open(entry.path, READ_FLAGS, dir_fd=self._root)
        if os.fstat(fd).st_dev == os.fstat(self.fd).st_dev:
            return self._sync_later(fd)
        try:
            with durable.if_supported():  # as on a read-only image
                return os.fsync(fd)
        finally:
            os.close(fd)

    def sync(self) -> None:
        self._put_down()
        self._batch.sync()

    def close(self) -> None:
        self._batch.abandon()
        if self._open is not None:
            durable.let_go(self._open[1].fd)
        with suppress(OSError):
            folders.delete(self.name, self._root)
        os.close(self.fd)
