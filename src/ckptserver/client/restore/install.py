"""Moving staged files into place.

Every step goes through descriptors of real folders, opened one name at a time without following
links. So nothing that the target holds can lead a write outside it.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress

from ...model import paths
from ...model.blocks import BLOCK_SIZE, block_count, zero_digest
from ...model.errors import CheckpointError
from ...model.tree import FOLDER, LINK, Entry
from ...system.disk import durable, filesystem, folders
from ...system.disk.blockfile import read_into
from .marker import EVERYTHING, SOME, clear_marker, set_marker
from .selection import Selection
from .staging import Staging
from .target import Target, creation_mode, has_metadata, is_folder, naming

OnStray = Callable[[int, bytes, bytes], None]
"""Deals with something that the checkpoint lacks, given its folder, its name and its path."""
OnReplace = Callable[[list[tuple[Entry, bool]]], None]
"""Hears of the entries that are about to replace something, and whether its content differs."""


def delete_stray(folder: int, name: bytes, path: bytes) -> None:
    try:
        folders.delete(name, folder)
    except OSError as error:
        # A mount point, or what NFS or FUSE keeps of an open file.
        if error.errno != errno.EBUSY and not (
            error.errno == errno.ENOTEMPTY and _holds_no_files(name, folder)
        ):
            raise


def _holds_no_files(name: bytes, folder: int) -> bool:
    with durable.opened(name, durable.FOLDER_FLAGS | os.O_NOFOLLOW, dir_fd=folder) as fd:
        return all(
            stat.S_ISDIR(status.st_mode) or filesystem.is_its_own(path)
            for path, status in folders.walk(fd)
        )


class _Cursor:
    """The descriptor of one folder at a time, however deep that lies."""

    def __init__(self, root: int) -> None:
        self._root = self._fd = root
        self._way: list[bytes] = []

    def enter(self, path: bytes) -> int:
        names = path.split(b"/") if path else []
        if names[: len(self._way)] != self._way:
            self.close()
        for name in names[len(self._way) :]:
            self._go(folders.open_writable_folder(name, self._fd), [*self._way, name])
        return self._fd

    def _go(self, fd: int, way: list[bytes]) -> None:
        left, self._fd, self._way = self._fd, fd, way
        if left != self._root:
            os.close(left)

    def close(self) -> None:
        self._go(self._root, [])


def occupants(root: int, entries: list[Entry]) -> Iterator[tuple[Entry, os.stat_result]]:
    """What the target has in each entry's place, unless both are folders."""
    real = {b""}
    for entry in entries:
        if paths.parent(entry.path) in real:
            try:
                status = os.lstat(entry.path, dir_fd=root)
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue
            if entry.kind == FOLDER and stat.S_ISDIR(status.st_mode):
                real.add(entry.path)
            else:
                yield entry, status


def check_fits(target: Target, entries: list[Entry]) -> None:
    """Refuse, before anything changes, to delete a folder's contents for a file of its name."""
    for entry, status in occupants(target.fd, entries):
        with suppress(PermissionError):
            if stat.S_ISDIR(status.st_mode) and folders.names_in(entry.path, target.fd):
                raise CheckpointError(
                    f"{os.fsdecode(target.locate(entry.path))} is a folder with files in it, and "
                    f"the checkpoint has a {entry.kind} of that name; move it away, or have "
                    "--exact delete it",
                    "local-io",
                )


