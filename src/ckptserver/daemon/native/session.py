"""One client's connection: the handshake, then one request after another."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress

import structlog
import trio

from ...model.errors import CANCELLED, CheckpointError, Denied, failure
from ...model.fields import Fields, optional, required
from ...model.limits import MAX_MESSAGE_BYTES
from ...model.names import Job, parse_job
from ...protocol import frames
from ...protocol.frames import error_message, expect
from ...service.access import Caller, Identity
from ...service.coordinator import Service
from ...service.reporting.metrics import Metrics
from ...service.reporting.recorder import tolerating
from ...service.transfer.record import RESTORE, STORE, Ended, Transfer
from ..auth.handshake import NOBODY, Greeter, Handshake, Peer
from ..channel import Channel
from .idle import IdleTransfers

log = structlog.get_logger()


Handler = Callable[["Session", Fields], Awaitable[Fields]]
"""Serves one request, and returns the fields of the `ok` that ends it."""

_ABORT_CAUSES = {
    "incompatible": "incompatible",
    "invalid": "invalid",
    "no-such-file": "invalid",
    "cancelled": "cancelled",
}
# What a cancelled client still sends is dropped this slowly, so that it blocks and looks up.
_DROPPED_BYTES, _DROP_PAUSE = 64 << 10, 0.02


def aborted(message: Fields) -> Ended:
    """How a client's `abort` ends its transfer."""
    cause = _ABORT_CAUSES.get(str(message.get("code")), "aborted")
    return Ended(cause, optional(message, "reason", str))


def store_progress(transfer: Transfer) -> Fields:
    return {"type": "progress", "steps": transfer.activity, "written": transfer.written}


