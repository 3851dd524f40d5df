"""A bucket that must go on holding one store, and that is probed for outages."""

import time

import structlog

from ...model.errors import CheckpointError, Unavailable
from .backend import Backend, Object
from .bucket import Bucket, Meters
from .data.memory import unmap_packs_when_freed
from .layout import FORMAT, store_in

log = structlog.get_logger()

PROBE_TIMEOUT = 5.0
_FAILURES_OF_AN_OUTAGE = 2
_STOPPING = "the server is stopping"


class WatchedBucket(Bucket):
    def __init__(
        self, url: str, backend: Backend, probe: Backend, store_id: str, meters: Meters
    ) -> None:
        """`probe` is the same bucket, with a short timeout."""
        super().__init__(url, backend, meters)
        self.store_id = store_id
        self.outages_ended = 0
        self._probe = Bucket(url, probe, meters)
        self._failures = 0
        unmap_packs_when_freed()

    def close(self) -> None:
        self.outage = self._probe.outage = _STOPPING
        self._threads.shutdown(wait=False)

    def takes_turn(self, chore: str, seconds: float) -> bool:
        """Whether this server should do a chore that one server in each such period could do."""
        return True

    def tidy(self, grace: float) -> None:
        """Delete what is no object, and was left by a server that died at least `grace` ago."""

    def probe(self) -> None:
        """Begin or end an outage."""
        began = time.monotonic()
        try:
            self._check_store(self._probe.peek_once(FORMAT))
        except CheckpointError as error:
            # On a full link the probe may time out while the transfers get through.
            starved = self._probe.answered < began < self.answered
            self._failures = 0 if starved else self._failures + 1
            if self._failures >= _FAILURES_OF_AN_OUTAGE and self.outage is None:
                self.outage = str(error)
                log.error("bucket-lost", error=str(error))
        else:
            self._failures = 0
            if self.outage not in (None, _STOPPING):
                self.outages_ended += 1
                self.outage = None
                log.info("bucket-back")

    def _confirm_absence(self) -> None:
        self._check_store(self.peek(FORMAT))

    def _check_store(self, found: Object | None) -> None:
        """Raises Unavailable unless this is our store's FORMAT, and it can still be served."""
        problem = f"{self.url} no longer holds this server's store; tell its admin"
        try:
            if found is not None and store_in(self, found) == self.store_id:
                return
        except CheckpointError as error:
            problem = str(error)
        self.meters.error()
        raise Unavailable(problem)
