"""Paths inside a checkpoint: bytes, written as text without loss."""

import re
from collections.abc import Iterator

from . import limits
from .errors import Invalid, failure

# A restore keeps its work under these names in the target folder.
STAGING_PREFIX = b".ckpt-staging-"
MARKER = b".ckpt-restoring"
# Where `ckpt commit` asks `ckpt run`, if it cannot reach its socket.
COMMITS = b".ckpt-commits"

_NEEDS_ESCAPE = re.compile("[%\udc80-\udcff]")
_ESCAPE = re.compile(b"%([0-9A-Fa-f]{2})")
_FORBIDDEN = frozenset({b"", b".", b".."})


def to_text(path: bytes) -> str:
    """UTF-8, with `%XX` for `%` and for each byte that is not UTF-8."""
    return _NEEDS_ESCAPE.sub(_percent, shown(path))


def _percent(match: re.Match[str]) -> str:
    return f"%{ord(match[0]) & 0xFF:02X}"


def from_text(text: str) -> bytes:
    try:
        raw = text.encode()
    except UnicodeEncodeError:
        raise failure("protocol", f"the path {text[:60]!r} is not valid UTF-8") from None
    return _ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), raw) if b"%" in raw else raw


def shown(path: bytes) -> str:
    return path.decode(errors="surrogateescape")


def parent(path: bytes) -> bytes:
    return path.rpartition(b"/")[0]


def lineage(path: bytes) -> Iterator[bytes]:
    """The path, and each folder on the way to it."""
    while path:
        yield path
        path = parent(path)


def is_reserved(name: bytes) -> bool:
    return name == MARKER or name.startswith(STAGING_PREFIX)


def check_path(path: bytes) -> bytes:
    """Refuse a path that could leave its tree, or that is past a limit."""
    parts = path.split(b"/")
    if b"\0" in path or not _FORBIDDEN.isdisjoint(parts):
        raise Invalid(f"the path {shown(path[:200])!r} must be relative, without '.' or '..'")
    if is_reserved(parts[0]):
        raise Invalid(f"the name {shown(parts[0])} is reserved for restores")
    if len(path) > limits.MAX_COMPONENT_BYTES:  # a shorter path can reach no limit
        for what, size, limit in (
            ("length", len(path), limits.MAX_PATH_BYTES),
            ("depth", len(parts), limits.MAX_PATH_DEPTH),
            ("longest name's length", max(map(len, parts)), limits.MAX_COMPONENT_BYTES),
        ):
            if size > limit:
                start = shown(path[:60])
                raise failure("limit", f"the path {start}...: {what} is {size}, limit {limit}")
    return path
