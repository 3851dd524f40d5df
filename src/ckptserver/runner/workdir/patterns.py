"""The patterns of --watch, --append-only and --exclude."""

import os
import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import lru_cache

from ...model import paths
from ...model.errors import Invalid

_NO_SAVE = re.compile(
    r"(?<![a-z])(te?mp|part(ial)?|new|lock|log|out|err|pid|txt|swp|py|sh)(?![a-z])"
)
_VARIABLE = re.compile(r"\[.*?\]|[*?\d]")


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

    def nearly_match(self, path: bytes, to_the_end: bool = False) -> bool:
        """Whether its name is like one that would match, here or in another folder."""
        name = _VARIABLE.sub("", os.fsdecode(os.path.basename(path))).lower()
        return any(_is_near(pattern[-1].lower(), name, to_the_end) for pattern in self._patterns)


@lru_cache(maxsize=1024)
def _is_near(pattern: str, name: str, to_the_end: bool) -> bool:
    fixed = _VARIABLE.sub("", pattern)
    if len(fixed) < 3 or set(_NO_SAVE.findall(name)) - set(_NO_SAVE.findall(fixed)):
        return False
    pieces = re.findall(r"[^\W_]+", _VARIABLE.sub(" ", pattern))
    if pieces and re.search(".*".join(pieces) + r"[\W_]*$" * to_the_end, name):
        return True
    stem, extension = os.path.splitext(name)
    # Of a pattern such as *.ckpt, only the extension can be compared.
    forms = [extension] if pattern.startswith("*.") else [name]
    same_stem = stem == os.path.splitext(fixed)[0]
    return same_stem or bool(get_close_matches(fixed, forms, cutoff=0.75))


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
