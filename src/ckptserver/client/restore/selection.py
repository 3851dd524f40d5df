"""The files and folders that someone has asked for, out of a whole checkpoint."""

import os
from collections.abc import Iterable

from ...model import paths
from ...model.blocks import digest_of
from ...model.errors import CheckpointError, Invalid
from ...model.fields import dump
from ...model.limits import MAX_MESSAGE_BYTES
from ...model.names import some_names
from ...model.tree import FOLDER, Entry
from ...protocol.requests import Restore
from ..store.sources import AnyPath


class Selection:
    def __init__(self, chosen: frozenset[bytes]) -> None:
        self._chosen = chosen
        self.folders_above = {
            folder
            for path in chosen
            for folder in paths.lineage(paths.parent(path))
            if not self.covers(folder)
        }
        self.key = digest_of(b"\0".join(sorted(chosen))).hex()[:16].encode()

    def narrow(self, request: Restore) -> Restore:
        """So that only their part of the manifest travels, unless naming them is too long."""
        texts = tuple(map(paths.to_text, sorted(self._chosen)))
        fits = texts and len(dump({"paths": texts})) <= MAX_MESSAGE_BYTES // 2
        return request.replace(paths=texts) if fits else request

    def covers(self, path: bytes) -> bool:
        return not self._chosen.isdisjoint(paths.lineage(path))

    def pick(self, entries: Iterable[Entry]) -> list[Entry]:
        """With the folders on the way to them."""
        return [
            entry
            for entry in entries
            if self.covers(entry.path)
            or (entry.kind == FOLDER and entry.path in self.folders_above)
        ]

    def check_found(self, entries: Iterable[Entry], which: str) -> None:
        """`entries` are all that there is in the checkpoint that `which` names."""
        present = {entry.path for entry in entries}
        if missing := sorted(self._chosen - present):
            folder = next((each for each in paths.lineage(missing[0]) if each in present), b"")
            near = sorted(path for path in present if paths.parent(path) == folder) or [folder]
            # Not NotFound, which a job would take as leave to start from zero.
            raise CheckpointError(
                f"{which} has no {_some(missing)}; it has {_some(filter(None, near))}",
                "no-such-file",
            )


NOTHING = Selection(frozenset())


def selection_of(names: Iterable[AnyPath] | AnyPath | None) -> Selection | None:
    """None stands for the whole checkpoint."""
    if names is None:
        return None
    chosen = frozenset(
        map(_clean, [names] if isinstance(names, str | bytes | os.PathLike) else names)
    )
    if not chosen:
        raise Invalid("the list of paths is empty; give None for the whole checkpoint")
    return None if b"." in chosen else Selection(chosen)


def _clean(name: AnyPath) -> bytes:
    typed = os.fsencode(name)
    if not typed:
        raise Invalid("a path is empty text; write . for the whole checkpoint")
    path = os.path.normpath(typed)
    if path.partition(b"/")[0] in (b"", b".."):
        raise Invalid(
            f"{paths.shown(typed)} is not a path inside a checkpoint; write it as `ckpt files` "
            "shows it, and name the folder to fill with --to"
        )
    return path


def _some(found: Iterable[bytes]) -> str:
    return some_names([*map(paths.shown, found)])
