"""One scenario's scratch folder, servers and rounds."""

import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from . import files
from .processes import Command, Skipped, timed
from .sizes import GIB, MIB, Sizes

T = TypeVar("T")


class Lab(ExitStack):
    """Leaving it stops and removes all that the scenario made."""

    def __init__(self, scratch: Path, sizes: Sizes, rounds: int) -> None:
        super().__init__()
        self.sizes = sizes
        self.rounds = rounds
        self.skipped: dict[str, str] = {}
        self.root = Path(tempfile.mkdtemp(prefix="scratch-", dir=scratch)).resolve()
        self.callback(files.delete, self.root)

    def folder(self, name: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.root))

    def source(self, size: int, count: int = 1) -> files.Source:
        return files.Source(self.folder("source") / "data", size, count)

    def need_space(self, size: int) -> None:
        if shutil.disk_usage(self.root).free < size + GIB:
            raise Skipped(f"it needs {size // GIB + 2} GiB of free disk space")

    def start(self, *kinds: Callable[..., T], **options: object) -> list[T]:
        """Start the contenders that this machine can run, and note why the others cannot."""
        started = []
        for kind in kinds:
            try:
                started.append(kind(self, **options))
            except Skipped as reason:
                self.skipped[kind.name] = str(reason)
        return started

    def each_round(self, contenders: Iterable[T]) -> Iterator[list[T]]:
        """The contenders in each round's order, so that none always goes first."""
        order = list(contenders)
        for _ in range(self.rounds):
            yield order
            order = order[1:] + order[:1]

    def turns(self, contenders: Iterable[T]) -> Iterator[T]:
        for order in self.each_round(contenders):
            yield from order


def settle(size: int = 0) -> None:
    """Give every turn the same start: nothing left to write, and `size` of memory just freed.

    A virtual machine may hand idle memory back to its host, and whoever then fills the page cache
    pays to get it again.
    """
    os.sync()
    if size:
        pages = min(size + 16 * MIB, GIB) // mmap.PAGESIZE
        with mmap.mmap(-1, pages * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as memory:
            with suppress(OSError):  # huge pages only make it quicker
                memory.madvise(mmap.MADV_HUGEPAGE)
            memory[:: mmap.PAGESIZE] = bytes(pages)


def timed_turn(commands: list[Command], size: int) -> float:
    settle(size)
    return timed(*commands)
