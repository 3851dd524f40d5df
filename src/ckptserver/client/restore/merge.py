"""All parts of a checkpoint as one tree."""

from collections.abc import Iterable

from ...model import paths
from ...model.errors import Invalid
from ...model.tree import Entry

ALL_PARTS = "all"


def merge(parts: Iterable[list[Entry]], which: str) -> dict[bytes, tuple[int, Entry]]:
    """Each path with the first part that has it, whose mode and mtime are then the ones used."""
    tree: dict[bytes, tuple[int, Entry]] = {}
    for part, entries in enumerate(parts):
        for entry in entries:
            first, taken = tree.setdefault(entry.path, (part, entry))
            if _content(taken) != _content(entry):
                raise Invalid(
                    f"parts {first} and {part} of {which} differ at {paths.shown(entry.path)}, so "
                    "they do not make one tree; restore each into a folder of its own with --part I"
                )
    return tree


def _content(entry: Entry) -> object:
    return entry.kind, entry.size, entry.digests, entry.target