class Installer:
    """`same` has the status of each file and link of the target's whose content was right."""

    def __init__(
        self,
        target: Target,
        staging: Staging,
        same: Mapping[bytes, os.stat_result],
        selection: Selection | None,
    ) -> None:
        self._target = target
        self._staging = staging
        self._same = same
        self._selection = selection
        self._cursor = _Cursor(target.fd)
        self._inherits_alike: dict[bytes, bool] = {}

    def install(
        self,
        key: bytes,
        entries: list[Entry],
        on_stray: OnStray | None,
        on_replace: OnReplace | None,
    ) -> None:
        """With no `on_stray`, other files stay."""
        target, cursor = self._target, self._cursor
        tops = [entry.path for entry in entries if b"/" not in entry.path]
        if self._selection is not None:  # it must not pass for the repair of a larger restore
            key += SOME + self._selection.key
        elif on_stray is not None:
            tops.append(EVERYTHING)
        set_marker(target, key, tops)
        subfolders = [entry for entry in entries if entry.kind == FOLDER]
        staged = [each for each in entries if each.kind == FOLDER or self._staging.has(each)]
        with closing(cursor):
            if on_replace is not None:
                # A folder that may not be searched would hide what it holds.
                self._open_folders(subfolders)
                found = occupants(target.fd, staged)
                on_replace([(entry, not self._is_same(entry, status)) for entry, status in found])
            self._place_all(staged, on_stray)
            if on_stray is not None:
                self._clear_strays(entries, on_stray)
            # Last, and the deepest first: filling a folder changes its mtime and needs its rights.
            for entry in sorted(subfolders, key=lambda each: each.path.split(b"/"), reverse=True):
                with naming(entry.path):
                    self._settle_folder(cursor.enter(entry.path), entry)
        target.sync_folder(target.fd)
        clear_marker(target.fd, key)
        target.sync_folder(target.fd)

    def _open_folders(self, subfolders: list[Entry]) -> None:
        for entry in subfolders:
            with suppress(OSError):
                self._cursor.enter(entry.path)

    def _is_same(self, entry: Entry, status: os.stat_result) -> bool:
        """Its content was right, and nobody has written to it while the rest was fetched."""
        then = self._same.get(entry.path)
        return then is not None and all(
            getattr(then, fact) == getattr(status, fact)
            for fact in ("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
        )

    def _place_all(self, entries: list[Entry], on_stray: OnStray | None) -> None:
        moved_whole: set[bytes] = set()
        for entry in entries:
            parent, _, name = entry.path.rpartition(b"/")
            if parent in moved_whole and self._staging.is_inside_its_folder(entry):
                if entry.kind == FOLDER:
                    moved_whole.add(entry.path)
                continue
            with naming(entry.path):
                folder = self._cursor.enter(parent)
                if entry.kind != FOLDER:
                    self._place(folder, name, entry, on_stray)
                elif self._place_folder(folder, name, entry):
                    moved_whole.add(entry.path)

    def _place(self, folder: int, name: bytes, entry: Entry, on_stray: OnStray | None) -> None:
        try:
            self._move(entry, folder, name)
        except IsADirectoryError:
            if on_stray is not None:
                on_stray(folder, name, entry.path)
            with suppress(FileNotFoundError):
                os.rmdir(name, dir_fd=folder)
            self._move(entry, folder, name)
        except OSError as error:
            # It is a mount point, or someone else's.
            fixed = error.errno in (errno.EBUSY, errno.EPERM, errno.EACCES, errno.EROFS)
            if not (fixed and entry.path in self._same):
                raise
            if not has_metadata(self._same[entry.path], entry):
                self._target.note_refusal("set the mode and the mtime of", entry.path, error)

    def _place_folder(self, folder: int, name: bytes, entry: Entry) -> bool:
        """Whether the staged one has moved there, with what it holds."""
        if is_folder(name, folder):
            return False
        # Another rank may make it at any moment.
        with suppress(FileNotFoundError, IsADirectoryError):
            os.unlink(name, dir_fd=folder)
        if self._staging.has(entry) and self._may_rename(entry, folder):
            with suppress(OSError):  # what it holds then moves piece by piece
                self._rename(entry, folder, name)
                return True
        with suppress(FileExistsError):
            os.mkdir(name, creation_mode(entry, 0o700), dir_fd=folder)
        return False

    def _may_rename(self, entry: Entry, folder: int) -> bool:
        """Whether that gives the group and the ACL that a new file in this folder would have."""
        parent = paths.parent(entry.path)
        if parent not in self._inherits_alike:
            alike = filesystem.inheritance(folder) == filesystem.inheritance(self._staging.fd)
            self._inherits_alike[parent] = alike or not parent
        return self._inherits_alike[parent]

    def _rename(self, entry: Entry, folder: int, name: bytes) -> None:
        staging = self._staging
        os.rename(staging.name_of(entry), name, src_dir_fd=staging.fd, dst_dir_fd=folder)

    def _move(self, entry: Entry, folder: int, name: bytes) -> None:
        staging = self._staging
        if self._may_rename(entry, folder):
            try:
                return self._rename(entry, folder, name)
            except OSError as error:
                if error.errno != errno.EXDEV:  # another file system is mounted inside the target
                    raise
        folders.delete(staging.name, folder)
        try:
            self._copy(entry, folder, staging.name)
            os.rename(staging.name, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(staging.name, dir_fd=folder)
            raise
        return os.unlink(staging.name_of(entry), dir_fd=staging.fd)

    def _copy(self, entry: Entry, folder: int, name: bytes) -> None:
        if entry.kind == LINK:
            return self._target.make_link(entry, name, folder)
        staged, staging = self._staging.name_of(entry), self._staging.fd
        if not entry.mode & stat.S_IRUSR:
            with suppress(OSError):  # then the first chmod was refused too
                os.chmod(staged, 0o600, dir_fd=staging)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with (
            durable.opened(staged, os.O_RDONLY, dir_fd=staging) as source,
            durable.opened(name, flags, creation_mode(entry, 0o600), folder) as copy,
        ):
            for index in range(block_count(entry.size)):
                size, digest = entry.block(index)
                if digest != zero_digest(size):
                    offset = os.lseek(copy, index * BLOCK_SIZE, os.SEEK_SET)
                    durable.write_all(copy, read_into(source, offset, memoryview(bytearray(size))))
            os.ftruncate(copy, entry.size)
            self._target.set_metadata(copy, entry)
            return os.fsync(copy)

    def _clear_strays(self, entries: list[Entry], on_stray: OnStray) -> None:
        wanted = {entry.path for entry in entries}
        parents = [b"", *(entry.path for entry in entries if entry.kind == FOLDER)]
        for parent in filter(self._selection.covers, parents) if self._selection else parents:
            with naming(parent):
                folder = self._cursor.enter(parent)
                names = os.listdir(folder)
            for name in map(os.fsencode, names):
                path = parent + b"/" + name if parent else name
                stray = path not in wanted and not paths.is_reserved(path)
                if stray and not filesystem.is_its_own(self._target.locate(path)):
                    with naming(path):
                        on_stray(folder, name, path)

    def _settle_folder(self, folder: int, entry: Entry) -> None:
        # Only a folder's owner may set these, and someone else's folder is as they want it.
        if os.geteuid() in (0, os.fstat(folder).st_uid):
            self._target.set_metadata(folder, entry)
        self._target.sync_folder(folder)
