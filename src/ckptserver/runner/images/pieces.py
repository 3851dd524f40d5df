"""An image inside a checkpoint: the engine's files in pieces, and a note on how to join them."""

import json
import os
import shutil
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from ...client.store.sources import Blocks
from ...model.blocks import BLOCK_SIZE, digest_of
from ...model.errors import local_failure
from ...model.tree import FILE, FOLDER, Entry
from ...system.disk import durable
from ...system.disk.blockfile import read_into
from ..workdir.folder import IMAGE
from ..workdir.held import HeldSource
from .engine import Engine, Note

_NOTE = "note.json"


class _Piece(HeldSource):
    """Part of a file that nothing writes to any more."""

    offset = 0

    def blocks(self, buffer: memoryview) -> Blocks:
        try:
            with durable.opened(self.location, os.O_RDONLY) as fd:
                for done in range(0, self.entry.size, BLOCK_SIZE):
                    size = min(BLOCK_SIZE, self.entry.size - done)
                    if len(block := read_into(fd, self.offset + done, buffer[:size])) < size:
                        raise self.changed()
                    yield block, size, digest_of(block)
        except OSError as error:
            raise local_failure("read", self.location, error) from None


def _piece(name: str, file: Path, start: int, end: int) -> _Piece:
    path, size = os.path.join(IMAGE, name.encode()), end - start
    entry = Entry(FILE, path, 0o600, file.stat().st_mtime_ns, size, b"")
    piece = _Piece(entry, bytes(file), allocated=size)
    piece.offset = start
    return piece


def cut(engine: Engine, folder: Path, note: Note) -> Iterator[HeldSource]:
    """What to store for the image in `folder`. No memory is read or copied here."""
    yield HeldSource(Entry(FOLDER, IMAGE, 0o700, folder.stat().st_mtime_ns, 0, b""), bytes(folder))
    files: dict[str, list[str]] = {}
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        path = str(file.relative_to(folder))
        whole = [(digest_of(os.fsencode(path)).hex() if "/" in path else file.name, 0)]
        starts = [*(list(engine.pieces(file)) or whole), ("", file.stat().st_size)]
        files[path] = [name for name, _ in starts[:-1]]
        for (name, start), (_, end) in pairwise(starts):
            yield _piece(name, file, start, end)
    size = (folder / _NOTE).write_bytes(json.dumps(note | {"files": files}).encode())
    yield _piece(_NOTE, folder / _NOTE, 0, size)


def join(restored: Path, folder: Path) -> Note:
    """Move the engine's files into `folder`. This needs room for only one piece more."""
    note: Note = json.loads((restored / _NOTE).read_bytes())
    for path, names in note["files"].items():
        (file := folder / path).parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as whole:
            for name in names:
                with (restored / name).open("rb") as piece:
                    shutil.copyfileobj(piece, whole, BLOCK_SIZE)
                (restored / name).unlink()
    return note
