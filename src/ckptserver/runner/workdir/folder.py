"""The folder that the program runs in: what is the job's, and whether it has run there before."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress

from ...model import paths
from ...model.blocks import digest_of
from ...model.errors import local_failure
from ...system.disk import durable
from .outputs import output_files
from .patterns import Patterns

_STRAYS = b".ckpt-strays"
_STAMP_ATTRIBUTE = "user.ckpt-run"
_STAMP_FILE = b".ckpt-run"


class Folder:
    def __init__(self, name: str, exclude: Patterns) -> None:
        self.name = name
        self.path = os.fsencode(os.path.realpath(name))
        self._exclude = exclude
        self._outputs = {os.path.relpath(output, self.path) for output in output_files()}

    def open(self) -> str:
        """Make it if need be. Returns what tells it from every other folder on this host."""
        try:
            durable.make_folders(os.fsdecode(self.path))
            # Never closed, so that no later folder gets its inode while we run.
            status = os.fstat(os.open(self.path, durable.FOLDER_FLAGS))
        except OSError as error:
            raise local_failure("use the folder", self.name, error) from None
        return f"{status.st_dev}-{status.st_ino}"

    def locate(self, path: bytes) -> bytes:
        return os.path.join(self.path, path)

    def leaves_alone(self, path: bytes) -> bool:
        """Whether this is neither stored, restored nor moved as a stray."""
        return self._exclude.cover(path) or any(
            each in self._outputs
            or each in (_STRAYS, _STAMP_FILE)
            or paths.is_reserved(os.path.basename(each))
            for each in paths.lineage(path)
        )

    def walk(self, top: bytes = b"") -> Iterator[tuple[bytes, bool]]:
        """Each path of the job's below `top`, and whether it is a folder. Folders come first."""
        pending = [top]
        while pending:
            parent = pending.pop()
            try:
                with os.scandir(self.locate(parent)) as listing:
                    found = [(each.name, each.is_dir(follow_symlinks=False)) for each in listing]
            except (FileNotFoundError, NotADirectoryError):
                if parent:  # programs delete their older checkpoints at just this moment
                    continue
                raise
            for name, is_folder in sorted(found):
                if not self.leaves_alone(path := os.path.join(parent, name)):
                    yield path, is_folder
                    if is_folder:
                        pending.append(path)

    def _stamp_of(self, job: str) -> bytes:
        # With the inode, a copy of the folder does not pass for it.
        return b"%s %d\n" % (digest_of(job.encode()).hex().encode(), os.stat(self.path).st_ino)

    def stamp(self, job: str) -> None:
        """An attribute where the file system has them, since a program may mind a new file."""
        stamp = self._stamp_of(job)
        try:
            os.setxattr(self.path, _STAMP_ATTRIBUTE, stamp)
        except OSError:
            if not self.has_stamp(job):
                flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
                with durable.opened(self.locate(_STAMP_FILE), flags, 0o666) as fd:
                    durable.write_all(fd, stamp)
                    os.fsync(fd)
        durable.sync_folder(self.path)

    def has_stamp(self, job: str) -> bool:
        with suppress(OSError):
            return os.getxattr(self.path, _STAMP_ATTRIBUTE) == self._stamp_of(job)
        with suppress(OSError):
            return durable.read_file(self.locate(_STAMP_FILE)) == self._stamp_of(job)
        return False

    def new_strays_folder(self, run: int) -> bytes:
        """A new one, since another job may have had a run of this number here."""
        name = b"%s/run-%d" % (_STRAYS, run)
        while os.path.lexists(self.locate(name)):
            name += b"+"
        return name

    def holds(self, location: bytes) -> bool:
        return os.path.commonpath([self.path, os.path.realpath(location)]) == self.path

    def move_stray(self, stray: bytes, to: bytes) -> int:
        """All of `stray` but what is left alone. Returns how many files that was."""
        if self.leaves_alone(stray):
            return 0
        location = self.locate(stray)
        is_folder = os.path.isdir(location) and not os.path.islink(location)
        found = [(stray, is_folder), *(self.walk(stray) if is_folder else ())]
        for path, is_folder in reversed(found):
            source, target = self.locate(path), self.locate(os.path.join(to, path))
            os.makedirs(target if is_folder else os.path.dirname(target), exist_ok=True)
            if is_folder:
                with suppress(OSError):  # it holds something that is left alone
                    os.rmdir(source)
            else:
                shutil.move(os.fsdecode(source), os.fsdecode(target))
        return sum(not is_folder for _, is_folder in found)
