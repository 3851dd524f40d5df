"""What kind of file system a folder lies on."""

import os
from contextlib import suppress

from . import durable

# These keep a file that is deleted while open under another name, so its folder cannot be removed.
_HIDING = frozenset({"nfs", "nfs4", "fuse", "fuseblk", "cifs", "smb3", "afs", "9p", "virtiofs"})
_SHARED = _HIDING | {"lustre", "gpfs", "ceph", "beegfs", "panfs", "gfs2", "ocfs2", "wekafs"}


def _type_of(folder: bytes) -> str:
    with suppress(OSError):
        device = os.stat(folder).st_dev
        wanted = b"%d:%d" % (os.major(device), os.minor(device))
        for line in durable.read_file("/proc/self/mountinfo").splitlines():
            if line.split()[2] == wanted:
                return os.fsdecode(line.partition(b" - ")[2].split()[0]).partition(".")[0]
    return ""


def hides_deleted_files(folder: bytes) -> bool:
    return _type_of(folder) in _HIDING


def may_be_shared(folder: bytes) -> bool:
    """Whether its files can change without this host's kernel taking part."""
    return _type_of(folder) in _SHARED
