"""One request and its one reply."""

import socket
from contextlib import suppress

import structlog

from ...service.reporting.metrics import Metrics
from ..channel import Channel
from . import packets
from .packets import Reply, RequestPacket, Status

log = structlog.get_logger()

_ROUTINE = (Status.OK, Status.NO_SUCH_FILE)


class Exchange:
    def __init__(
        self, metrics: Metrics, channel: Channel, peer: str, request: RequestPacket
    ) -> None:
        self.peer = peer
        self.request = request
        self.own_address: str = channel.socket.getsockname()[0]
        self.answered = False
        self.data_channel: Channel | None = None
        """The connection on which a granted transfer's bytes travel."""
        self._metrics = metrics
        self._channel = channel

    def waiting_for_peer(self) -> bool:
        return self.data_channel is not None and self.data_channel.blocked

    def answer(self, reply: Reply | None, detail: str | None = None) -> None:
        """Reply, or pointedly do not, and close. Only the first call counts."""
        if self.answered:
            return
        self.answered = True
        self._record(reply and reply.status, detail)
        if reply is not None:
            # These few bytes always fit an unused socket.
            self._channel.post(packets.pack_reply(self.request, reply))
        with suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_WR)
        self._channel.close()

    def _record(self, status: Status | None, detail: str | None) -> None:
        request, shown = self.request, "none" if status is None else str(status.value)
        self._metrics.condor_requests.labels(request.kind, shown).inc()
        facts = {"request": request.kind, "status": shown, "peer": self.peer}
        for key, text in (("owner", request.owner), ("name", request.name)):
            facts[key] = text.decode(errors="backslashreplace")
        if status in _ROUTINE and detail is None:
            log.debug("condor-request", **facts)
        else:
            log.warning("condor-request", **facts, detail=detail)
