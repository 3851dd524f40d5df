"""CRIU's image files: two magic numbers, and then protobuf messages, each after its size."""

import os
import re
import resource
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from pathlib import Path

from ..engine import PIECE_BYTES

_MAGIC_BYTES = 8
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
# The fields' numbers, from CRIU's pagemap.proto, core.proto, creds.proto and regfile.proto.
_PAGES_ID = 1
_ADDRESS, _PAGES, _FLAGS, _PAGES_SINCE_4_2 = 1, 2, 4, 5
_PRESENT = 4
_THREAD, _CREDENTIALS = 5, 10
_REGULAR_FILE, _NAME = 3, 6
_GROUP_IDS, _GROUPS = (2, 4, 6, 8), 14

_Field = tuple[int, int, int | bytes]
"""Its number, its wire type and its value."""


def _read_varint(source: BytesIO) -> int:
    number = shift = 0
    for (byte,) in iter(lambda: source.read(1), b""):
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            break
    return number


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )


def _fields(message: bytes) -> Iterator[_Field]:
    source = BytesIO(message)
    while tag := _read_varint(source):
        number, kind = divmod(tag, 8)
        if kind == _VARINT:
            yield number, kind, _read_varint(source)
        else:
            yield number, kind, source.read(_FIXED_BYTES.get(kind) or _read_varint(source))


def _message(fields: Iterable[_Field]) -> bytes:
    message = bytearray()
    for number, kind, value in fields:
        message += _varint(number * 8 + kind)
        if isinstance(value, int):
            message += _varint(value)
        else:
            message += (_varint(len(value)) if kind == _DELIMITED else b"") + value
    return bytes(message)


def _edited(message: bytes, path: list[int], edit: Callable[[bytes], bytes]) -> bytes:
    """With `edit` applied to the inner message that these field numbers lead to."""
    if not path:
        return edit(message)
    fields = list(_fields(message))
    for index, (number, kind, value) in enumerate(fields):
        if number == path[0] and isinstance(value, bytes):
            fields[index] = number, kind, _edited(value, path[1:], edit)
    return _message(fields)


def set_groups(folder: Path, group: int, others: list[int]) -> None:
    """Give every thread this run's groups. CRIU would try to set the old, which only root may."""

    def edit(credentials: bytes) -> bytes:
        kept = [each for each in _fields(credentials) if each[0] not in (*_GROUP_IDS, _GROUPS)]
        ours = [(each, _VARINT, group) for each in _GROUP_IDS]
        return _message([*kept, *ours, *((_GROUPS, _VARINT, each) for each in others)])

    for file in folder.glob("core-*.img"):
        content = file.read_bytes()
        core = _edited(content[_MAGIC_BYTES + 4 :], [_THREAD, _CREDENTIALS], edit)
        file.write_bytes(content[:_MAGIC_BYTES] + len(core).to_bytes(4, "little") + core)


def pieces(file: Path) -> Iterator[tuple[str, int]]:
    """A file pages-N holds the pages that one page map lists, one after another."""
    if number := re.fullmatch(r"pages-(\d+)\.img", file.name):
        for page_map in file.parent.glob("pagemap-*.img"):
            entries = _entries(page_map)
            if next(entries)[_PAGES_ID] == int(number[1]):
                owner = page_map.stem.removeprefix("pagemap-")
                for address, offset in _windows(entries):
                    yield f"memory-{owner}-{address:x}", offset


def spare_names(folder: Path) -> list[Path]:
    """The hard links that CRIU has made for this image."""
    found = (_inner(_inner(each, _REGULAR_FILE), _NAME) for each in _messages(folder / "files.img"))
    names = (Path("/", os.fsdecode(each)) for each in found)
    return [each for each in names if re.fullmatch(r"link_remap\.\d+", each.name)]


def _inner(message: bytes, field: int) -> bytes:
    values = (value for number, _, value in _fields(message) if number == field)
    return next((each for each in values if isinstance(each, bytes)), b"")


def _messages(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(_MAGIC_BYTES)
        while size := int.from_bytes(file.read(4), "little"):
            yield file.read(size)


def _entries(page_map: Path) -> Iterator[dict[int, int]]:
    for each in _messages(page_map):
        yield {number: value for number, _, value in _fields(each) if isinstance(value, int)}


def _windows(entries: Iterator[dict[int, int]]) -> Iterator[tuple[int, int]]:
    """Each stretch of addresses that has pages, with the offset of its first one."""
    offset, last = 0, -1
    for entry in entries:
        if entry.get(_FLAGS, _PRESENT) & _PRESENT:
            pages = entry.get(_PAGES_SINCE_4_2) or entry[_PAGES]
            start, size = entry[_ADDRESS], pages * resource.getpagesize()
            for window in range(start - start % PIECE_BYTES, start + size, PIECE_BYTES):
                if window > last:
                    last = window
                    yield window, offset + max(window - start, 0)
            offset += size
