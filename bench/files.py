"""Making test data, checking copies of it, and moving it in and out of the page cache."""

import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from .processes import Failed, run
from .sizes import MIB

_FILES_PER_FOLDER = 1000


class Source:
    """A folder of incompressible files of one size, in which no two blocks are alike."""

    def __init__(self, folder: Path, size: int, count: int = 1) -> None:
        self.folder = folder
        self.bytes = size * count
        self.digests: dict[str, str] = {}
        noise = memoryview(os.urandom(min(self.bytes, 32 * MIB) + MIB))
        for index in range(count):
            name = str(index)
            if count > _FILES_PER_FOLDER:
                name = f"{index // _FILES_PER_FOLDER}/{index}"
            if index % _FILES_PER_FOLDER == 0:
                (folder / name).parent.mkdir(parents=True)
            self.digests[name] = _fill(folder / name, size, noise)

    @property
    def first_file(self) -> Path:
        return self.folder / next(iter(self.digests))

    def change(self, share: float) -> None:
        """Overwrite this share of the first file's 1 MiB blocks, chosen at random."""
        path = self.first_file
        blocks = path.stat().st_size // MIB
        with path.open("r+b") as file:
            for block in random.sample(range(blocks), round(blocks * share)):
                os.pwrite(file.fileno(), os.urandom(MIB), block * MIB)
        self.digests[next(iter(self.digests))] = file_digest(path)

    def check_copy(self, folder: Path) -> None:
        start = len(str(folder)) + 1
        if {path[start:]: file_digest(path) for path in _walk(folder)} != self.digests:
            raise Failed(f"{folder} differs from its source")


def _fill(path: Path, size: int, noise: memoryview) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("wb") as file:
        for offset in range(0, size, MIB):
            length = min(MIB, size - offset)
            start = random.randrange(len(noise) - length)
            for piece in (os.urandom(16), noise[start + 16 : start + length]):
                file.write(piece)
                hasher.update(piece)
    return hasher.hexdigest()


def digest(stream: BinaryIO) -> str:
    hasher = xxhash.xxh3_128()
    while piece := stream.read(MIB // 4):
        hasher.update(piece)
    return hasher.hexdigest()


def file_digest(path: Path | str) -> str:
    with open(path, "rb", buffering=0) as file:
        return digest(file)


def _walk(folder: Path) -> Iterator[str]:
    for parent, _, names in os.walk(folder):
        yield from (f"{parent}/{name}" for name in names)


def cache(folder: Path) -> None:
    for path in _walk(folder):
        file_digest(path)


def uncache(folder: Path) -> None:
    os.sync()
    for path in _walk(folder):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def delete(*paths: Path) -> None:
    run(["rm", "-rf", "--", *paths])
