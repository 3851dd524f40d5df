"""The back end for a shared folder. See docs/reference/bucket-format.md."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ....model.blocks import Buffer
from ....model.errors import reason
from ..backend import Fault, Listed, Object, Unreadable
from ..layout import DATA, FORMAT, HISTORY
from . import plain, safety, versioned
from .faults import Missing
from .root import OWN, Root
from .tree import TOP, Tree, parent_of
from .versioned import SUFFIX

T = TypeVar("T")

_SYNCS_REMEMBERED = 10_000
_FILES_PER_CALL = 100
_STAGING_SECONDS = 600.0


def _checked(key: str) -> str:
    if any(not name or name[0] == "." or SUFFIX in name or "\0" in name for name in key.split("/")):
        raise ValueError(f"{key!r} is no key")
    return key


def _kind(key: str) -> str:
    return _checked(key).partition("/")[0]


def _is_plain(key: str) -> bool:
    """Of the data, only waiting parts are swapped. FORMAT must be cheap, as all keep reading it."""
    return key == FORMAT or (_kind(key) == DATA and not os.path.basename(key).startswith("part-"))


def _in_batches(names: list[str]) -> Iterator[list[str]]:
    """So that a long piece of work does not time out."""
    return (names[at : at + _FILES_PER_CALL] for at in range(0, len(names), _FILES_PER_CALL))


class SharedFolder:
    def __init__(self, root: Root, timeout: float) -> None:
        self._root = root
        self._timeout = timeout
        self._synced: set[tuple[str, str]] = set()

    def _call(self, work: Callable[[Tree], T]) -> T:
        return self._root.call(self._timeout, work)

    def get(self, key: str) -> Object | None:
        if key != FORMAT:
            return self._call(partial(self._get, key))
        try:
            return self._root.call(self._timeout, self._get_format, probing=True)
        except Missing:
            if not self._root.found:
                return None  # a store that has yet to be made
            raise

    def _get_format(self, tree: Tree) -> Object | None:
        """This is how a server asks whether all is well, and the mount may have been replaced."""
        kind = safety.judge_mount(tree.fd)
        self._root.cached = kind.cached
        if kind.local:
            safety.check_still_alone(tree)
        if self._root.is_slow:  # reads may come from a cache while every write hangs
            os.utime(OWN, dir_fd=tree.fd)
            tree.sync(OWN)
        if found := plain.read(tree, FORMAT):
            self._settle(tree, TOP, found.etag)
        return found

    def _get(self, key: str, tree: Tree) -> Object | None:
        if _is_plain(key):
            try:
                return plain.read(tree, key)
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
                raise Unreadable(reason(error)) from None

        def read(version: str) -> Object:
            content, _ = tree.read(f"{key}{SUFFIX}/{version}")
            self._settle(tree, key + SUFFIX, version)
            return Object(content, version)

        return versioned.with_current(tree, key + SUFFIX, read)

    def _settle(self, tree: Tree, folder: str, etag: str) -> None:
        """Its writer may have died before the sync, and a reader acts on what it sees."""
        if (folder, etag) not in self._synced:
            tree.sync_upwards(folder)
            self._note_synced(folder, etag)

    def _note_synced(self, folder: str, etag: str) -> None:
        if len(self._synced) >= _SYNCS_REMEMBERED:
            self._synced.clear()
        self._synced.add((folder, etag))

    def put(self, key: str, content: Buffer) -> None:
        if _is_plain(key):
            self._write_file(key, content, replace=True)
            return
        current = partial(versioned.with_current, folder=key + SUFFIX, use=str)
        while not self.swap(key, bytes(content), self._call(current)):
            pass

    def _write_file(self, key: str, content: Buffer, replace: bool) -> bool:
        # Two calls, so that one which timed out installs nothing from a buffer that is used again.
        staged = self._root.call(_STAGING_SECONDS, lambda tree: plain.stage(tree, key, content))
        return self._call(lambda tree: plain.install(tree, staged, key, replace))

    def swap(self, key: str, content: bytes, etag: str | None) -> bool:
        if not _is_plain(key):
            return self._call(partial(self._swap, key, content, etag))
        if etag is None:
            return self._write_file(key, content, replace=False)
        if key != FORMAT:
            raise Fault("this kind of object cannot be swapped in a folder")
        # Servers that raise the format together all write the same.
        unchanged = (found := self.get(key)) is not None and found.etag == etag
        return unchanged and self._write_file(key, content, replace=True)

    def _swap(self, key: str, content: bytes, etag: str | None, tree: Tree) -> bool:
        def write() -> bool:
            if etag is None:
                return versioned.create(tree, key + SUFFIX, content)
            if new := versioned.swap(tree, key + SUFFIX, content, etag):
                self._note_synced(key + SUFFIX, new)
            return new is not None

        if _kind(key) == DATA:
            return write()
        # Removing a job, collecting its data and starting a server all begin with a write.
        return self._root.reserve.with_room(write, urgent=_kind(key) != HISTORY)

    def delete(self, keys: list[str]) -> None:
        for batch in _in_batches(keys):
            self._call(partial(self._delete, batch))

    def _delete(self, keys: list[str], tree: Tree) -> None:
        for folder in (parents := set(map(parent_of, map(_checked, keys)))):
            with suppress(FileNotFoundError):
                tree.refresh(folder)
        for key in keys:
            if _is_plain(key):
                tree.unlink(key)
            else:
                tree.discard(key + SUFFIX)
        for folder in parents:
            tree.sync_nearest(tree.remove_if_empty(folder))
        if DATA in map(_kind, keys):
            self._root.reserve.refill()

    def _entries(self, folder: str) -> dict[str, bool]:
        entries = self._call(lambda tree: tree.entries(_checked(folder) if folder else TOP))
        return {name: is_folder for name, is_folder in (entries or {}).items() if name[0] != "."}

    def names(self, folder: str) -> list[str]:
        return [name.removesuffix(SUFFIX) for name in self._entries(folder)]

    def folders(self, folder: str) -> list[str]:
        entries = self._entries(folder)
        return sorted(name for name in entries if entries[name] and SUFFIX not in name)

    def objects(self, folder: str, after: str | None) -> Iterator[Listed]:
        return self._below(folder and f"{folder}/", "", after or "")

    def _below(self, top: str, prefix: str, after: str) -> Iterator[Listed]:
        names = []
        for name, is_folder in self._entries(f"{top}{prefix}".rstrip("/")).items():
            if SUFFIX in name[:-1]:
                continue
            if is_folder and not name.endswith(SUFFIX):
                names.append(f"{prefix}{name}/")
            elif is_folder != _is_plain(top + prefix + name.rstrip(SUFFIX)):
                names.append(prefix + name.rstrip(SUFFIX))
        wanted = sorted(name for name in names if name > after or after.startswith(name))
        for batch in _in_batches(wanted):
            files = [name for name in batch if name[-1] != "/" and name > after]
            found = self._call(partial(_describe, top, files)) if files else {}
            for name in batch:
                if name[-1] == "/":
                    yield from self._below(top, name, after)
                elif listed := found.get(name):
                    yield listed


def _describe(top: str, names: list[str], tree: Tree) -> dict[str, Listed | None]:
    def describe(name: str) -> Listed | None:
        key = top + name
        if _is_plain(key):
            status = tree.find(key, partial(tree.stat, key))
            return status and Listed(name, status.st_size, None)
        return versioned.with_current(
            tree,
            key + SUFFIX,
            lambda version: Listed(name, tree.stat(f"{key}{SUFFIX}/{version}").st_size, version),
        )

    return {name: describe(name) for name in names}
