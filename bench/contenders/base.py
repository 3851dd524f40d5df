"""What every contender offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from .. import files
from ..files import Source
from ..lab import Lab, settle, timed_turn
from ..processes import Command, timed

LOOPBACK = "127.0.0.1"


class Contender(ABC):
    """Gives commands instead of running them, so that preparing them stays off the clock."""

    name: str

    def __init__(self, lab: Lab) -> None:
        self.home = lab.folder(type(self).__name__.lower())
        self.data = self.home / "data"
        self.data.mkdir()

    @abstractmethod
    def store(self, source: Source, job: str) -> list[Command]:
        """The commands after which the source is durable on the server."""

    @abstractmethod
    def restore(self, source: Source, job: str, target: Path) -> list[Command]:
        """The commands after which it is durable in the empty folder `target`."""

    def stored(self, job: str) -> Path:
        return self.data / job

    def check(self, source: Source, job: str) -> None:
        source.check_copy(self.stored(job))

    def remove(self, *jobs: str) -> None:
        files.delete(*map(self.stored, jobs))

    def time_first_store(
        self, source: Source, beside: Callable[[], AbstractContextManager] = nullcontext
    ) -> float:
        commands = self.store(source, "first")
        settle(source.bytes)
        with beside():
            seconds = timed(*commands)
        self.check(source, "first")
        self.remove("first")
        return seconds

    def time_restore(self, source: Source, job: str) -> float:
        target = self.home / "restored"
        target.mkdir()
        seconds = timed_turn(self.restore(source, job, target), source.bytes)
        source.check_copy(target)
        files.delete(target)
        return seconds


def sync(folder: Path) -> Command:
    return ["sync", "--file-system", folder]
