"""One operation's way to the server, over as many connections as that takes."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from ...model.errors import CheckpointError, DiskFull, Invalid, NotFound, Unavailable
from ...model.fields import optional_seconds
from ...protocol.requests import Copy, Request, Restore, Store
from . import pings
from .connection import Connection
from .retry import RetryPolicy
from .servers import Servers

T = TypeVar("T")

# How long a stream waits for the one server that has its start, as through a restart.
_STREAM_WAITS_SECONDS = 10.0


class RetryingCall(AbstractContextManager["RetryingCall"]):
    """`on_connect` brings each new connection to where the operation stands.

    Leave its block normally only between requests: the connection is then used again.
    """

    def __init__(
        self,
        servers: Servers,
        policy: RetryPolicy,
        request: Request,
        on_connect: Callable[[Connection], object] = lambda _: None,
    ) -> None:
        self.policy = policy
        self._servers = servers
        self._request = request
        self._on_connect = on_connect
        self._connection: Connection | None = None
        self._lock = threading.RLock()
        self._stop_pings: Callable[[], None] = lambda: None
        self._pid = os.getpid()
        self._home: str | None = None
        """The server that holds what a store has sent so far."""
        self._kept_open = self._tied = False
        self._bad_disks: set[str] = set()

    def run(self, action: Callable[[Connection], T]) -> T:
        """Repeats `action` on a new connection for as long as that may help."""
        if self._pid != os.getpid():
            raise Invalid("this was opened before a fork; open it again in the child process")
        with self._lock:
            self.policy.progressed()  # the time between calls was the caller's own
            while True:
                try:
                    if self._connection is None:
                        self._connection = self._acquire()
                        for feature in self._request.features:
                            self._connection.check_feature(feature)
                        self._on_connect(self._connection)
                    return action(self._connection)
                except CheckpointError as error:
                    self._recover(error)
                except BaseException as error:
                    self.drop(error)
                    raise

    def _acquire(self) -> Connection:
        since = self.policy.failing_since or time.monotonic()
        only = self._tied and time.monotonic() - since < _STREAM_WAITS_SECONDS
        return self._servers.acquire(self.policy, self._request, self._home, only)

    def _recover(self, error: CheckpointError) -> None:
        connection = self._connection
        self.drop(error)
        if isinstance(error, NotFound):
            try:
                self._servers.check_agreement(self.policy)
            except Unavailable as doubt:
                error = doubt
        elif connection is not None:
            self._choose_server(connection, error)
            if self._leaves_bad_disk(connection, error):
                return
        self.policy.back_off(error)

    def _choose_server(self, failed: Connection, error: CheckpointError) -> None:
        """A store goes back to its server, unless that one is at fault or fails twice in a row."""
        is_store = isinstance(self._request, Store)
        # What a stream's server has written, the client no longer has.
        self._tied |= is_store and self._kept_open and failed.written > 0
        accident = failed.broken and self.policy.failing_since is None
        stays = not isinstance(error, Unavailable) or (is_store and accident)
        self._home = failed.server if is_store and (stays or self._tied) else None
        if not stays:
            self._servers.move_on(failed.server)

    def _leaves_bad_disk(self, failed: Connection, error: CheckpointError) -> bool:
        """A broken or full disk is one server's trouble, so the others of a fleet get a try."""
        own_disk = isinstance(error, DiskFull) or error.code == "disk-error"
        if not own_disk or self._tied or failed.hello.get("shared") is not True:
            return False
        again = failed.server in self._bad_disks
        self._bad_disks.add(failed.server)
        self._servers.move_on(failed.server)
        listed = map(str, self._servers.config.endpoints)
        self._home = next((each for each in listed if each not in self._bad_disks), None)
        return self._home is not None and not again

    def drop(self, error: BaseException) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
        if connection is None:
            return
        # After an abort the server deletes an upload; after a plain close it keeps it for us.
        if isinstance(self._request, Store | Restore | Copy) and not getattr(error, "retry", False):
            connection.abort(error)
        else:
            connection.close()

    def keep_alive(self) -> None:
        """Connect, and ping while the caller is busy, so that the server goes on holding for us."""
        self._kept_open = True
        hello = self.run(lambda connection: connection.hello)
        pause = (optional_seconds(hello, "idle_timeout") or 60) / 3
        self._stop_pings = pings.start(self._ping, pause)

    def _ping(self) -> None:
        if self._lock.acquire(blocking=False):  # whoever has it is using the connection
            try:
                if self._connection is not None:
                    self._connection.ping()
            finally:
                self._lock.release()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)

    def end(self, error: BaseException | None) -> None:
        if self._pid != os.getpid():  # a child that exits must not end its parent's transfer
            return
        self._stop_pings()
        with self._lock:
            if error is not None:
                self.drop(error)
            elif self._connection is not None:
                self._servers.release(self._connection)
                self._connection = None

    def once(self, action: Callable[[Connection], object]) -> None:
        """For a last word that is not worth a new connection, nor an error."""
        if self._pid != os.getpid():
            return
        with self._lock:
            if self._connection is not None:
                self.policy.progressed()
                try:
                    action(self._connection)
                except CheckpointError as error:
                    self.drop(error)
