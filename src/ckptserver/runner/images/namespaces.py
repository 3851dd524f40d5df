"""The namespaces in which the program finds the same paths, process ids and clocks in every run."""

import ctypes
import os
import tarfile
import time
from contextlib import suppress
from pathlib import Path

from ...system.disk import durable

FIXED_FOLDER = "/run/ckpt-run/dir"
SHARED_MEMORY = "/dev/shm"
_SHARED_FILES = "shared-memory.tar"
PRIVATE = Path("/run/ckpt-run/private")

_NEW_TIME, _NEW_MOUNTS, _NEW_USERS, _NEW_PIDS = 0x80, 0x20000, 0x10000000, 0x20000000
_BIND, _RECURSIVE, _SLAVE, _NO_PROGRAMS = 0x1000, 0x4000, 0x80000, 0xE
_CLOCKS = (time.CLOCK_MONOTONIC, time.CLOCK_BOOTTIME)
_PR_CAP_AMBIENT, _RAISE = 47, 2
_CHANGING_IDS = {6, 7}  # with these, CRIU would try to become root
_CAPABILITY_VERSION = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result:
        raise OSError(number := ctypes.get_errno(), f"{what}: {os.strerror(number)}")


def _mount(source: str, target: str | Path, kind: str = "", flags: int = 0, data: str = "") -> None:
    texts = map(os.fsencode, (source, target, kind))
    _check(_libc.mount(*texts, ctypes.c_ulong(flags), data.encode()), f"mounting {target}")


def read_clocks() -> list[int]:
    return [time.clock_gettime_ns(each) for each in _CLOCKS]


def enter(clocks: list[int] | None) -> None:
    """Our next child is process 1, and its clocks go on from `clocks`."""
    if _libc.unshare(_NEW_MOUNTS | _NEW_PIDS):
        user, group = os.geteuid(), os.getegid()
        _check(_libc.unshare(_NEW_USERS | _NEW_MOUNTS | _NEW_PIDS), "making a user namespace")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # These clocks count from the boot, so a sleep would otherwise end days late on another host.
    if clocks and not _libc.unshare(_NEW_TIME):  # Linux 5.6 and later
        offsets = Path("/proc/self/timens_offsets")
        ours = [line.split() for line in offsets.read_text().splitlines()]
        lines = []
        for (name, seconds, rest), then, now in zip(ours, clocks, read_clocks(), strict=True):
            offset = int(seconds) * 10**9 + int(rest) + then - now
            lines.append(f"{name} {offset // 10**9} {offset % 10**9}\n")
        offsets.write_text("".join(lines))


def furnish(folder: str) -> None:
    """As process 1."""
    _mount("none", "/", flags=_RECURSIVE | _SLAVE)
    _mount("proc", "/proc", "proc", _NO_PROGRAMS)
    with durable.opened(folder, os.O_PATH) as work:
        _cover("/run")
        os.makedirs(FIXED_FOLDER)
        PRIVATE.mkdir(0o700)
        _mount(f"/proc/self/fd/{work}", FIXED_FOLDER, flags=_BIND | _RECURSIVE)
    with suppress(FileNotFoundError):
        _cover(SHARED_MEMORY)  # or else a restart would find the killed run's semaphores


def _cover(folder: str) -> None:
    """With one of our own, in which all that is there now shows through."""
    with durable.opened(folder, os.O_PATH) as old:
        _mount("tmpfs", folder, "tmpfs", data=f"mode={os.stat(old).st_mode & 0o7777:o}")
        for entry in os.scandir(f"/proc/self/fd/{old}"):
            if (place := Path(folder, entry.name)) != PRIVATE.parent:
                with suppress(OSError):  # it has gone
                    _mirror(entry, place)


def _mirror(entry: os.DirEntry[str], place: Path) -> None:
    if entry.is_symlink():
        return place.symlink_to(os.readlink(entry))
    (place.mkdir if entry.is_dir() else place.touch)(exist_ok=False)
    return _mount(entry.path, place, flags=_BIND | _RECURSIVE)


def pack_shared_memory(image: Path) -> None:
    """The program's own files there, with its named semaphores and segments."""
    with tarfile.open(image / _SHARED_FILES, "w") as archive:
        for path in sorted(Path(SHARED_MEMORY).glob("*")):
            if not path.is_symlink() and path.stat().st_dev == path.parent.stat().st_dev:
                archive.add(path, path.name)


def unpack_shared_memory(image: Path) -> None:
    with tarfile.open(image / _SHARED_FILES) as archive:
        archive.extractall(SHARED_MEMORY, filter="tar")


def pass_on_capabilities() -> None:
    """To the command that this process becomes. Only root would keep them otherwise."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    _libc.capget(header, sets)
    sets[2], sets[5] = sets[1], sets[4]  # all that are permitted become inheritable
    _libc.capset(header, sets)
    for capability in set(range(64)) - _CHANGING_IDS:
        _libc.prctl(_PR_CAP_AMBIENT, *map(ctypes.c_ulong, (_RAISE, capability, 0, 0)))
