"""What a program has open that a later run, perhaps on another host, could not give back to it."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from typing import NamedTuple

from ...model import paths
from ..processes.tree import read_proc
from ..workdir.folder import Folder
from .engine import Engine
from .namespaces import SHARED_MEMORY

SOCKET, DEVICE = "network socket", "device"
_WRITTEN, _READ, _LISTED = "written", "read", "listed"
# A database with a rollback journal. One in WAL mode has 2 and 2 at the end.
_SQLITE = re.compile(rb"SQLite format 3\0..\x01\x01", re.DOTALL)
_PLAIN_DEVICES = re.compile(r"/dev/(null|zero|full|u?random|tty|ptmx|pts/.*)")
_SHARED_MAPPING = re.compile(rb"^\S+ .w.s \S+ \S+ \d+ +(/.*)$", re.MULTILINE)


class Thing(NamedTuple):
    program: str
    kind: str
    path: str


def open_things(processes: list[int], engine: Engine) -> set[Thing]:
    tables = (read_proc(os.getpid(), f"net/{each}") for each in ("tcp", "tcp6", "udp", "udp6"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    ends = {f"socket:[{int(row[9])}]": (row[1], row[2]) for row in rows}
    # A process that forks under DMTCP has a second connection to us for a moment.
    own = {os.path.basename(os.path.realpath(fd)) for fd in glob("/proc/self/fd/*")}
    ours = {ends[name][0] for name in own & ends.keys()}
    sockets = {name for name, (_, far) in ends.items() if far not in ours}
    return {
        Thing(os.fsdecode(read_proc(pid, "comm").strip()), kind, path)
        for pid in processes
        for kind, path in _opened_by(pid, sockets, engine)
    }


def _opened_by(pid: int, sockets: set[str], engine: Engine) -> Iterator[tuple[str, str]]:
    engines = set()
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                target, status = os.readlink(link := f"/proc/{pid}/fd/{fd}"), os.stat(link)
                if int(fd) in engine.own_descriptors:
                    engines.add(os.fsencode(target))
                elif target in sockets:
                    yield SOCKET, ""
                elif stat.S_ISCHR(status.st_mode) and not _PLAIN_DEVICES.fullmatch(target):
                    yield DEVICE, target
                elif stat.S_ISDIR(status.st_mode):
                    if not read_proc(pid, f"fdinfo/{fd}").startswith(b"pos:\t0\n"):
                        yield _LISTED, target
                elif stat.S_ISREG(status.st_mode) and status.st_nlink and target.startswith("/"):
                    if os.lstat(link).st_mode & stat.S_IWUSR:
                        yield _WRITTEN, target
                    elif fd != "0":
                        yield _READ, target
    for path in _SHARED_MAPPING.findall(read_proc(pid, "maps")):
        if path not in engines and os.path.isfile(path):
            yield _WRITTEN, os.fsdecode(path)


def warning(thing: Thing, engine: Engine, folder: Folder, seen_as: str) -> str | None:
    """`seen_as` is the folder's path for the program."""
    program, kind, path = thing
    if kind in (SOCKET, DEVICE):
        why = engine.obstacle(kind)
        what = f"the device {path}" if path else f"a {kind}"
        return why and f"{program} has {what} open; {why}"
    if kind == _LISTED:
        return (
            f"{program} is reading the list of files in {path}, and on another file system it may "
            "meet some twice and miss others; have it read the whole list at once"
            if (path + "/").startswith(seen_as + "/")
            else None
        )
    if path.startswith(seen_as + "/"):
        if not folder.leaves_alone(inside := os.fsencode(path.removeprefix(seen_as + "/"))):
            return _sqlite_warning(program, inside, folder) if kind == _WRITTEN else None
        cause = f"has {paths.shown(inside)} open, which is not stored"
        cure = "take it out of --exclude, and keep the job's own log out of the program's hands"
    elif folder.holds(os.fsencode(path)):
        cause = f"has opened {path} by a path that holds only in this run"
        cure = f"give it a relative path, or one below {seen_as}"
    elif kind == _WRITTEN and os.path.dirname(path) != SHARED_MEMORY:
        cause, cure = f"writes to {path}, which is outside {folder.name}", "have it write there"
    else:
        return None
    return f"{program} {cause}, so a restart may fail or find that file out of step; {cure}"


def _sqlite_warning(program: str, inside: bytes, folder: Folder) -> str | None:
    with suppress(OSError), open(folder.locate(inside), "rb") as file:
        if _SQLITE.match(file.read(20)):
            return (
                f"{program} has the SQLite database {paths.shown(inside)} open, and after a "
                "restart SQLite would refuse to write to it; use `PRAGMA journal_mode=WAL`"
            )
    return None
