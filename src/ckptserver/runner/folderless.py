"""A run with no --dir, whose program stores for itself."""

import os
import shlex
import time
from contextlib import closing, suppress

from ..client.operations import Operations
from ..client.results import CheckpointInfo
from ..model.errors import CheckpointError, Invalid, NotFound
from .naming.namer import Namer
from .naming.work import COMMAND
from .options import RunOptions
from .progress import JobProgress
from .workdir.folder import Folder

_SERVER_TIMEOUT = 2.0
_LOOK_SECONDS = 0.25


class NoFolder(Folder):
    """The working directory, in which nothing is the job's."""

    def __init__(self, options: RunOptions) -> None:
        super().__init__(options.cwd or os.curdir, options.exclude)

    def open(self) -> str:
        """Any number of runs may share it."""
        return os.urandom(8).hex()

    def leaves_alone(self, path: bytes) -> bool:
        return True


class OwnStores(JobProgress):
    """Only the server knows what the program has stored, from whichever host."""

    def __init__(self, ops: Operations, options: RunOptions, namer: Namer) -> None:
        super().__init__(ops, options, namer)
        self._look_at = 0.0
        self.is_known = True
        """Whether the server has answered the last question."""

    def _consider_newest(self) -> None:
        for newest in self._good(self._ops)[-1:]:
            self._progress_run = newest.run or 0
            self._check_resumable(
                newest, f", or start over with `ckpt rm {shlex.quote(newest.job)}`"
            )

    def _check_resumable(self, checkpoint: CheckpointInfo, or_else: str = "") -> None:
        if COMMAND in checkpoint.meta:
            raise Invalid(
                f"{checkpoint.job} was run with --dir, and would start from the beginning without "
                f"it; add --dir{or_else}"
            )

    def _seed_notes(self) -> dict[str, str]:
        return {}

    def _good(self, ops: Operations) -> list[CheckpointInfo]:
        with suppress(NotFound):
            return [each for each in ops.list(self.options.job) if each.state == "good"]
        return []

    def count_stores(self, advances_before: int) -> None:
        """When the program has ended."""
        self._look_at = 0.0
        self.has_stored_more()
        self.repeats += self.is_known and self.advances == advances_before

    def has_stored_more(self) -> bool:
        """Since the last call."""
        if time.monotonic() < self._look_at:
            return False
        found, self.is_known = [], False
        config = self._ops.config._replace(timeout=min(self._ops.config.timeout, _SERVER_TIMEOUT))
        with suppress(CheckpointError), closing(Operations(config, lambda _: None)) as ops:
            found = [each for each in self._good(ops) if each.number > (self.newest or 0)]
            self.is_known = True
        self._look_at = time.monotonic() + _LOOK_SECONDS
        if found:
            self.newest, self._progress_run, self.repeats = found[-1].number, self.run.number, 0
            self.advances += 1
        return bool(found)
