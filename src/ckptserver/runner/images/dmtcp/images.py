"""The file that DMTCP writes for a process: two headers, then runs of pages with a header each."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path

from ....model.errors import CheckpointError
from ..engine import PIECE_BYTES

SUFFIX = ".dmtcp"
_HEADER_SIZE = 4096
_SIGNATURE = b"DMTCP_CHECKPOINT_IMAGE_v4.0\n"
# Address, size, the size of a mapped file's part, properties, and the name's first character.
_RUN = struct.Struct("=Q8xQ48xqQc")
_ZEROS, _ONLY_HEADER = 1, 2
_PID_AT, _PARENT_AT = 104, 108
_PID = struct.Struct("=i")


def virtual_pid(image: Path) -> int:
    with image.open("rb") as file:
        header = file.read(_HEADER_SIZE)
    if len(header) < _HEADER_SIZE or not header.startswith(_SIGNATURE):
        raise CheckpointError(f"{image.name} is not an image of DMTCP 4")
    return int(_PID.unpack_from(header, _PID_AT)[0])


def set_first(image: Path, is_first: bool) -> None:
    """`dmtcp_restart` turns into a process whose parent was not 1, and so gets its exit status."""
    with image.open("r+b") as file:
        file.seek(_PARENT_AT)
        file.write(_PID.pack(2 if is_first else 1))


def windows(image: Path) -> Iterator[tuple[int, int]]:
    """Each stretch of addresses that has pages, with the offset of its first one."""
    last = -1
    for start, size, offset in _runs(image):
        for window in range(start - start % PIECE_BYTES, start + size, PIECE_BYTES):
            if window > last:
                last = window
                yield window, offset + max(window - start, 0)


def check_whole(image: Path) -> None:
    for _ in _runs(image):
        pass


def _runs(image: Path) -> Iterator[tuple[int, int, int]]:
    """The address, size and offset of each run whose pages are in the file."""
    with image.open("rb", buffering=0) as file:
        file.seek(2 * _HEADER_SIZE)
        while len(header := file.read(_HEADER_SIZE)) == _HEADER_SIZE:
            address, size, mapped, properties, initial = _RUN.unpack_from(header)
            if not address:
                return
            if not properties & (_ZEROS | _ONLY_HEADER):
                size = mapped if mapped > 0 and initial == b"/" else size
                yield address, size, file.tell()
                file.seek(size, os.SEEK_CUR)
    raise CheckpointError(f"the image {image.name} breaks off")
