"""A snapshot of a running program's folder, with what the watcher knows about it."""

from collections.abc import Callable
from typing import Self

from ....model.blocks import BLOCK_SIZE
from ..folder import Folder
from ..patterns import Patterns
from ..snapshot import Snapshot
from .save import status_of


class _Growing(Patterns):
    """The append-only files, and those that have been found to be logs."""

    def __init__(self, append_only: Patterns) -> None:
        self.logs: set[bytes] = set()
        self._append_only = append_only

    def cover(self, path: bytes) -> bool:
        return path in self.logs or self._append_only.cover(path)


class Taken(Snapshot):
    """It may have several users, each of whom closes it."""

    def __init__(
        self, folder: Folder, append_only: Patterns, warn: Callable[[str], None], moment_ns: int
    ) -> None:
        self.notes: dict[str, str] = {}
        self.is_log: Callable[[bytes], bool] = lambda _: False
        self._growing = _Growing(append_only)
        self._users = 1
        self._lenders: list[Taken] = []
        super().__init__(folder, self._growing, warn, moment_ns)

    @property
    def meta(self) -> dict[str, str]:
        return super().meta | self.notes

    def add(self, path: bytes, copy_up_to: float = -1) -> None:
        """A small log is copied if it holds still, since it may turn out to be no log."""
        if self.is_log(path):
            if (status := status_of(self._folder, path)) and status.st_size <= BLOCK_SIZE:
                super().add(path, BLOCK_SIZE)
                if path not in self.unsteady:
                    return
                self.leave_out(path.__eq__)
            self._growing.logs.add(path)
        super().add(path, copy_up_to)

    def note_change(self, path: bytes) -> None:
        if not self.is_log(path):
            super().note_change(path)

    def note_rewrite(self, path: bytes) -> None:
        """What was held as a log is none, so its store must fail."""
        if path in self._growing.logs and (held := self._held.get(path)):
            held.may_grow = False

    def borrow(self, path: bytes, lender: Self) -> None:
        self._lenders.append(lender.share())
        self._held = lender._held | self._held
        self._held[path] = lender._held[path]

    def share(self) -> Self:
        self._users += 1
        return self

    def close(self) -> None:
        self._users -= 1
        if not self._users:
            super().close()
            while self._lenders:
                self._lenders.pop().close()
