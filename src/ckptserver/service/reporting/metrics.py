"""The daemon's metrics. No label ever names an owner, a job or a host."""

from functools import partial

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from ..._version import __version__
from ..transfer.record import OUTCOMES, RESTORE, STORE
from .health import PARTS, Health

_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 180, 600, 1800, 7200)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]  # they double the series
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._gauge("build_info", "The daemon's version.", "version").labels(__version__).set(1)

        self.transfers = self._counter(
            "transfers", "Stores and restores that ended.", "direction", "outcome"
        )
        self.transfer_bytes = self._counter(
            "transfer_bytes", "File data that travelled in transfers that ended.", "direction"
        )
        self.duration = self._histogram(
            "transfer_duration_seconds", "From request to end, waiting included."
        )
        self.active = self._gauge("transfers_active", "Transfers that are moving.", "direction")
        self.slow = self._gauge(
            "transfers_slow", "Active transfers that gave up their slot.", "direction"
        )
        self.queued = self._gauge("transfers_queued", "Transfers awaiting a slot.", "direction")
        self.queue_wait = self._histogram("queue_wait_seconds", "Each wait for a slot.")

        self.free_bytes = self._gauge("spool_free_bytes", "Free space on the spool's disk.")
        self.size_bytes = self._gauge("spool_size_bytes", "The size of the spool's disk.")
        self.reserved_bytes = self._gauge(
            "spool_reserved_bytes", "Space promised to uploads and not yet written."
        )
        self.connections = self._gauge("connections", "Open client connections.")
        self.refused = self._counter(
            "connections_refused", "Connections that were turned away.", "reason"
        )
        self.damage = self._counter("damaged_checkpoints", "Checkpoints marked as damaged.")
        self.expired = self._counter("expired", "What expiry removed.", "kind")
        self.background_errors = self._counter(
            "background_errors", "Failures of logging, clearing up and scrubbing."
        )
        self.scrub_bytes = self._counter("scrub_bytes", "Data that the scrub has checked.")
        self.scrub_checkpoints = self._counter(
            "scrub_checkpoints", "Checkpoints that the scrub has checked."
        )
        self.scrub_completed = self._gauge(
            "scrub_completed_timestamp_seconds", "When the last whole scrub ended, or 0."
        )
        self.condor_requests = self._counter(
            "condor_requests", "Requests on Condor's legacy protocol.", "request", "status"
        )
        self.condor_grants = self._gauge("condor_grants", "Its transfers, begun or only granted.")
        self.bucket_errors = self._counter("bucket_errors", "Requests to the bucket that failed.")
        self.bucket_bytes = self._counter(
            "bucket_bytes", "File data that went to the bucket, or came from it.", "direction"
        )
        self.cache_bytes = self._gauge(
            "cache_bytes", "The size of the spool's cache of the bucket."
        )
        self.health = Health()
        troubled = self._gauge("trouble", "1 while this part fails /healthz.", "part")
        for part in PARTS:
            troubled.labels(part).set_function(partial(self._is_troubled, part))
        self.dropped_lines = self._counter(
            "log_lines_dropped", "Lines that a stuck or failing log did not take.", "log"
        )
        self._start_at_zero()

    def _is_troubled(self, part: str) -> bool:
        return self.health.trouble(part) is not None

    def _start_at_zero(self) -> None:
        """A series that appears only with its first event hides that event from `rate()`."""
        for direction in (STORE, RESTORE):
            for outcome in OUTCOMES:
                self.transfers.labels(direction, outcome)
            for metric in (self.transfer_bytes, self.bucket_bytes, self.duration, self.queue_wait):
                metric.labels(direction)
        for reason in ("limit", "overload", "denied", "handshake"):
            self.refused.labels(reason)
        for kind in ("upload", "finished", "idle"):
            self.expired.labels(kind)
        for log in ("stderr", "transfer-log", "history"):
            self.dropped_lines.labels(log)

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(f"ckptserver_{name}", help, labels, registry=self.registry)

    def _gauge(self, name: str, help: str, *labels: str) -> Gauge:
        return Gauge(f"ckptserver_{name}", help, labels, registry=self.registry)

    def _histogram(self, name: str, help: str) -> Histogram:
        return Histogram(
            f"ckptserver_{name}", help, ["direction"], registry=self.registry, buckets=_SECONDS
        )
