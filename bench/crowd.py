"""Many clients as forked processes, started beforehand and released together."""

import gc
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait

from .processes import PATIENCE, Failed

_FORK = multiprocessing.get_context("fork")


class Crowd(ExitStack):
    """Members stay until the crowd is left, so that their exits cost nothing on the clock."""

    def __init__(self, tasks: Iterable[Callable[[], object]]) -> None:
        super().__init__()
        self._tasks = tasks
        self._reports: list[Connection] = []

    def __enter__(self) -> "Crowd":
        gate, self._opener = os.pipe()
        self.callback(os.close, gate)
        self.callback(os.close, self._opener)
        # A collection in a member would copy every page that it shares with this process.
        gc.freeze()
        try:
            for task in self._tasks:
                self._fork(task, gate)
            self._gather()
        except BaseException:
            self.close()
            raise
        return self

    def _fork(self, task: Callable[[], object], gate: int) -> None:
        report, reporter = _FORK.Pipe(duplex=False)
        self._reports.append(self.enter_context(report))
        member = _FORK.Process(target=_member, args=(task, gate, self._opener, reporter))
        with reporter:
            member.start()
        for step in (member.close, member.join, member.kill):
            self.callback(step)

    def release(self) -> float:
        """Returns the moment, by `time.monotonic`."""
        now = time.monotonic()
        os.write(self._opener, b"!")
        return now

    def finished(self) -> int:
        return len(wait(self._reports, 0))

    def results(self) -> list:
        return self._gather()

    def _gather(self) -> list:
        results = []
        for report in self._reports:
            if not report.poll(PATIENCE):
                raise Failed(f"a client did not finish in {PATIENCE} s")
            results.append(report.recv())
            if isinstance(results[-1], Failed):
                raise results[-1]
        return results


def _member(task: Callable[[], object], gate: int, opener: int, reporter: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.close(opener)
    reporter.send("ready")
    wait([gate])
    try:
        reporter.send(task())
    except Exception as error:
        reporter.send(Failed(f"a client failed: {error!r}"))
    multiprocessing.parent_process().join()
