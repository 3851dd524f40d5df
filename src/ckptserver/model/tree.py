"""The entries of a checkpoint, and the rules that make them a safe tree."""

from json.encoder import encode_basestring_ascii as quote
from typing import NamedTuple

from . import paths
from .blocks import block_size, digest_at
from .errors import Invalid, failure
from .fields import Fields, count, dump, optional_count, required
from .limits import MAX_PATH_BYTES, MAX_SIZE

FILE, FOLDER, LINK = "file", "folder", "link"
KINDS = (FILE, FOLDER, LINK)


class Entry(NamedTuple):
    kind: str
    path: bytes
    mode: int
    mtime_ns: int
    size: int = 0
    target: bytes = b""
    digests: bytes = b""
    """A file's block digests, packed. Only an entry from a manifest has them."""
    open_ended: bool = False
    """A stream whose size shows only at its end."""

    def block(self, index: int) -> tuple[int, bytes]:
        """The size and the digest of one block."""
        return block_size(self.size, index), digest_at(self.digests, index)

    def to_json(self, more: str = "") -> bytes:
        """As `dump` would write its fields, and `more` of them. There may be millions of files."""
        if self.kind != FILE:
            return dump(self.to_fields())
        path, size = quote(paths.to_text(self.path)), f',"size":{self.size}' * (not self.open_ended)
        fields = f'"type":"file","path":{path},"mode":{self.mode},"mtime_ns":{self.mtime_ns}'
        return f"{{{fields}{size}{more}}}".encode()

    def to_fields(self) -> Fields:
        fields: Fields = {
            "type": self.kind,
            "path": paths.to_text(self.path),
            "mode": self.mode,
            "mtime_ns": self.mtime_ns,
        }
        if self.kind == LINK:
            fields["target"] = paths.to_text(self.target)
        elif self.kind == FILE and not self.open_ended:
            fields["size"] = self.size
        return fields


def parse_entry(fields: Fields, digests: bytes = b"") -> Entry:
    kind = fields.get("type")
    if kind not in KINDS:
        raise failure("protocol", f"{str(kind)[:40]!r} is not a kind of entry")
    path = paths.from_text(required(fields, "path", str))
    mode, mtime_ns = count(fields, "mode"), required(fields, "mtime_ns", int)
    if mode > 0o7777 or abs(mtime_ns) > MAX_SIZE * 10**9:
        raise Invalid(f"the mode or the mtime of {paths.shown(path[:200])} is out of range")
    if kind == FILE:
        size = optional_count(fields, "size")
        return Entry(FILE, path, mode, mtime_ns, size or 0, b"", digests, size is None)
    if kind == FOLDER:
        return Entry(FOLDER, path, mode, mtime_ns)
    target = paths.from_text(required(fields, "target", str))
    if not 0 < len(target) <= MAX_PATH_BYTES or b"\0" in target:
        raise Invalid(f"the link {paths.shown(path[:200])} has a target that Linux would refuse")
    return Entry(LINK, path, mode, mtime_ns, 0, target)


class TreeRules:
    """Each path comes once, after its parent, and that parent is a folder: never a link."""

    def __init__(self) -> None:
        self._is_folder = {b"": True}

    def __len__(self) -> int:
        return len(self._is_folder) - 1

    def __contains__(self, path: bytes) -> bool:
        return path in self._is_folder

    def add(self, entry: Entry) -> None:
        path = paths.check_path(entry.path)
        if path in self._is_folder:
            raise Invalid(f"{paths.shown(path)} is in the checkpoint twice; rename one of them")
        if not self._is_folder.get(paths.parent(path)):
            raise Invalid(f"the parent of {paths.shown(path)} is not a folder of the checkpoint")
        self._is_folder[path] = entry.kind == FOLDER
