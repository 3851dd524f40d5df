"""The three request ports, and what each outcome is called on them."""

import socket
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import structlog
import trio

from ...model.errors import CheckpointError, NotFound, local_failure
from ...service.service import Service
from ...service.transfer import Ended
from ..channel import Channel
from ..listeners import accept_forever
from . import packets
from .exchange import Exchange, read_request
from .files import Files
from .gate import Gate, listen
from .names import caller_at, file_of
from .packets import Port, Refusal, Reply, Status
from .transfers import Transfers
from .unfinished import Unfinished

log = structlog.get_logger()

_MAX_SILENT = 256
_MAX_WAITING = 2048
_HOUR, _DAY = 3600.0, 86400.0

# What a failure of the server is answered with. A shadow restarts its job from zero unless EXISTS
# says yes, but retries a restore; and it takes any answer to RENAME for a success.
_WHEN_FAILED = {
    "store": Reply(Status.CANNOT_SERVE),
    "restore": Reply(Status.CANNOT_SERVE),
    "status": Reply(Status.CANNOT_SERVE),
    "delete": Reply(Status.CANNOT_DELETE),
    "exists": Reply(Status.OK),
    "rename": None,
}


class Door:
    """Making one takes the ports, which `stack` lets go again."""

    def __init__(self, stack: ExitStack, service: Service, host: str) -> None:
        self._context = context = service.context
        self.listeners = listen(stack, host)
        try:
            self._unfinished = Unfinished(context.settings.spool)
        except OSError as error:
            raise local_failure("write to the spool", context.settings.spool, error) from None
        self._gate = Gate(context)
        self._files = Files(service, self._unfinished)
        self._transfers = Transfers(service, self._files, self._gate)
        self._silent: dict[trio.CancelScope, None] = {}
        self._open = 0
        for kind in packets.KINDS:
            for status in ("none", *(str(status.value) for status in Status)):
                context.metrics.condor_requests.labels(kind, status)

    def start(self, accepting: trio.Nursery, tasks: trio.Nursery) -> None:
        tasks.start_soon(self._expire_marks)
        for listener in self.listeners:
            admit = partial(self._admit, tasks, Port(listener.getsockname()[1]))
            accepting.start_soon(accept_forever, listener, admit)

    async def drain(self) -> None:
        self._transfers.wind_down()
        while self._open:
            await trio.sleep(0.02)

    async def _expire_marks(self) -> None:
        # By then the upload that a mark keeps from being committed has expired too.
        context = self._context
        age = context.settings.expire_parts + _DAY
        while True:
            with context.recorder.tolerating("expiring the marks of unfinished stores"):
                await context.background.run(self._unfinished.expire, age)
            await trio.sleep(_HOUR)

    def _admit(self, tasks: trio.Nursery, port: Port, sock: socket.socket, address: Any) -> None:
        if not self._gate.admits(sock, address[0]):
            return
        refused = self._context.metrics.refused.labels("limit")
        if self._open >= _MAX_WAITING + self._context.settings.condor_max_transfers:
            refused.inc()
            sock.close()
            return
        if len(self._silent) >= _MAX_SILENT:
            # A real request comes at once, so the connection that has waited longest goes.
            refused.inc()
            del self._silent[oldest := next(iter(self._silent))]
            oldest.cancel()
        self._open += 1
        tasks.start_soon(self._converse, port, sock, address[0])

    async def _converse(self, port: Port, sock: socket.socket, peer: str) -> None:
        try:
            with closing(Channel(sock, self._context.settings.idle_timeout)) as channel:
                request = await self._read_request(channel, port)
                if request is None or request.kind == packets.UNKNOWN:
                    self._context.metrics.condor_requests.labels(packets.UNKNOWN, "none").inc()
                    log.debug("refused", peer=peer, error=f"no valid request came to port {port}")
                else:
                    await self._serve(Exchange(self._context, channel, peer, request))
        finally:
            self._open -= 1

    async def _read_request(self, channel: Channel, port: Port) -> packets.Request | None:
        with trio.CancelScope() as scope:
            self._silent[scope] = None
            try:
                return await read_request(channel, port)
            finally:
                self._silent.pop(scope, None)
        return None

    async def _serve(self, exchange: Exchange) -> None:
        """A transfer that fails after its grant is on record already, and has no more to say."""
        kind = exchange.request.kind
        try:
            if kind == "store":
                await self._transfers.store(exchange)
            elif kind == "restore":
                await self._transfers.restore(exchange)
            else:
                exchange.answer(await self._service(exchange))
        except (CheckpointError, Ended) as error:
            exchange.answer(_refusal(kind, error), str(error))
        except Exception:
            log.exception("internal-error", peer=exchange.peer)
            exchange.answer(_WHEN_FAILED[kind], "the server met a bug")

    async def _service(self, exchange: Exchange) -> Reply:
        request, caller, files = exchange.request, caller_at(exchange.peer), self._files
        file = file_of(exchange.peer, request.owner, request.name)
        if request.kind == "status":
            return Reply(files=await files.count(caller))
        if request.kind == "exists":
            return Reply(Status.OK if await files.exists(caller, file) else Status.NO_SUCH_FILE)
        if request.kind == "delete":
            return Reply(await files.delete(caller, file))
        target = file_of(exchange.peer, request.owner, request.new_name)
        return Reply(await files.rename(caller, file, target))


def _refusal(kind: str, error: Exception) -> Reply | None:
    if isinstance(error, Refusal):
        return Reply(error.status)
    if isinstance(error, NotFound) and kind == "restore":
        return Reply(Status.NOTHING_TO_RESTORE)
    return _WHEN_FAILED[kind]
