"""The disk's own limit."""

from pathlib import Path

from ..files import Source
from ..processes import Command
from .base import Contender


class Dd(Contender):
    name = "dd"

    def store(self, source: Source, job: str) -> list[Command]:
        self.stored(job).mkdir()
        return _copy(source, source.folder, self.stored(job))

    def restore(self, source: Source, job: str, target: Path) -> list[Command]:
        return _copy(source, self.stored(job), target)


def _copy(source: Source, origin: Path, target: Path) -> list[Command]:
    return [
        ["dd", f"if={origin / name}", f"of={target / name}", "bs=4M", "oflag=direct", "conv=fsync"]
        for name in source.digests
    ]
