"""The entry lines of `manifest.jsonl`, written and read a piece at a time.

A file's line comes after its blocks, when its size is known. A long file's earlier digests go
ahead in `blocks` lines, so that every line is short. The summary holds the digest of it all.
"""

from collections.abc import Callable, Iterable, Iterator

from xxhash import xxh3_128

from . import paths
from .blocks import BLOCK_SIZE, DIGEST_SIZE, block_count
from .errors import CheckpointError, Damaged, failure
from .fields import Fields, dump, load, required
from .limits import MAX_MESSAGE_BYTES
from .tree import FILE, FOLDER, Entry, TreeRules, parse_entry

_DIGESTS_PER_LINE = 1024


def blocks_line(path: bytes, digests: bytes | bytearray) -> bytes:
    return dump({"type": "blocks", "path": paths.to_text(path), "digests": digests.hex()}) + b"\n"


class ManifestWriter:
    """Checks a stream of entries and blocks, and turns it into manifest lines."""

    def __init__(self, max_entries: int) -> None:
        self.entries = 0
        self.files = 0
        self.size = 0
        self.length = 0
        self._max_entries = max_entries
        self._rules = TreeRules()
        self._hash = xxh3_128()
        self._lines = bytearray()
        self._file: Entry | None = None
        self._offset = 0
        self._digests = bytearray()
        self._entry_hash = xxh3_128()
        self._content = 0

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    @property
    def content(self) -> str:
        return f"{self._content:032x}"

    @property
    def untaken(self) -> int:
        return len(self._lines)

    def add_entry(self, entry: Entry) -> None:
        self._rules.add(entry)
        self.entries += 1
        if self.entries > self._max_entries:
            raise too_many_entries(self._max_entries)
        self.files += entry.kind != FOLDER
        self._entry_hash = xxh3_128(b"\0".join((entry.kind.encode(), entry.path, entry.target)))
        if entry.kind == FILE:
            self._file, self._offset = entry, 0
        else:
            # A folder holds no work, and an empty one is often caught just before its removal.
            self._content ^= 0 if entry.kind == FOLDER else self._entry_hash.intdigest()
            self._emit(entry.to_json() + b"\n")

    def add_block(self, size: int, digest: bytes) -> int:
        """Returns the block's offset in its file."""
        file, offset = self._file, self._offset
        if file is None:
            raise failure("protocol", "a block arrived outside a file")
        if offset % BLOCK_SIZE or not size:
            raise failure("bad-size", f"{paths.shown(file.path)} has a short block before its end")
        if not file.open_ended and offset + size > file.size:
            raise _wrong_size(file, offset + size)
        if len(self._digests) == _DIGESTS_PER_LINE * DIGEST_SIZE:
            self._emit(blocks_line(file.path, self._digests))
            self._digests.clear()
        self._digests += digest
        self._entry_hash.update(digest)
        self._offset += size
        self.size += size
        return offset

    def end_file(self) -> int | None:
        """Returns the size of the file that was open, if one was."""
        file, self._file = self._file, None
        if file is None:
            return None
        if not file.open_ended and self._offset != file.size:
            raise _wrong_size(file, self._offset)
        size = f',"size":{self._offset}' * file.open_ended
        self._emit(file.to_json(f'{size},"digests":"{self._digests.hex()}"') + b"\n")
        self._digests.clear()
        self._content ^= self._entry_hash.intdigest()
        return self._offset

    def take(self) -> bytearray:
        lines, self._lines = self._lines, bytearray()
        return lines

    def _emit(self, line: bytes) -> None:
        self._hash.update(line)
        self._lines += line
        self.length += len(line)


def too_many_entries(limit: int) -> CheckpointError:
    return failure(
        "limit",
        f"the checkpoint has more than {limit} files and folders (the server's --max-files); "
        "pack some into an archive",
    )


def _wrong_size(file: Entry, size: int) -> CheckpointError:
    name = paths.shown(file.path)
    return failure("bad-size", f"{name} was announced as {file.size} bytes, but {size} arrived")


def _lines(chunks: Iterable[bytes]) -> Iterator[Fields]:
    return map(load, _split(chunks))


def _split(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        if max(map(len, [rest, *lines])) > MAX_MESSAGE_BYTES:
            raise failure("protocol", "a line is too long")
        yield from lines
    if rest:
        raise failure("protocol", "the last line is cut short")


def _digests(fields: Fields) -> bytes:
    try:
        digests = bytes.fromhex(required(fields, "digests", str))
    except ValueError:
        raise failure("protocol", "digests must be hexadecimal") from None
    if len(digests) % DIGEST_SIZE:
        raise failure("protocol", "a digest is cut short")
    return digests


def checked_chunks(chunks: Iterable[bytes], digest: str) -> Iterator[bytes]:
    """Passes the entry lines through, and raises Damaged at the end unless they were right."""
    seen = xxh3_128()
    for chunk in chunks:
        seen.update(chunk)
        yield chunk
    if seen.hexdigest() != digest:
        raise Damaged("the manifest is broken: its checksum is wrong")


def read_entries(chunks: Iterable[bytes]) -> Iterator[Entry]:
    """The entries of a manifest. Raises Damaged unless they form a safe tree."""
    rules = TreeRules()
    digests = bytearray()
    try:
        for fields in _lines(chunks):
            if fields.get("type") in ("blocks", FILE):
                digests += _digests(fields)
            if fields.get("type") == "blocks":
                continue
            entry = parse_entry(fields, bytes(digests))
            rules.add(entry)
            if entry.open_ended or len(digests) != block_count(entry.size) * DIGEST_SIZE:
                raise failure("protocol", f"{paths.shown(entry.path)} lacks its size or digests")
            digests.clear()
            yield entry
        if digests:
            raise failure("protocol", "the last digests belong to no file")
    except CheckpointError as error:
        if error.code not in ("protocol", "invalid", "limit"):
            raise
        raise Damaged(f"the manifest is broken: {error}") from None


def lines_about(
    manifest: Callable[[], Iterable[bytes]], chosen: frozenset[bytes]
) -> Iterator[bytes]:
    """The lines at, below and above these paths, which form a tree of their own.

    If a path is missing, the other lines follow, so that the client can say what there is instead.
    """
    above, missing = {each for path in chosen for each in paths.lineage(path)}, set(chosen)

    def lines(wanted: bool) -> Iterator[bytes]:
        for line in _split(manifest()):
            path = paths.from_text(required(load(line), "path", str))
            missing.discard(path)
            if wanted == (path in above or not chosen.isdisjoint(paths.lineage(path))):
                yield line + b"\n"

    yield from lines(wanted=True)
    if missing:
        yield from lines(wanted=False)


def read_digests(chunks: Iterable[bytes]) -> dict[str, bytearray]:
    """Only the block digests, by the path's text: all that a delta needs."""
    held: dict[str, bytearray] = {}
    for fields in _lines(chunks):
        if "digests" in fields:
            held.setdefault(required(fields, "path", str), bytearray()).extend(_digests(fields))
    return held
