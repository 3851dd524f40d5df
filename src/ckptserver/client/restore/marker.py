"""The marker that a restore keeps in its target while old and new files are mixed there.

It is a folder with one file for each restore, since ranks may restore into one target at once.
That file lists the names at the top that the restore touches, each ended by NUL.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ...model.errors import CheckpointError
from ...model.paths import MARKER
from ...system.disk import durable, folders
from .target import Target

EVERYTHING = b"/"
SOME = b"-"
"""Follows the key in the name of a restore of only some paths."""
_FLAGS = durable.FOLDER_FLAGS | os.O_NOFOLLOW


def set_marker(target: Target, key: bytes, names: Iterable[bytes]) -> None:
    root = target.fd
    listing = b"".join(name + b"\0" for name in names)
    while True:
        with suppress(FileExistsError):
            os.mkdir(MARKER, dir_fd=root)
        try:
            os.close(folders.open_writable_folder(MARKER, root))
            with durable.opened(MARKER, _FLAGS, dir_fd=root) as marker:
                folders.delete(key + b".new", marker)
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with durable.opened(key + b".new", flags, 0o666, marker) as fd:
                    durable.write_all(fd, listing)
                    os.fsync(fd)
                os.rename(key + b".new", key, src_dir_fd=marker, dst_dir_fd=marker)
                target.sync_folder(marker)
        except IsADirectoryError:
            with durable.opened(MARKER, _FLAGS, dir_fd=root) as marker:
                folders.delete(key, marker)
        except NotADirectoryError:
            os.unlink(MARKER, dir_fd=root)
        except FileNotFoundError:
            if not os.fstat(root).st_nlink:
                raise
            # Another restore has just ended and taken the folder away.
        else:
            return target.sync_folder(root)


def clear_marker(root: int, key: bytes) -> None:
    with durable.opened(MARKER, _FLAGS, dir_fd=root) as marker:
        for name in map(os.fsencode, os.listdir(marker)):
            # A whole restore repairs what a killed one of some paths has left.
            if name == key or name.startswith(key + SOME):
                folders.delete(name, marker)
    with suppress(OSError):  # another restore's file is in it
        os.rmdir(MARKER, dir_fd=root)


def marked_error(folder: bytes) -> CheckpointError:
    name = os.fsdecode(folder)
    return CheckpointError(
        f"{name} holds an unfinished restore, so its files may not belong together; run that "
        f"restore again, or delete {os.path.join(name, MARKER.decode())} if they are sound",
        "unfinished-restore",
    )


def check_no_marker_above(location: bytes) -> None:
    """Refuse a path that an unfinished restore into one of its parents was replacing."""
    parent, name = os.path.split(location.rstrip(b"/") or b"/")
    path = os.path.normpath(os.path.join(os.path.realpath(parent), name))
    while (split := os.path.split(path))[1]:
        path, name = split
        if not {name, EVERYTHING}.isdisjoint(_touched_in(path)):
            raise marked_error(path)


def _touched_in(folder: bytes) -> Iterator[bytes]:
    marker = os.path.join(folder, MARKER)
    with suppress(OSError), os.scandir(marker) as lists:
        status = os.stat(folder)
        # In a folder like /tmp anyone can make a marker, and nobody can replace another's files.
        trusted = (0, os.geteuid(), status.st_uid)
        if status.st_mode & stat.S_ISVTX and os.lstat(marker).st_uid not in trusted:
            return
        for each in lists:
            with suppress(OSError):
                if each.is_file(follow_symlinks=False):
                    yield from durable.read_file(each.path).split(b"\0")
