"""Whether servers can safely share a folder, as far as one host can find that out."""

import os
from contextlib import suppress
from typing import NamedTuple

from ....model.errors import CheckpointError
from ....model.fields import dump, load
from ....system.disk import durable, mounts
from ..backend import Fault
from . import plain
from .root import OWN
from .tree import Tree

_CACHING = ("nfs", "nfs4")
_SHARED = (*_CACHING, "lustre", "gpfs", "ceph", "fuse.ceph-fuse")
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "tmpfs")
LOST_WITH = {"tmpfs": "at a reboot", "overlay": "with the container, if this is one"}
_GIVES_UP = "a write that failed may still be done later; mount it with `hard`"
_LOSES = "a power cut could lose what was synced; mount it without that option"
_REFUSED = {
    "soft": _GIVES_UP,
    "softerr": _GIVES_UP,
    "softreval": "old records would be read while its server is away; mount it with `nosoftreval`",
    "nocto": "one host could miss what another has written; mount it with `cto`",
    "nobarrier": _LOSES,
    "barrier=0": _LOSES,
    "volatile": _LOSES,
    "fsync=volatile": _LOSES,
    "ro": "nothing can be stored; mount it with `rw`, and under systemd name the folder in "
    "ReadWritePaths=",
}
HOST = f"{OWN}/host"


class Kind(NamedTuple):
    type: str
    cached: bool
    local: bool


def judge_mount(fd: int) -> Kind:
    """Raises a Fault that says what to change."""
    if (mount := mounts.mount_of(fd)) is None:
        raise Fault("its file system is not among those in /proc/self/mountinfo")
    if mount.type not in _SHARED + _LOCAL:
        raise Fault(
            f"it is on a file system of the type {mount.type}, which is not known to rename "
            "atomically for all hosts; use NFS, Lustre, GPFS or CephFS, or for servers on one host "
            "a local disk with ext4 or XFS; or else use S3, or one server without --remote"
        )
    for option, why in _REFUSED.items():
        if option in mount.options:
            raise Fault(f"it is mounted with `{option}`, so {why}")
    return Kind(mount.type, mount.type in _CACHING, mount.type in _LOCAL)


def _this_host() -> dict[str, str]:
    """The boot's id is the kernel's, so containers share it. The others outlast a reboot."""
    host = {"name": os.uname().nodename}
    for field, path in (
        ("boot", "/proc/sys/kernel/random/boot_id"),
        ("machine", "/etc/machine-id"),
    ):
        with suppress(OSError):
            host[field] = durable.read_file(path).decode(errors="replace").strip()
    return host


def _recorded_host(tree: Tree) -> dict[str, object]:
    with suppress(CheckpointError):
        if found := plain.read(tree, HOST):
            return load(found.content)
    return {}


def _second_host(name: object, cure: str) -> Fault:
    return Fault(
        f"it is on a local file system, which only one host may use, and the host {name!r} "
        f"has used it too; put it on a shared file system, or {cure}"
    )


def claim_for_this_host(tree: Tree) -> None:
    """For a local file system, which two kernels would each cache in their own way."""
    ours, recorded = _this_host(), _recorded_host(tree)
    if recorded and not any(
        value and recorded.get(field) == value for field, value in ours.items()
    ):
        raise _second_host(recorded.get("name"), f"if that host has left it, delete {HOST} in it")
    if not recorded or recorded.get("boot") != ours.get("boot"):
        plain.install(tree, plain.stage(tree, HOST, dump(ours) + b"\n"), HOST, replace=True)


def check_still_alone(tree: Tree) -> None:
    """A second host gets past the claim if it is a clone of this one, or the file was deleted."""
    if (recorded := _recorded_host(tree)) and recorded.get("boot") != _this_host().get("boot"):
        raise _second_host(recorded.get("name"), "stop one host's servers and restart the other's")
