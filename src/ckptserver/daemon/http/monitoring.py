"""The metrics port: `/metrics` and `/healthz`, one request a connection."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import h11
import trio
from attrs import define, field
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from ..tasks import Tasks

_MAX_CONNECTIONS = 64
_REQUEST_SECONDS = 10.0
_MAX_REQUEST_BYTES = 16 << 10
_TEXT = "text/plain; charset=utf-8"


@define
class Monitoring:
    """It answers from memory, so a slow disk cannot slow a scrape."""

    _registry: CollectorRegistry
    _trouble: Callable[[], str | None]
    _tasks: Tasks
    _open: dict[trio.CancelScope, None] = field(factory=dict)

    def admit(self, sock: socket.socket, address: Any) -> None:
        if len(self._open) >= _MAX_CONNECTIONS:
            # A real scrape takes milliseconds, so the oldest connection is the least likely one.
            oldest = next(iter(self._open))
            oldest.cancel()
            del self._open[oldest]
        scope = trio.CancelScope(deadline=trio.current_time() + _REQUEST_SECONDS)
        self._open[scope] = None
        self._tasks.start(
            "serving a scrape", self._serve, trio.socket.from_stdlib_socket(sock), scope
        )

    async def _serve(self, sock: trio.socket.SocketType, scope: trio.CancelScope) -> None:
        with sock, scope, suppress(OSError, trio.BrokenResourceError, h11.ProtocolError):
            await self._exchange(trio.SocketStream(sock))
        self._open.pop(scope, None)

    async def _exchange(self, stream: trio.SocketStream) -> None:
        http = h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_REQUEST_BYTES)
        while (request := http.next_event()) is h11.NEED_DATA:
            http.receive_data(await stream.receive_some())
        if not isinstance(request, h11.Request):
            return
        status, content_type, body = self._answer(request)
        headers = [
            ("Content-Type", content_type),
            ("Content-Length", str(len(body))),
            ("Connection", "close"),
        ]
        reply = http.send(h11.Response(status_code=status, headers=headers))
        await stream.send_all(reply if request.method == b"HEAD" else reply + body)

    def _answer(self, request: h11.Request) -> tuple[int, str, bytes]:
        path = request.target.partition(b"?")[0]
        if request.method not in (b"GET", b"HEAD"):
            return 405, _TEXT, b"only GET is served\n"
        if path == b"/metrics":
            accept = dict(request.headers).get(b"accept", b"").decode("latin-1")
            encode, content_type = choose_encoder(accept)
            return 200, content_type, encode(self._registry)
        if path == b"/healthz":
            trouble = self._trouble()
            return 503 if trouble else 200, _TEXT, f"{trouble or 'ok'}\n".encode()
        return 404, _TEXT, b"try /metrics or /healthz\n"
