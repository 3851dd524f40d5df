"""What kind of file system a folder lies on."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from . import durable

FSTAB = "/etc/fstab"

# These keep a file that is deleted while open under another name, so its folder cannot be removed.
_HIDING = frozenset({"nfs", "nfs4", "fuse", "fuseblk", "cifs", "smb3", "afs", "9p", "virtiofs"})
_SHARED = _HIDING | {"lustre", "gpfs", "ceph", "beegfs", "panfs", "gfs2", "ocfs2", "wekafs"}


class Mount(NamedTuple):
    point: str
    type: str
    """With its subtype, as in `fuse.ceph-fuse`."""
    options: frozenset[str]
    """Of the mount and of its file system."""


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda m: bytes([int(m[1], 8)]), field))


def _mounts() -> dict[bytes, Mount]:
    mounts = {}
    for line in durable.read_file("/proc/self/mountinfo").splitlines():
        own, system = (half.split(b" ") for half in line.split(b" - ", 1))
        options = os.fsdecode(b"%s,%s" % (own[5], system[2])).split(",")
        mounts[own[0]] = Mount(_unescaped(own[4]), _unescaped(system[0]), frozenset(options))
    return mounts


def mount_of(fd: int) -> Mount | None:
    """None if it has been unmounted, or lies outside this process's root."""
    # The device's number would not do: Btrfs and overlays report another than mountinfo has.
    found = re.search(rb"^mnt_id:\s*(\d+)", durable.read_file(f"/proc/self/fdinfo/{fd}"), re.M)
    return found and _mounts().get(found[1])


def unmounted_above(path: str) -> str | None:
    """A mount point on the way to `path` that /etc/fstab names, and that has nothing mounted."""
    points = {each.point for each in _mounts().values()}
    with suppress(OSError):
        for line in durable.read_file(FSTAB).splitlines():
            if len(fields := line.split()) > 1 and not fields[0].startswith(b"#"):
                point = os.path.normpath(_unescaped(fields[1]))
                if f"{path}/".startswith(f"{point}/") and point not in {"/", *points}:
                    return point
    return None


def _type_of(folder: bytes) -> str:
    with suppress(OSError), durable.opened(folder, os.O_PATH) as fd:
        if mount := mount_of(fd):
            return mount.type.partition(".")[0]
    return ""


def hides_deleted_files(folder: bytes) -> bool:
    return _type_of(folder) in _HIDING


def may_be_shared(folder: bytes) -> bool:
    """Whether its files can change without this host's kernel taking part."""
    return _type_of(folder) in _SHARED
