"""The servers of one client: which to try next, and the connections that lie idle."""

import os
import threading
from contextlib import suppress

from ...model.blocks import digest_of
from ...model.errors import Invalid, Unavailable
from ...protocol.requests import Store
from ..config import Config
from .connection import Connection
from .dial import Purpose, dial
from .retry import RetryPolicy

_MAX_IDLE = 8


class Servers:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        self._pid = os.getpid()
        self._first = 0
        self._store: tuple[object, str] | None = None

    def acquire(self, policy: RetryPolicy, purpose: Purpose) -> Connection:
        if self._pid != os.getpid():  # after a fork, the connections are the parent's
            self._lock, self._pid = threading.Lock(), os.getpid()
            self.close()
        count = len(self.config.endpoints)
        if count > 1 and isinstance(purpose, Store) and purpose.parts:
            return self._dial_any(self._meeting_order(purpose.job), policy, purpose)
        while (connection := self._take_idle()) is not None:
            if connection.is_quiet():
                connection.reuse(policy)
                return connection
            connection.close()
        return self._dial_any([*range(self._first, count), *range(self._first)], policy, purpose)

    def _meeting_order(self, job: str) -> list[int]:
        """The same for every rank, however its list is ordered: parts join only on one server."""
        scores = [
            digest_of(ascii((job, each.host, each.port)).encode()) for each in self.config.endpoints
        ]
        return sorted(range(len(scores)), key=scores.__getitem__)

    def _take_idle(self) -> Connection | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def _dial_any(self, order: list[int], policy: RetryPolicy, purpose: Purpose) -> Connection:
        errors = []
        for index in order:
            try:
                connection = self._dial(index, policy, purpose)
            except Unavailable as error:
                errors.append(error)
                policy.check()
            else:
                self._first = index
                return connection
        raise next((error for error in errors if error.retry), errors[0])

    def _dial(self, index: int, policy: RetryPolicy, purpose: Purpose) -> Connection:
        connection = dial(self.config, self.config.endpoints[index], policy, purpose)
        store = connection.hello.get("store")
        self._store = self._store or (store, connection.server)
        if len(self.config.endpoints) > 1 and store != self._store[0]:
            connection.close()
            raise Invalid(
                f"the servers {self._store[1]} and {connection.server} hold different checkpoints; "
                "list only servers that share one store"
            )
        return connection

    def check_agreement(self) -> None:
        """Before "none" is believed, every other server that answers must be of the same store."""
        for index in range(len(self.config.endpoints)):
            if index != self._first:
                with suppress(Unavailable):
                    self._dial(index, RetryPolicy(0), None).close()

    def prefer_next(self) -> None:
        self._first = (self._first + 1) % len(self.config.endpoints)

    def release(self, connection: Connection) -> None:
        with self._lock:
            if len(self._idle) < _MAX_IDLE:
                return self._idle.append(connection)
        return connection.close()

    def close(self) -> None:
        while (connection := self._take_idle()) is not None:
            connection.close()
