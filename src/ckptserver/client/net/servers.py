"""The servers of one client: which to try next, and the connections that lie idle."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from ...model.blocks import digest_of
from ...model.errors import CheckpointError, Invalid, Unavailable
from ...model.fields import Fields
from ...protocol.requests import Store
from ..config import Config, Endpoint
from .connection import Connection
from .dial import Purpose, dial
from .retry import RetryPolicy

_MAX_IDLE = 8


def different_stores(one: str, other: str) -> Invalid:
    return Invalid(
        f"the servers {one} and {other} hold different checkpoints; "
        "list only servers that share one store"
    )


class Servers:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        self._pid = os.getpid()
        self._first = 0
        self._met: dict[str, Fields] = {}
        """The hello of each server that has answered. All are of one store."""
        self._doubted = False

    def acquire(
        self, policy: RetryPolicy, purpose: Purpose, home: str | None = None, only: bool = False
    ) -> Connection:
        """`home` is the server to try first, or the `only` one."""
        if self._pid != os.getpid():  # after a fork, the connections are the parent's
            self._lock, self._pid = threading.Lock(), os.getpid()
            self.close()
        endpoints = self.config.endpoints
        order = [*range(self._first, len(endpoints)), *range(self._first)]
        at_home = [index for index in order if str(endpoints[index]) == home]
        if at_home and only:
            return self._dial_any(at_home, policy, purpose)
        if len(endpoints) > 1 and isinstance(purpose, Store) and purpose.parts:
            return self._dial_any(self._meeting_order(purpose.job), policy, purpose)
        while not at_home and (connection := self._take_idle()) is not None:
            if connection.is_quiet():
                connection.reuse(policy)
                return connection
            connection.close()
        return self._dial_any([*dict.fromkeys(at_home + order)], policy, purpose)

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
                connection = self._dial(self.config.endpoints[index], policy, purpose)
            except Unavailable as error:
                errors.append(error)
                policy.check()
            else:
                self._first = index
                return connection
        raise next((error for error in errors if error.retry), errors[0])

    def _dial(self, endpoint: Endpoint, policy: RetryPolicy, purpose: Purpose) -> Connection:
        connection = dial(self.config, endpoint, policy, purpose)
        with self._lock:
            first, hello = next(iter(self._met.items()), (connection.server, connection.hello))
            differs = hello.get("store") != connection.hello.get("store")
            if differs and len(self.config.endpoints) > 1:
                connection.close()
                raise different_stores(first, connection.server)
            self._met[connection.server] = connection.hello
        return connection

    def check_agreement(self, policy: RetryPolicy) -> None:
        """Raises unless the servers that have answered may say "none" for the whole list."""
        for patience in (RetryPolicy(0), policy):
            for endpoint in self._unmet():
                with suppress(Unavailable):
                    self._dial(endpoint, patience, None).close()
            if not (unmet := self._unmet()) or self._is_fleet():
                return
        raise Unavailable(
            f"the server {unmet[0]} does not answer, and may have checkpoints that "
            f"{next(iter(self._met))} lacks; start it, or take it out of the list of servers"
        )

    def warn_of_separate_spools(self, warn: Callable[[str], object]) -> None:
        """After a store or a resume, which another spool's newer checkpoint could make futile."""
        if self._doubted or self._shared() != {False} or not self._unmet():
            return
        self._doubted = True
        try:
            self.check_agreement(RetryPolicy(0))
        except CheckpointError as error:
            warn(f"the servers in the list are not known to be a fleet: {error}")

    def _unmet(self) -> list[Endpoint]:
        return [each for each in self.config.endpoints if str(each) not in self._met]

    def _shared(self) -> set[bool | None]:
        with self._lock:
            said = [hello.get("shared") for hello in self._met.values()]
        return {each if isinstance(each, bool) else None for each in said}

    def _is_fleet(self) -> bool:
        """Older servers do not say, but two of them with one store show it."""
        shared = self._shared()
        return True in shared or (shared == {None} and len(self._met) > 1)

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
