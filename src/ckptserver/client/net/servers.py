"""The servers of one client: which to try next, and the connections that lie idle."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ...model.errors import CheckpointError, Invalid, Unavailable
from ...model.fields import Fields
from ...protocol.frames import SPREAD_PARTS
from ...protocol.requests import Restore, Store
from ..config import Config, Endpoint
from .connection import SILENCE_SECONDS, Connection
from .dial import Purpose, dial
from .retry import RetryPolicy
from .routing import meeting_order, spread_order

_Test = Callable[[Connection], bool]

_MAX_IDLE = 8
# How long a server has for its hello while another could take its place.
_HURRIED_SECONDS = 2.0
_AVOIDED_SECONDS = 60.0


def _shares_its_store(connection: Connection) -> bool:
    return connection.hello.get("shared") is True


def _spreads(connection: Connection) -> bool:
    return connection.offers(SPREAD_PARTS)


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
        self._avoided_until: dict[str, float] = {}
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
        order = [*endpoints[self._first :], *endpoints[: self._first]]
        at_home = [each for each in order if str(each) == home]
        if at_home and only:
            return self._dial_any(at_home, policy, purpose)
        if len(endpoints) > 1 and isinstance(purpose, Store | Restore) and purpose.part is not None:
            return self._for_part(order, at_home, policy, purpose)
        while not at_home and (connection := self._take_idle()) is not None:
            if connection.is_quiet():
                connection.reuse(policy)
                return connection
            connection.close()
        return self._dial_any(at_home + order, policy, purpose)

    def _for_part(
        self,
        order: list[Endpoint],
        at_home: list[Endpoint],
        policy: RetryPolicy,
        request: Store | Restore,
    ) -> Connection:
        """Ranks spread only if the server at which they would otherwise meet allows it."""
        self.close()  # a new connection shows far sooner that its server has frozen
        meeting = meeting_order(self.config.endpoints, request.job)
        first = meeting if isinstance(request, Store) else order
        connection = self._dial_any(first, policy, request, _spreads)
        own = self._working_first(at_home + spread_order(meeting, request.part or 0))
        if not _spreads(connection) or connection.server == str(own[0]):
            return connection
        connection.close()
        return self._dial_any(own, policy, request, _spreads, suits=_spreads)

    def _take_idle(self) -> Connection | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def _working_first(self, order: list[Endpoint]) -> list[Endpoint]:
        now = time.monotonic()
        return sorted(order, key=lambda each: self._avoided_until.get(str(each), now) > now)

    def _dial_any(
        self,
        order: list[Endpoint],
        policy: RetryPolicy,
        purpose: Purpose,
        stands_in: _Test = _shares_its_store,
        suits: _Test = lambda _: True,
    ) -> Connection:
        """The first that answers and `suits`. A slow one gives way to one that `stands_in`."""
        order, errors = [*dict.fromkeys(order)], []
        if len(order) > 1 and (quick := self._hurry(order, policy, purpose, stands_in, suits)):
            return quick
        for endpoint in order:
            try:
                connection = self._dial(endpoint, policy, purpose)
            except Unavailable as error:
                errors.append(error)
                policy.check()
                continue
            if suits(connection):
                return self._chosen(endpoint, connection)
            connection.close()
            errors.append(Unavailable(f"the server {endpoint} is older than the others"))
        raise next((error for error in errors if error.retry), errors[0])

    def _hurry(
        self,
        order: list[Endpoint],
        policy: RetryPolicy,
        purpose: Purpose,
        stands_in: _Test,
        suits: _Test,
    ) -> Connection | None:
        may_be_up = [*order]
        for endpoint in self._working_first(order):
            began = time.monotonic()
            try:
                connection = self._dial(endpoint, policy, purpose, _HURRIED_SECONDS)
            except Unavailable:
                policy.check()
                if time.monotonic() - began >= _HURRIED_SECONDS:
                    self._avoid(str(endpoint))
                else:
                    may_be_up.remove(endpoint)
                continue
            if suits(connection) and (endpoint == may_be_up[0] or stands_in(connection)):
                return self._chosen(endpoint, connection)
            connection.close()
        return None

    def _chosen(self, endpoint: Endpoint, connection: Connection) -> Connection:
        self._first = self.config.endpoints.index(endpoint)
        return connection

    def _dial(
        self,
        endpoint: Endpoint,
        policy: RetryPolicy,
        purpose: Purpose,
        patience: float = SILENCE_SECONDS,
    ) -> Connection:
        connection = dial(self.config, endpoint, policy, purpose, patience)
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

    def _avoid(self, server: str) -> None:
        self._avoided_until[server] = time.monotonic() + _AVOIDED_SECONDS

    def move_on(self, failed: str) -> None:
        self._avoid(failed)
        self._first = (self._first + 1) % len(self.config.endpoints)

    def release(self, connection: Connection) -> None:
        with self._lock:
            if len(self._idle) < _MAX_IDLE:
                return self._idle.append(connection)
        return connection.close()

    def close(self) -> None:
        while (connection := self._take_idle()) is not None:
            connection.close()
