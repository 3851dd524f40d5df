"""The open sessions, and the limits on their number."""

import socket
from contextlib import suppress
from typing import Any

import trio

from ...model.errors import SHORTAGE_ERRNOS, CheckpointError, failure
from ...service.coordinator import Service
from ...service.reporting.metrics import Metrics
from ...system.process import give_back_memory, raise_descriptor_limit
from ...system.users import peer_uid
from ..auth.handshake import Greeter, Peer
from ..tasks import Tasks
from .handlers import HANDLERS
from .idle import IdleTransfers
from .session import Session

_NOTICE_SECONDS = 1.0
_SHED_AT_ONCE = 32
_CROWD = 64


class Connections:
    def __init__(self, service: Service, greeter: Greeter, metrics: Metrics, tasks: Tasks) -> None:
        self._service = service
        self._greeter = greeter
        self._tasks = tasks
        self._settings = greeter.settings
        self._metrics = metrics
        # Dicts for their order: the oldest session of each source comes first.
        self._by_source: dict[Peer, dict[Session, None]] = {}
        self._count = 0
        self._peak = 0
        descriptors = raise_descriptor_limit()
        # The rest of the descriptors are for files.
        self.limit = min(self._settings.max_connections, max(descriptors // 2, descriptors - 4096))
        self._idle = IdleTransfers(service.transfers, self.limit, descriptors)
        metrics.connections.set_function(lambda: self._count)

    def _sessions(self) -> list[Session]:
        return [session for group in self._by_source.values() for session in group]

    def admit(self, sock: socket.socket, address: Any) -> None:
        try:
            if sock.family == socket.AF_UNIX:
                peer = Peer("127.0.0.1", peer_uid(sock))
            else:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                peer = Peer(address[0])
        except OSError:
            sock.close()
            return
        session = Session(
            self._service, self._greeter, self._metrics, HANDLERS, self._idle, sock, peer
        )
        if (refusal := self._make_room(peer)) is None:
            self._by_source.setdefault(peer, {})[session] = None
            self._count += 1
            self._peak = max(self._peak, self._count)
        else:
            self._metrics.refused.labels("limit").inc()
            session.turn_away(refusal)
        self._tasks.start("serving a connection", self._run, session)

    def _make_room(self, peer: Peer) -> CheckpointError | None:
        own, per_address = self._by_source.get(peer, {}), self._settings.max_connections_per_address
        if len(own) >= per_address:
            return _too_many(f"{per_address} from one address (--max-connections-per-address)")
        if self._count < self.limit:
            return None
        refusal = _too_many(f"{self.limit} (--max-connections, or its limit of open files)")
        if (spare := self._spare_session(more_than=len(own) + 1)) is None:
            return refusal
        self._evict(spare, refusal, "limit")
        return None

    def _spare_session(self, more_than: int) -> Session | None:
        """Whoever holds the most gives one up, so that no peer can lock the others out."""
        groups = [group for group in self._by_source.values() if len(group) > more_than]
        groups.sort(key=len, reverse=True)
        idle = next((session for group in groups for session in group if not session.busy), None)
        if idle or not groups or len(groups[0]) <= self.limit // 2:
            return idle
        return next((session for session in reversed(groups[0]) if session.stalled), None)

    def shed(self) -> None:
        """Out of descriptors: idle connections are the cheapest to lose."""
        groups = sorted(self._by_source.values(), key=len, reverse=True)
        idle = [session for group in groups for session in group if not session.busy]
        for session in idle[:_SHED_AT_ONCE]:
            self._evict(session, failure("busy", "the server is out of descriptors"), "overload")

    def _evict(self, session: Session, error: CheckpointError, reason: str) -> None:
        self._metrics.refused.labels(reason).inc()
        session.turn_away(error)
        self._forget(session)

    def _forget(self, session: Session) -> None:
        group = self._by_source.get(session.peer, {})
        if session in group:
            del group[session]
            self._count -= 1
            if not group:
                del self._by_source[session.peer]

    async def _run(self, session: Session) -> None:
        try:
            error = await session.run()
        finally:
            self._forget(session)
        # There may be a descriptor for every new connection, and never one for its files.
        cause = error and error.__cause__
        if isinstance(cause, OSError) and cause.errno in SHORTAGE_ERRNOS:
            self.shed()

    async def send_notices(self) -> None:
        """So that a client can tell a server that is working from one that is gone."""
        while True:
            await trio.sleep(_NOTICE_SECONDS)
            for session in self._sessions():
                session.notify()
            self._tidy_after_crowd()

    def _tidy_after_crowd(self) -> None:
        if self._peak >= _CROWD and self._count <= self._peak // 8:
            self._peak = self._count
            give_back_memory()

    def hang_up(self) -> None:
        """For the sessions that a stuck thread keeps from ending. Their clients go elsewhere."""
        for session in self._sessions():
            with suppress(OSError):
                socket.socket.shutdown(session.channel.socket, socket.SHUT_RDWR)

    async def drain(self) -> None:
        for session in self._sessions():
            session.wind_down()
        while self._count:
            await trio.sleep(0.02)


def _too_many(limit: str) -> CheckpointError:
    return failure("busy", f"the server is at its limit of connections, {limit}")
