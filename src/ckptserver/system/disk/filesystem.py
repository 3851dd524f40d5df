"""What differs from one file system to the next."""

import os
import re
import stat
from contextlib import suppress
from functools import cache
from typing import Any

# What NFS, FUSE, SMB and AFS leave in place of a file that was deleted while it was open.
_DELETED = re.compile(
    rb"\.nfs[0-9a-f]{8,}|\.fuse_hidden[0-9a-f]{16}|\.__(smb|afs)[0-9A-F]+", re.IGNORECASE
)
EXT4, XFS, BTRFS, TMPFS = 0xEF53, 0x58465342, 0x9123683E, 0x01021994


def is_its_own(location: bytes) -> bool:
    """Whether the file system has put this there, so that it is no part of a user's work."""
    parent, name = os.path.split(location)
    if name != b"lost+found":
        return _DELETED.fullmatch(name) is not None
    with suppress(OSError):
        status = os.lstat(location)
        try:
            return not os.listdir(location) and os.path.ismount(os.path.realpath(parent))
        except PermissionError:
            return status.st_uid != os.geteuid()
    return False


def knows_its_holes(fd: int) -> bool:
    """Whether SEEK_DATA can be believed. Some OpenZFS releases report holes in fresh files."""
    return kind_of(fd) in (EXT4, XFS, BTRFS, TMPFS)


@cache
def libc() -> Any:
    import ctypes  # slow to import, and few commands need it

    library, int32, int64 = ctypes.CDLL(None, use_errno=True), ctypes.c_int, ctypes.c_int64
    library.sync_file_range.argtypes = int32, int64, int64, int32
    return library


def kind_of(fd: int) -> int | None:
    """The magic number of its file system."""
    import ctypes

    statfs = (ctypes.c_ulong * 32)()
    return None if libc().fstatfs(fd, statfs) else statfs[0] & 0xFFFFFFFF


def inheritance(folder: int) -> tuple[int | None, bytes]:
    """The group and the ACL that a folder gives to new files."""
    status, acl = os.fstat(folder), b""
    with suppress(OSError):
        acl = os.getxattr(folder, "system.posix_acl_default")
    return status.st_gid if status.st_mode & stat.S_ISGID else None, acl
