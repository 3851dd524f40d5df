"""Deleting what killed servers have left in a shared folder, and taking turns at such chores."""

import os
import time
from contextlib import suppress

from ..layout import DATA, HISTORY, JOBS, SERVERS
from . import versioned
from .root import OWN
from .tree import TEMPORARY, TOP, Tree

KINDS = (JOBS, HISTORY, SERVERS, DATA)
"""The folders of objects. Whatever else an admin keeps beside them is left alone."""
TURNS = f"{OWN}/turns"


def take_turn(tree: Tree, chore: str, seconds: float) -> bool:
    """True for the first server that asks in each period of that length.

    A host whose clock is wrong has periods of its own, which costs two more turns in each at most.
    """
    prefix = f"{chore}-{seconds:g}s-"
    name = f"{prefix}{time.time() // seconds:.0f}"
    try:
        tree.touch(f"{TURNS}/{name}", os.O_EXCL)
    except FileExistsError:
        return False
    for other in tree.entries(TURNS) or ():
        if other.startswith(prefix) and other != name:
            tree.unlink(f"{TURNS}/{other}")
    return True


def file_time(tree: Tree) -> float:
    """Now, by the clock that stamps the files, which may be a file server's."""
    os.utime(OWN, dir_fd=tree.fd)
    return tree.stat(OWN).st_mtime


def tidy(tree: Tree, folder: str, before: float) -> list[str]:
    """Clears one folder of what was last written `before`, and returns its subfolders.

    A wrong clock does no harm: a writer whose temporary file is taken begins again.
    """

    def is_old(name: str) -> bool:
        with suppress(FileNotFoundError):
            return tree.stat(f"{folder}/{name}").st_mtime < before
        return False

    def write_again(version: str) -> None:
        versioned.swap(tree, folder, tree.read(f"{folder}/{version}")[0], version)

    entries = tree.entries(folder) or {}
    for name in [name for name in entries if name.startswith(TEMPORARY) and is_old(name)]:
        tree.discard(f"{folder}/{name}")
        del entries[name]
    if folder in (TOP, OWN, TURNS):
        return []
    if not entries:
        tree.remove_if_empty(folder)
    elif folder.endswith(versioned.SUFFIX) and any(map(is_old, versioned.prune(tree, folder))):
        # Its writer may only be stalled, so that version must lose before it can be deleted.
        versioned.with_current(tree, folder, write_again)
    return [f"{folder}/{name}" for name in entries if entries[name] and name[0] != "."]
