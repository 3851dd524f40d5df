"""What a server does for the bucket in the background: watch it, renew its lease, and collect."""

import random
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

import structlog

from ...model.errors import CheckpointError
from .layout import FORMAT, check_store
from .leases import RENEWALS_PER_LIFE
from .s3 import Bucket
from .storage import BucketStorage

log = structlog.get_logger()

PROBE_TIMEOUT = 5.0
_PROBE_PAUSE = 1.0
_FAILURES_OF_AN_OUTAGE = 2
_GRACES_PER_SWEEP = 6


Tolerating = Callable[[str], AbstractContextManager[None]]


def repeat(
    doing: str,
    pause: float,
    work: Callable[[], None],
    until: threading.Event,
    tolerating: Tolerating,
) -> None:
    """On a thread of its own, so that a request that hangs cannot hold up the daemon's end."""

    def run() -> None:
        while not until.wait(pause):
            try:
                with tolerating(doing):
                    work()
            except Exception:
                log.exception("internal-error", doing=doing)

    threading.Thread(target=run, name=doing, daemon=True).start()


class BucketTasks:
    def __init__(
        self, storage: BucketStorage, probe: Bucket, tolerating: Tolerating, collecting: bool
    ) -> None:
        """`probe` is the same bucket, with a short timeout."""
        self._storage = storage
        self._probe = probe
        self._tolerating = tolerating
        self._stopped = threading.Event()
        self._failures = 0
        self._after_outage = False
        grace = storage.grace
        # At a time of its own, so that servers that start together do not sweep together.
        self._next_sweep = time.monotonic() + grace * random.random()
        for doing, pause, work in (
            ("watching the bucket", min(_PROBE_PAUSE, grace / 4), self._watch),
            ("renewing the lease", grace / RENEWALS_PER_LIFE, self._renew),
        ):
            repeat(doing, pause, work, self._stopped, tolerating)
        if collecting:
            repeat("collecting", grace / 8, self._collect, self._stopped, tolerating)

    def close(self) -> None:
        self._stopped.set()
        self._storage.bucket.outage = "the server is stopping"

    def _watch(self) -> None:
        bucket, began = self._storage.bucket, time.monotonic()
        try:
            check_store(self._probe, self._probe.peek_once(FORMAT), self._storage.store_id)
        except CheckpointError as error:
            # On a full link the probe may time out while the transfers get through.
            starved = self._probe.answered < began < bucket.answered
            self._failures = 0 if starved else self._failures + 1
            if self._failures >= _FAILURES_OF_AN_OUTAGE and bucket.outage is None:
                bucket.outage = str(error)
                log.error("bucket-lost", error=str(error))
        else:
            self._failures = 0
            if bucket.outage is not None and not self._stopped.is_set():
                self._after_outage, bucket.outage = True, None
                log.info("bucket-back")

    def _renew(self) -> None:
        if self._storage.bucket.outage is None:
            self._storage.leases.renew()

    def _collect(self) -> None:
        storage, collector = self._storage, self._storage.collector
        if storage.bucket.outage is not None:
            return
        job_keys = collector.due()
        if time.monotonic() >= self._next_sweep:
            job_keys += collector.all_job_keys()
            self._next_sweep = time.monotonic() + _GRACES_PER_SWEEP * storage.grace
        for job_key in dict.fromkeys(job_keys):
            if self._after_outage:
                self._after_outage = False
                collector.distrust_silence()
            if storage.bucket.outage is not None:
                return
            with self._tolerating(f"collecting {job_key}"):
                collector.visit(job_key)
