"""The folder that keeps what a resume takes out of the way, and the bound on what it keeps."""

import errno
import itertools
import json
import os
import shutil
import stat
from collections import Counter
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from ...model import paths
from ...model.errors import Invalid
from ...system.disk import durable, folders
from .folder import STRAYS, Folder

MOST_BYTES = 64 << 20
MOST_FILES = 1000
MOST_VERSIONS = 10
# No larger than the files that people write.
SMALL = 1 << 20
_INDEX = STRAYS + b"/.index"


class Writer(IntEnum):
    """Who has probably changed a file. The later ones are kept for longer."""

    PROGRAM = 0
    UNKNOWN = 1
    USER = 2


class Kept(NamedTuple):
    place: str
    """Below the folder of strays: the folder of one resume, and then the file's former path."""
    writer: int
    size: int
    mtime_ns: int


class Strays:
    """The index lists what has been put here, oldest first. Nothing else is ever deleted."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder = folder
        self._kept = self._read_index()
        self._made: set[bytes] = set()
        # Another job may have had a run of this number here.
        names = itertools.chain([name], (f"{name}.{count}" for count in itertools.count(2)))
        self._name = next(each for each in names if not os.path.lexists(self._locate(each)))
        self.path = os.path.join(STRAYS, self._name.encode())
        """Of this resume's folder."""

    def _locate(self, place: str) -> bytes:
        return self._folder.locate(os.path.join(STRAYS, paths.from_text(place)))

    def _read_index(self) -> list[Kept]:
        with suppress(OSError, ValueError, TypeError, Invalid):
            rows = json.loads(durable.read_file(self._folder.locate(_INDEX)))
            kept = [Kept(str(place), *map(int, rest)) for place, *rest in rows]
            return [each for each in kept if self._is_untouched(each)]
        return []

    def _is_untouched(self, kept: Kept) -> bool:
        paths.check_path(paths.from_text(kept.place))
        parent = os.path.dirname(location := self._locate(kept.place))
        with suppress(OSError):
            status = os.lstat(location)
            same = (status.st_size, status.st_mtime_ns) == (kept.size, kept.mtime_ns)
            return same and os.path.realpath(parent) == parent
        return False

    def prune(self) -> list[bytes]:
        """Delete what is past a bound, and return its paths. The user's newest versions stay."""
        versions, newest, bounded, unwanted = Counter[str](), set(), [], []
        for kept in reversed(self._kept):
            versions[path := kept.place.partition("/")[2]] += 1
            if kept.writer == Writer.USER and path not in newest:
                newest.add(path)
            elif versions[path] > MOST_VERSIONS:
                unwanted.append(kept)
            else:
                bounded.append(kept)
        bounded.sort(key=lambda each: (-each.writer, max(each.size, SMALL)))  # else newest first
        room, files = MOST_BYTES, MOST_FILES
        for kept in bounded:
            if files and kept.size <= room:
                room, files = room - kept.size, files - 1
            else:
                unwanted.append(kept)
        gone = {kept.place: kept for kept in unwanted if self._delete(kept)}
        self._kept = [kept for kept in self._kept if kept.place not in gone]
        return [
            os.path.join(STRAYS, paths.from_text(kept.place))
            for kept in sorted(gone.values(), key=lambda each: -each.writer)
        ]

    def _delete(self, kept: Kept) -> bool:
        location = self._locate(kept.place)
        with suppress(OSError):
            (os.rmdir if stat.S_ISDIR(os.lstat(location).st_mode) else os.unlink)(location)
            os.removedirs(os.path.dirname(location))  # the index keeps its own folder
        return not os.path.lexists(location)

    def keep(self, path: bytes, writer: Writer) -> None:
        """Move a file, a link or an empty folder here."""
        source, target = self._folder.locate(path), self._folder.locate(self.path + b"/" + path)
        self._mirror(paths.parent(path))
        if paths.parent(path):  # it may be read-only
            os.close(folders.open_writable_folder(os.path.dirname(source), None))
        if stat.S_ISDIR(os.lstat(source).st_mode):
            self._mirror(path)
            os.rmdir(source)
        else:
            _move(source, target)
        status, place = os.lstat(target), f"{self._name}/{paths.to_text(path)}"
        self._kept.append(Kept(place, writer, status.st_size, status.st_mtime_ns))

    def _mirror(self, path: bytes) -> None:
        """With the modes of the originals, so that what was private stays so."""
        if not self._made:
            os.makedirs(self._folder.locate(self.path))
            self._made = {b"", STRAYS, self.path}
        for each in reversed(list(paths.lineage(path))):
            if (mirror := self.path + b"/" + each) not in self._made:
                mode = os.lstat(self._folder.locate(each)).st_mode & 0o777 | 0o700
                os.mkdir(self._folder.locate(mirror), mode)
                self._made.add(mirror)

    def sync(self) -> None:
        """Make the copies durable, and list them."""
        for path in self._made:
            with durable.if_supported():
                durable.sync_folder(self._folder.locate(path))
        if self._made:
            with suppress(OSError):  # what is not listed is kept for ever
                index = os.fsdecode(self._folder.locate(_INDEX))
                durable.replace_file(index, json.dumps(self._kept).encode())


def _move(source: bytes, target: bytes) -> None:
    try:
        return os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    try:
        shutil.copyfile(source, target, follow_symlinks=False)
        if not os.path.islink(target):
            with durable.opened(target, os.O_RDONLY) as fd:
                with suppress(OSError):
                    shutil.copystat(source, target)
                os.fsync(fd)
        with durable.if_supported():
            durable.sync_folder(os.path.dirname(target))
        return os.unlink(source)
    except OSError:
        with suppress(OSError):
            os.unlink(target)
        raise
