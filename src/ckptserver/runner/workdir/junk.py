"""Folders that are not worth a checkpoint, which could only push a better one out."""

from collections.abc import Iterable, Mapping, Sequence

from ...client.net.retry import check_cancelled
from ...client.store.sources import Source
from ...model.blocks import BLOCK_SIZE
from ...model.tree import FILE, FOLDER, Entry


def looks_same(entry: Entry, stored: Mapping[bytes, Entry]) -> bool:
    """A folder's mtime moves with every temporary file, so it does not count."""
    old = stored.get(entry.path)
    return old is not None and entry == old._replace(
        digests=b"", mtime_ns=(entry if entry.kind == FOLDER else old).mtime_ns
    )


def is_repeat(sources: Sequence[Source], stored: Mapping[bytes, Entry]) -> bool:
    """The files are read, since a write need not move the mtime."""
    if len(sources) != len(stored) or not all(looks_same(each.entry, stored) for each in sources):
        return False
    buffer = memoryview(bytearray(BLOCK_SIZE))
    for file in (each for each in sources if each.entry.kind == FILE):
        for index, (_, size, digest) in enumerate(file.blocks(buffer)):
            check_cancelled.get()()
            if stored[file.entry.path].block(index) != (size, digest):
                return False
    return True


def _is_bare(entries: Iterable[Entry]) -> bool:
    """Whether it has no files but the hidden ones, which `rm -r *` leaves."""
    return all(each.kind == FOLDER or each.path.startswith(b".") for each in entries)


def lost_files(sources: Sequence[Source], stored: Mapping[bytes, Entry]) -> list[bytes]:
    """The stored files that are gone, if no other file has changed."""
    files = {each.entry.path: each.entry for each in sources if each.entry.kind != FOLDER}
    if not all(looks_same(each, stored) for each in files.values()):
        return []
    return [path for path, each in stored.items() if each.kind != FOLDER and path not in files]


def is_emptied(sources: Sequence[Source], stored: Mapping[bytes, Entry], pending: bool) -> bool:
    """Whether the files of the last save, stored or `pending`, are gone, with nothing new."""
    files = [each.entry for each in sources if each.entry.kind != FOLDER]
    if not files:
        return pending or any(each.kind != FOLDER for each in stored.values())
    unchanged = all(looks_same(each, stored) for each in files)
    return unchanged and _is_bare(files) and not _is_bare(stored.values())
