"""The one place where a transfer enters the TransferLog, the log, the metrics and the history."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import structlog

from ...model.errors import CheckpointError
from ...model.fields import Fields
from ...model.job import JobState
from ...model.names import Job
from ...storage.interface import Storage
from ...system.stalls import Outlet
from ..maintenance.clock import Clock
from ..transfer.record import OK, Transfer
from .metrics import Metrics

log = structlog.get_logger()

_PATIENCE = 2.0


class Recorder:
    """Its methods block only briefly, and never fail the operation that they record."""

    def __init__(
        self, storage: Storage, metrics: Metrics, append_to_log: Callable[[str], None]
    ) -> None:
        self._storage = storage
        self._metrics = metrics
        self._append_to_log = append_to_log
        self.tolerating = partial(tolerating, metrics)
        self.clock = Clock()
        self._transfer_log, self._histories = Outlet(_PATIENCE), Outlet(_PATIENCE)
        trouble = "the TransferLog does not answer"
        metrics.health.time("transfer-log", self._transfer_log.stopwatch, trouble)
        metrics.health.time_jobs(self._histories.stopwatch)

    def flush(self) -> None:
        self._transfer_log.flush(_PATIENCE)
        self._histories.flush(_PATIENCE)

    def transfer(self, transfer: Transfer) -> None:
        closed_before, transfer.closed = transfer.closed, True
        if closed_before or not transfer.on_record:
            return
        direction, metrics = transfer.direction, self._metrics
        metrics.transfers.labels(direction, transfer.outcome).inc()
        metrics.transfer_bytes.labels(direction).inc(transfer.moved)
        metrics.duration.labels(direction).observe(transfer.seconds)
        facts = transfer.facts()
        await_line = self._transfer_log.begin(partial(self._write_line, transfer.log_line()))
        facts |= {
            "outcome": transfer.outcome,
            "bytes": transfer.moved,
            "peer": transfer.caller.address,
        }
        del facts["job"], facts["time"]
        if transfer.detail:
            facts["detail"] = transfer.detail[:500]
        routine = transfer.outcome in (OK, "not-found")
        (log.info if routine else log.warning)(direction, job=str(transfer.job), **facts)
        failed_look = "browse" in transfer.notes and transfer.outcome != OK
        if transfer.caller.identity.may_change(transfer.job) and not failed_look:
            parts = {"parts": transfer.parts} if transfer.parts else {}
            self._append_history(transfer.job, direction, facts | parts | transfer.step)
        if await_line is None:
            metrics.dropped_lines.labels("transfer-log").inc()
        else:
            await_line()

    def event(self, job: Job, event: str, facts: Fields) -> None:
        facts = {key: value for key, value in facts.items() if value is not None}
        self._metrics.damage.inc(event == "damage")
        levels = {"damage": log.error, "parts-dropped": log.warning}
        levels.get(event, log.info)(event, job=str(job), **facts)
        self._append_history(job, event, facts)

    def retention(self, before: JobState, after: JobState, number: int) -> None:
        """What the commit of this checkpoint has changed of the job's pins and its count."""
        job, summary = after.job, after.summaries[number]
        for name in summary.pins if number not in before.checkpoints else ():
            facts = {"pin": name, "number": number, "previous": before.pins.get(name)}
            self.event(job, "pin", {"run": summary.run, **facts})
        if summary.keep and after.record.retention.keep != before.record.retention.keep:
            self.event(job, "keep", {"run": summary.run, "keep": summary.keep})

    def _append_history(self, job: Job, event: str, facts: Fields) -> None:
        line = {"event": event, "time": time.time(), **facts}
        self.clock.look()
        if not self._histories.submit(partial(self._write_history, job, line), job):
            self._metrics.dropped_lines.labels("history").inc()

    def _write_history(self, job: Job, line: Fields) -> None:
        with self.tolerating("writing a job's history"):
            self._storage.append_history(job, line)

    def _write_line(self, line: str) -> None:
        with self.tolerating("writing the TransferLog"):
            self._append_to_log(line)


def report_failure(metrics: Metrics, doing: str, error: Exception) -> None:
    """For work that nobody waits for, or whose failure must not fail a request."""
    metrics.background_errors.inc()
    if isinstance(error, OSError | CheckpointError):
        log.error("background-error", doing=doing, error=str(error))
    else:
        metrics.health.met_bug()
        log.error("internal-error", doing=doing, exc_info=error)


@contextmanager
def tolerating(metrics: Metrics, doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        report_failure(metrics, doing, error)
