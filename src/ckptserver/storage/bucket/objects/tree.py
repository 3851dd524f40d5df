"""Durable changes below the shared folder, made so that NFS's caches and resent calls do no harm.

An NFS client may answer a lookup or a listing from its cache, until it has changed that folder
itself. A call that it had to send again may fail although it was done.
"""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from attrs import frozen

from ....model.blocks import Buffer
from ....model.errors import FULL_ERRNOS
from ....system.disk import durable, folders
from ..layout import new_id

T = TypeVar("T")

TOP = "."
TEMPORARY = ".tmp-"
TAKEN = (errno.EEXIST, errno.ENOTEMPTY)
_TRIES = 5


def parent_of(path: str) -> str:
    return os.path.dirname(path) or TOP


def temporary_in(folder: str) -> str:
    return f"{folder}/{TEMPORARY}{new_id()}"


def _upwards(folder: str) -> Iterator[str]:
    while folder != TOP:
        yield folder
        folder = parent_of(folder)


@frozen
class Tree:
    """Paths start from `fd`, so that no call can land under a mount point that has become bare."""

    fd: int
    cached: bool

    def refresh(self, folder: str) -> None:
        """Afterwards this host sees what is in the folder. FileNotFoundError is then true too."""
        if not self.cached:
            return
        try:
            self._change(folder)
        except FileNotFoundError:
            if folder == TOP:
                raise
            self.refresh(parent_of(folder))
            self._change(folder)

    def _change(self, folder: str) -> None:
        try:
            self.touch(path := temporary_in(folder))
        except OSError as error:
            if error.errno not in FULL_ERRNOS:
                raise
            os.utime(folder, dir_fd=self.fd)  # restores must work on a full file system
        else:
            self.unlink(path)

    def find(self, path: str, use: Callable[[], T]) -> T | None:
        """None if there truly is no such file."""
        with suppress(FileNotFoundError):
            return use()
        if self.cached:
            with suppress(FileNotFoundError):
                self.refresh(parent_of(path))
                return use()
        return None

    def entries(self, folder: str) -> dict[str, bool] | None:
        """Each name, and whether it is a folder's. None if the folder does not exist."""
        try:
            self.refresh(folder)
            with durable.opened(folder, durable.FOLDER_FLAGS, dir_fd=self.fd) as fd:
                return {each.name: each.is_dir(follow_symlinks=False) for each in os.scandir(fd)}
        except FileNotFoundError:
            return None

    def stat(self, path: str) -> os.stat_result:
        return os.lstat(path, dir_fd=self.fd)

    def read(self, path: str) -> tuple[bytes, os.stat_result]:
        with (
            durable.opened(path, os.O_RDONLY, dir_fd=self.fd) as fd,
            open(fd, "rb", buffering=0, closefd=False) as file,
        ):
            return file.readall(), os.fstat(fd)

    def touch(self, path: str, flags: int = 0) -> None:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o600, dir_fd=self.fd))

    def write(self, path: str, content: Buffer) -> None:
        """For a new, random name. The content is then durable, but not yet the name."""
        try:
            with durable.opened(path, os.O_WRONLY | os.O_CREAT, dir_fd=self.fd) as fd:
                durable.write_all(fd, content)
                os.fsync(fd)
        except OSError:
            with suppress(OSError):
                self.unlink(path)
            raise

    def mkdir(self, path: str) -> None:
        with suppress(FileExistsError):
            os.mkdir(path, 0o700, dir_fd=self.fd)

    def rename(self, old: str, new: str) -> None:
        os.rename(old, new, src_dir_fd=self.fd, dst_dir_fd=self.fd)

    def unlink(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path, dir_fd=self.fd)

    def discard(self, path: str) -> None:
        """Delete at once, so that nobody finds a piece of it, or moves one into place.

        The rename also proves that the name is still there. After a rename that failed but was
        done, NFS's cache may lead from the old name to the folder in its new place.
        """
        aside = temporary_in(parent_of(path))
        with suppress(FileNotFoundError):
            self.rename(path, aside)
        with suppress(OSError):  # `tidy` comes for the rest
            folders.delete(aside, self.fd)

    def sync(self, folder: str) -> None:
        with durable.if_supported():
            durable.sync_folder(folder, self.fd)

    def sync_upwards(self, folder: str) -> None:
        """Whoever made a folder on the way may have died before it synced the name."""
        for each in (*_upwards(folder), TOP):
            self.sync(each)

    def sync_nearest(self, folder: str) -> None:
        """After a deletion in this folder, which another server may have removed since."""
        for each in (*_upwards(folder), TOP):
            with suppress(FileNotFoundError):
                self.sync(each)
                break

    def make_in(self, folder: str, make: Callable[[str], None]) -> str:
        """Has `make` create a temporary entry in the folder, and makes the folder if need be."""
        for _ in range(_TRIES):  # other servers remove it while it is empty
            with suppress(FileNotFoundError):
                make(path := temporary_in(folder))
                return path
            with suppress(FileNotFoundError):
                for each in reversed(list(_upwards(folder))):
                    self.mkdir(each)
        self.refresh(folder)
        make(path := temporary_in(folder))
        return path

    def remove_if_empty(self, folder: str) -> str:
        """And so on upwards, but for the few at the top. Returns the first folder that stays."""
        while "/" in folder:
            try:
                with suppress(FileNotFoundError):
                    os.rmdir(folder, dir_fd=self.fd)
            except OSError:
                break
            folder = parent_of(folder)
        return folder

    @contextmanager
    def leaving_nothing(self, folder: str) -> Iterator[None]:
        """A write that fails takes away the folders that it made."""
        try:
            yield
        except OSError:
            self.remove_if_empty(folder)
            raise
