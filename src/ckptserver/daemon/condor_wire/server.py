"""The three request ports, and what each outcome is called on them."""

import socket
from collections import Counter
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import chain, repeat
from typing import Any

import structlog
import trio

from ...config.settings import Settings
from ...model.errors import CheckpointError, NotFound, local_failure
from ...service.coordinator import Service
from ...service.reporting.metrics import Metrics
from ...service.transfer.record import Ended
from ...system.periodic import PeriodicTasks
from ..channel import Channel
from ..listeners import start_accepting
from ..tasks import Tasks
from . import packets
from .exchange import Exchange
from .files import Files
from .names import caller_at, file_of
from .packets import Port, Refusal, Reply, RequestPacket, Status
from .ports import Ports, listen
from .transfers import Transfers

log = structlog.get_logger()

_MAX_SILENT = 256
_MAX_WAITING = 2048
_SILENT_SECONDS = 1.0
_REQUEST_SECONDS = 5.0
_POLL_SECONDS = 0.02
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


class CondorServer:
    """Making one takes the ports, which `stack` lets go again."""

    def __init__(
        self, stack: ExitStack, service: Service, settings: Settings, metrics: Metrics
    ) -> None:
        assert settings.condor is not None
        self._settings = settings
        self._metrics = metrics
        self.listeners = listen(stack, settings.condor)
        try:
            self._files = Files(service, settings.spool, metrics)
        except OSError as error:
            raise local_failure("write to the spool", settings.spool, error) from None
        self._ports = Ports(settings, metrics)
        self._transfers = Transfers(service, settings, self._files, self._ports)
        metrics.condor_grants.set_function(lambda: len(self._transfers.slots))
        self._silent: dict[trio.CancelScope, tuple[str, float]] = {}
        """The peer of each connection that has sent no request yet, and since when."""
        self._open = 0
        for kind in packets.KINDS:
            for status in ("none", *(str(status.value) for status in Status)):
                metrics.condor_requests.labels(kind, status)

    def start(self, accepting: Tasks, tasks: Tasks, periodic: PeriodicTasks) -> None:
        # By then the upload that a mark keeps from being committed has expired too.
        expire = partial(self._files.expire_marks, self._settings.expire_parts + _DAY)
        periodic.start("expiring the marks of unfinished stores", chain([0], repeat(_HOUR)), expire)
        for listener in self.listeners:
            admit = partial(self._admit, tasks, Port(listener.getsockname()[1]))
            start_accepting(accepting, listener, admit, wait_for_room=self._wait_for_room)

    async def drain(self) -> None:
        self._transfers.wind_down()
        while self._open:
            await trio.sleep(_POLL_SECONDS)

    async def _wait_for_room(self) -> None:
        """A shadow waits for ever in the backlog, but a dropped EXISTS restarts its job."""
        limit = _MAX_WAITING + self._settings.condor_max_transfers
        while self._open >= limit or (len(self._silent) >= _MAX_SILENT and not self._evict()):
            await trio.sleep(_POLL_SECONDS)

    def _evict(self) -> bool:
        """Drops the oldest silent connection of the peer that has most, if it has had its time."""
        [(worst, _)] = Counter(peer for peer, _ in self._silent.values()).most_common(1)
        oldest = next(scope for scope, (peer, _) in self._silent.items() if peer == worst)
        if trio.current_time() - self._silent[oldest][1] < _SILENT_SECONDS:
            return False
        self._metrics.refused.labels("limit").inc()
        del self._silent[oldest]
        oldest.cancel()
        return True

    def _admit(self, tasks: Tasks, port: Port, sock: socket.socket, address: Any) -> None:
        if self._ports.admits(sock, address[0]):
            self._open += 1
            tasks.start("serving a connection", self._converse, port, sock, address[0])

    async def _converse(self, port: Port, sock: socket.socket, peer: str) -> None:
        try:
            with closing(Channel(sock, self._settings.idle_timeout)) as channel:
                request = await self._read_request(channel, port, peer)
                if request is None or request.kind == packets.UNKNOWN:
                    self._metrics.condor_requests.labels(packets.UNKNOWN, "none").inc()
                    log.debug("refused", peer=peer, error=f"no valid request came to port {port}")
                else:
                    await self._serve(Exchange(self._metrics, channel, peer, request))
        finally:
            self._open -= 1

    async def _read_request(self, channel: Channel, port: Port, peer: str) -> RequestPacket | None:
        packet = b""
        with suppress(Ended), trio.move_on_after(_REQUEST_SECONDS) as scope:
            self._silent[scope] = peer, trio.current_time()
            try:
                for bits in packets.WORD_SIZES:
                    missing = packets.request_length(port, bits) - len(packet)
                    packet += await channel.payload(missing)
                    if request := packets.parse_request(port, bits, packet):
                        return request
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
        except Refusal as error:
            exchange.answer(Reply(error.status), str(error))
        except (CheckpointError, Ended) as error:
            absent = isinstance(error, NotFound) and kind == "restore"
            reply = Reply(Status.NOTHING_TO_RESTORE) if absent else _WHEN_FAILED[kind]
            exchange.answer(reply, str(error))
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