class Session:
    """Any error ends the connection, after it has been sent."""

    def __init__(
        self,
        service: Service,
        greeter: Greeter,
        metrics: Metrics,
        handlers: Mapping[str, Handler],
        idle: IdleTransfers,
        sock: socket.socket,
        peer: Peer,
    ) -> None:
        self.service = service
        self.idle = idle
        self.channel = Channel(sock, greeter.settings.idle_timeout)
        self.caller = Caller(peer.address, NOBODY)
        self.peer = peer
        self.busy = False
        self.client_waits = False
        """Whether the client is waiting for us, and so reads notices."""
        self.steps = 0
        self._greeter = greeter
        self._metrics = metrics
        self._handlers = handlers
        self._handshake: Handshake | None = None
        self._transfer: Transfer | None = None
        self._scope = trio.CancelScope()
        self._preface = frames.MAGIC
        self._last_request = False

    def notify(self) -> None:
        """Send a notice of how the request stands, if the socket has room."""
        # A writer's thread has the loop call this outside any task, where a failure ends trio.
        if self.client_waits:
            with tolerating(self._metrics, "sending a notice"):
                self._send_notice()

    def _send_notice(self) -> None:
        notice, transfer = {"type": "progress", "steps": self.steps}, self._transfer
        if transfer and transfer.cancelled_by:  # and still here, so it waits for the disk
            notice = self._error_message(transfer.cancellation(transfer.cancelled_by))
        elif transfer and (place := self._place_in_queue):
            notice = {"type": "queued", **place, "run": transfer.run}
        elif transfer and transfer.direction == STORE:
            notice = store_progress(transfer)
        # Whoever is using the socket will find that it has gone, but not a transfer in the queue.
        if not self.channel.post(frames.message_frame(notice)) and self._place_in_queue:
            self._cut_off(Ended("peer-closed"))

    @property
    def _place_in_queue(self) -> Fields | None:
        return self.service.transfers.place_in_queue(self._transfer) if self._transfer else None

    @property
    def stalled(self) -> bool:
        """Whether it only waits, for its peer or for a turn."""
        return self.channel.blocked or self._place_in_queue is not None

    @asynccontextmanager
    async def transfer(self, message: Fields) -> AsyncIterator[Transfer]:
        """For a store or a restore, which is put on record even if it is refused."""
        owner = self.caller.identity.owner or "-"
        try:
            job = parse_job(required(message, "job", str), owner)
        except CheckpointError:
            job = Job(owner, str(message.get("job"))[:200].encode(errors="replace").decode())
        self._transfer = Transfer(
            message["type"],
            job,
            self.caller,
            waiting_for_peer=lambda: self.channel.blocked,
            is_abandoned=self.channel.is_reset,
            notify=self.notify,
            retry=message.get("retry") is True,
        )
        if key := message.get("upload") or message.get("download"):
            self._transfer.key = str(key)
        async with self.service.transfers.tracking(self._transfer):
            await self._check_rights(message["type"])
            self.service.transfers.oversight.refuse_retry(self._transfer)
            yield self._transfer

    async def _check_rights(self, kind: str) -> None:
        if self._handshake is not None:
            await self._handshake.check_still_valid()
        self.caller.identity.check_request(kind)

    async def also(self, credential: Fields) -> Identity:
        """Whom a second token stands for. Raises Denied."""
        assert self._handshake is not None
        return await self._handshake.also(credential)

    async def issue_token(self) -> Fields:
        assert self._handshake is not None
        return await self._handshake.issue_token(self.caller.identity)

    def _error_message(self, error: CheckpointError) -> Fields:
        message = error_message(error)
        known = self._handshake.client_features if self._handshake else ()
        if error.code == CANCELLED and CANCELLED not in known:
            message["code"] = "limit"  # an older `ckpt run` would retry an unknown code
        return message

    async def _see_off(self, farewell: bytes) -> None:
        """Stay until the client has heard, or it would take the end for an accident, and retry."""
        channel = self.channel
        with suppress(Ended, OSError):
            await channel.send(farewell)
            channel.socket.shutdown(socket.SHUT_WR)
            while True:
                await channel.wait(writable=False)
                with suppress(BlockingIOError):
                    if not channel.socket.recv(_DROPPED_BYTES):
                        return
                await trio.sleep(_DROP_PAUSE)

    def _cut_off(self, cause: Exception) -> None:
        if self._transfer is not None:
            self._transfer.end(cause)
        self._scope.cancel()

    def wind_down(self) -> None:
        """End now if idle, and otherwise after this request."""
        self._last_request = True
        if not self.busy:
            self._scope.cancel()

    def turn_away(self, error: CheckpointError) -> None:
        """End at once, with the reason if the socket takes it."""
        self.channel.post(self._preface + frames.message_frame(error_message(error)))
        self._cut_off(error)

    async def run(self) -> CheckpointError | None:
        """Returns the error that ended it."""
        error = None
        try:
            with self._scope:
                await trio.lowlevel.checkpoint_if_cancelled()  # it may have been turned away
                error = await self._converse()
                self.busy = self.client_waits = False
                if error is not None and not self.channel.sending:
                    farewell = self._preface + frames.message_frame(self._error_message(error))
                    patient = error.code == CANCELLED and not self._last_request
                    await (self._see_off if patient else self.channel.say_last)(farewell)
        finally:
            self.channel.close()
        return error

    async def _converse(self) -> CheckpointError | None:
        try:
            await self._shake_hands()
            while not self._last_request:
                await self._serve(await self.channel.message())
        except Ended as ending:
            log.debug("connection-ended", peer=self.peer.address, cause=ending.cause)
            if ending.cause == "idle-timeout":
                return failure("unavailable", "the client was silent past the --idle-timeout")
        except CheckpointError as error:
            if error.code in ("disk-error", "protocol"):
                log.warning("request-failed", peer=self.peer.address, error=str(error))
            return error
        except Exception:
            log.exception("internal-error", peer=self.peer.address)
            return failure("internal", "the server met a bug; its log has the details")
        return None

    async def _shake_hands(self) -> None:
        auth = None
        try:
            with trio.move_on_after(self._greeter.settings.handshake_timeout):
                handshake = await self._greeter.greet(self.channel, self.peer, self.caller)
                self._preface = b""
                await self.channel.send(frames.MAGIC + handshake.hello_frame)
                auth = expect(await self.channel.message(), "auth")
                self.caller.identity, welcome = await handshake.accept(auth)
                self._handshake = handshake
                self.channel.decoder.message_limit = MAX_MESSAGE_BYTES
                return await self.channel.send_message(welcome)
            raise failure("unavailable", "the handshake took longer than the --handshake-timeout")
        except CheckpointError as error:
            await self._record_refusal(error, auth)
            raise

    async def _record_refusal(self, error: CheckpointError, auth: Fields | None) -> None:
        denied = isinstance(error, Denied)
        self._metrics.refused.labels("denied" if denied else "handshake").inc()
        (log.warning if denied else log.debug)("refused", peer=self.peer.address, error=str(error))
        purpose = optional(auth or {}, "purpose", dict) or {}
        if denied and purpose.get("type") in (STORE, RESTORE):
            async with self.transfer(purpose):
                raise error

    async def _serve(self, request: Fields) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()  # it may have been turned away
        kind = request["type"]
        if kind == "ping":
            return
        if kind not in self._handlers:
            raise failure("unsupported", f"this server does not know {kind[:40]!r}; upgrade it")
        if kind not in (STORE, RESTORE):  # a transfer checks it too, and puts a refusal on record
            await self._check_rights(kind)
        self.busy, self.client_waits, self.steps = True, True, 0
        answer = await self._handlers[kind](self, request)
        self.client_waits, self._transfer = False, None
        await self.channel.send_message({"type": "ok", **answer})
        self.busy = False
