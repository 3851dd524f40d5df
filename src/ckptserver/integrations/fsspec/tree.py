"""The files of one checkpoint, or of one of its parts, by path."""

import errno
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...model import paths
from ...model.tree import FILE, FOLDER, LINK, Entry

_MOST_LINKS = 40


class Node(NamedTuple):
    entry: Entry
    part: int | None
    rival: int | None = None
    """A later part that has something else at this path."""


def not_found(path: str, why: object = None) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, str(why or os.strerror(errno.ENOENT)), path)


def _content(entry: Entry) -> object:
    return entry.kind, entry.size, entry.digests, entry.target


class Tree:
    def __init__(self, parts: Iterable[tuple[int | None, list[Entry]]], mtime_ns: int) -> None:
        self._nodes = {b"": Node(Entry(FOLDER, b"", 0o755, mtime_ns), None)}
        self._children: dict[bytes, list[bytes]] = defaultdict(list)
        for part, entries in parts:
            for entry in entries:
                if (first := self._nodes.get(entry.path)) is None:
                    self._nodes[entry.path] = Node(entry, part)
                    self._children[paths.parent(entry.path)].append(entry.path)
                elif first.rival is None and _content(first.entry) != _content(entry):
                    self._nodes[entry.path] = first._replace(rival=part)

    def find(self, path: bytes) -> Node | None:
        """It follows links as far as they stay inside the checkpoint."""
        here, ahead, links = b"", path.split(b"/")[::-1], 0
        while ahead:
            if (step := ahead.pop()) in (b"", b"."):
                continue
            if step == b"..":
                if not here:
                    return None
                here = paths.parent(here)
            elif (node := self._nodes.get(os.path.join(here, step))) is None:
                return None
            elif node.rival is not None:
                return node
            elif node.entry.kind != LINK:
                here = node.entry.path
            elif (links := links + 1) > _MOST_LINKS or node.entry.target.startswith(b"/"):
                return None
            else:
                ahead += node.entry.target.split(b"/")[::-1]
        return self._nodes[here]

    def children(self, folder: Node) -> Iterator[tuple[bytes, Node]]:
        """Of the links only those to files, since others could lead a walk round in circles."""
        for path in sorted(self._children.get(folder.entry.path, ())):
            node = self.find(path)
            if node and (node.entry.path == path or node.entry.kind == FILE):
                yield os.path.basename(path), node
