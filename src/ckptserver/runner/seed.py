"""`--from`: a job that has no checkpoint gets a copy of another job's newest.

From then on it is the job's own, so every way of resuming works as it always does, and nothing
depends on the other job.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager

from ..client.config import read_token
from ..client.copying import copy, copy_request
from ..client.operations import Operations
from ..client.results import CheckpointInfo, Run, read_result
from ..model.errors import CheckpointError, Damaged, NotFound
from ..model.runs.copies import copied_meta
from .options import RunOptions


class Seed:
    def __init__(
        self, ops: Operations, options: RunOptions, check: Callable[[CheckpointInfo], None]
    ) -> None:
        """`check` raises unless this run could go on from a checkpoint."""
        self._ops = ops
        self._options = options
        self._check = check
        self._source = options.source or ""

    def _newest(self, reading: Operations, warn: Callable[[str], None]) -> CheckpointInfo:
        listed = reading.list(self._source)
        if not (good := [each for each in listed if each.state == "good"]):
            kind, usable = (Damaged, "usable ") if listed else (NotFound, "")
            raise kind(f"{self._source} has no {usable}checkpoint")
        newest, last = good[-1], listed[-1]
        if last is not newest:
            warn(f"checkpoint {last.number} of {last.job} is {last.state}")
        # Before the copy, which would be there to stay although the job could not use it.
        meta = copied_meta(newest.meta, newest.job, newest.number, {})
        self._check(read_result(CheckpointInfo, vars(newest), meta=meta))
        return newest

    @contextmanager
    def _reading(self, job: str) -> Iterator[Operations]:
        """In the name of whoever may read the source."""
        ops, file = self._ops, self._options.from_token_file
        try:
            config = ops.config if file is None else ops.config._replace(token=read_token(file))
            with closing(Operations(config, ops.warn)) as reading:
                yield reading
        except CheckpointError as error:
            cause = f"{job} cannot begin from {self._source}: {error}"
            raise type(error)(cause, error.code, error.retry) from None

    def check(self) -> None:
        """Before a new job is started, so that a mistyped source leaves no empty job behind."""
        with self._reading(self._options.job) as reading:
            self._newest(reading, lambda _: None)

    def plant(self, run: Run, meta: Mapping[str, str]) -> int:
        """Returns the copy's number."""
        with self._reading(run.job) as reading:
            return self._copy(reading, run, meta)

    def _copy(self, reading: Operations, run: Run, meta: Mapping[str, str]) -> int:
        ops, warn = self._ops, self._options.warn
        token = None if self._options.from_token_file is None else reading.config.token
        newest = self._newest(reading, warn)
        while True:
            request = copy_request(
                newest.job, run.job, number=newest.number, run=run.number, meta=meta
            )
            try:
                copied = copy(ops, request, token, ops.policy())
                break
            except (NotFound, Damaged):  # it has been pruned or marked just now
                failed, newest = newest, self._newest(reading, warn)
                if newest.number == failed.number:
                    raise
        self._options.tell(
            f"{run.job} has no checkpoint, so it begins from a copy of checkpoint {newest.number} "
            f"of {newest.job}"
        )
        return copied.number or 0
