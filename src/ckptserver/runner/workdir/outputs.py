"""Finding the files that the job's stdout and stderr go to."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from ...system.disk import durable


def output_files() -> set[bytes]:
    """Ours, those of the job script that has started us, and those of a `tee` behind either."""
    targets = {_target(pid, fd) for pid in ancestry() for fd in (b"1", b"2")}
    if pipes := {target for target in targets if target.startswith(b"pipe:")}:
        for pid in os.listdir(b"/proc"):
            if pid.isdigit() and _target(pid, b"0") in pipes:
                targets.update(_written_by(pid))
    return set(filter(os.path.isabs, targets))


def _target(pid: bytes, fd: bytes) -> bytes:
    with suppress(OSError):
        return os.readlink(b"/proc/%s/fd/%s" % (pid, fd))
    return b""


def ancestry() -> Iterator[bytes]:
    pid = b"self"
    with suppress(OSError):
        while pid != b"0":
            yield pid
            pid = durable.read_file(b"/proc/%s/stat" % pid).rpartition(b")")[2].split()[1]


def _written_by(pid: bytes) -> Iterator[bytes]:
    with suppress(OSError), os.scandir(b"/proc/%s/fd" % pid) as descriptors:
        for each in descriptors:
            if each.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                yield _target(pid, each.name)
