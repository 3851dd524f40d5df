"""Objects that can be swapped, with no lock: each is a folder in which a token is renamed.

    KEY#/7-5f3a...         a version, which never changes; its name is the ETag
    KEY#/head-7-5f3a...    the token, an empty file that is named for the current version

Only one rename of a token can succeed, however long a writer stalls, since no name is used twice.
The number counts the swaps, so it shows without any clock which versions can no longer win.
"""

import re
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TypeVar

from ....system import backoff
from ..layout import new_id
from .faults import Broken, Unsafe
from .tree import TAKEN, Tree, parent_of

T = TypeVar("T")

SUFFIX = "#"
SETTLE_SECONDS = 3.0
"""A listing that meets a rename may show any number of tokens, but not for this long."""
_HEAD = "head-"
_VERSION = re.compile(r"([0-9]+)-[0-9a-f]{24}")


def _number(version: str) -> int | None:
    return int(match[1]) if (match := _VERSION.fullmatch(version)) else None


def _heads(names: Collection[str]) -> list[str]:
    named = (name.removeprefix(_HEAD) for name in names if name.startswith(_HEAD))
    return list(filter(_VERSION.fullmatch, named))


def with_current(
    tree: Tree, folder: str, use: Callable[[str], T], replaced: str | None = None
) -> T | None:
    """Calls `use` with the current version, which is known not to be the `replaced` one."""
    seen, since, pauses = None, 0.0, backoff.pauses(0.001, 0.2)
    while True:
        began = time.monotonic()
        if (names := tree.entries(folder)) is None:
            return None
        heads = _heads(names)
        if len(heads) == 1 and heads != [replaced]:
            with suppress(FileNotFoundError):
                return use(heads[0])
        if (state := {*heads, *filter(_VERSION.fullmatch, names)}) != seen:
            seen, since = state, time.monotonic()
        elif began - since > SETTLE_SECONDS:
            if len(heads) > 1:
                raise Unsafe("an object has two current versions", folder)
            if heads == [replaced]:
                raise Unsafe("this host goes on seeing a file that has been renamed", folder)
            raise Broken("an object has lost its current version", folder)
        time.sleep(next(pauses))


def create(tree: Tree, folder: str, content: bytes) -> bool:
    """False if the object exists, perhaps through this very call."""
    parent, version = parent_of(folder), f"1-{new_id()}"
    with tree.leaving_nothing(parent):
        aside = tree.make_in(parent, tree.mkdir)
        try:
            tree.write(f"{aside}/{version}", content)
            tree.touch(f"{aside}/{_HEAD}{version}")
            tree.sync(aside)
            tree.rename(aside, folder)
        except OSError as error:
            with suppress(OSError):
                tree.discard(aside)
            if error.errno not in TAKEN:
                raise
            tree.refresh(parent)
            return False
    tree.sync_upwards(parent)
    return True


def swap(tree: Tree, folder: str, content: bytes, old: str) -> str | None:
    """The new version. None if `old` has been replaced, perhaps by this very call."""
    if (number := _number(old)) is None:
        return None
    new = f"{number + 1}-{new_id()}"
    try:
        tree.write(f"{folder}/{new}", content)
        tree.sync(folder)
    except FileNotFoundError:
        return None
    current: str | None = new
    try:
        tree.rename(f"{folder}/{_HEAD}{old}", f"{folder}/{_HEAD}{new}")
    except FileNotFoundError:
        if (current := with_current(tree, folder, str, replaced=old)) is None:
            return None
    tree.sync_upwards(folder)
    with suppress(OSError):  # the next swap tries again
        prune(tree, folder)
    return new if current == new else None


def prune(tree: Tree, folder: str) -> list[str]:
    """Deletes the versions that cannot become current. Returns those that still could."""
    names = tree.entries(folder) or {}
    if len(heads := _heads(names)) != 1:
        return []
    current = _number(heads[0]) or 0
    others = {name: number for name in names.keys() - heads if (number := _number(name))}
    if beaten := [name for name, number in others.items() if number <= current]:
        tree.sync(folder)  # or a power cut could bring back a token for one of them
    for name in beaten:
        tree.unlink(f"{folder}/{name}")
    return [name for name in others if name not in beaten]
