"""The patterns of --watch, --append-only and --exclude."""

import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from ...model import paths
from ...model.errors import Invalid


class Patterns:
    """One with no slash matches a name at any depth, and any other a path from the folder."""

    def __init__(self, texts: Iterable[str], folder: str) -> None:
        self.texts = list(texts)
        self._patterns = [_parse(text, folder) for text in self.texts]

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def match(self, path: bytes) -> bool:
        names = os.fsdecode(path).split("/")
        return any(_matches(pattern, names) for pattern in self._patterns)

    def cover(self, path: bytes) -> bool:
        """Whether the path matches, or lies in a folder that does."""
        return bool(self) and any(map(self.match, paths.lineage(path)))


def _parse(text: str, folder: str) -> list[str]:
    relative = text
    if os.path.isabs(text):
        relative = "./" + os.path.relpath(os.path.realpath(text), os.path.realpath(folder))
    names = [name for name in relative.split("/") if name not in ("", ".")]
    if not names or ".." in names:
        raise Invalid(
            f"the pattern {text!r} matches nothing inside {folder}; write it like '*.log'"
        )
    return names if "/" in relative.rstrip("/") else ["**", *names]


def _matches(pattern: Sequence[str], names: Sequence[str]) -> bool:
    if not pattern or not names:
        return not pattern and not names
    if pattern[0] == "**":
        rests = range(len(names) + 1)
        return any(_matches(pattern[1:], names[start:]) for start in rests)
    return fnmatchcase(names[0], pattern[0]) and _matches(pattern[1:], names[1:])
