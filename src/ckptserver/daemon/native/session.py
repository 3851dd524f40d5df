"""One client's connection: the handshake, then one request after another."""

import socket

import structlog
import trio

from ...model.errors import CheckpointError, Denied, failure
from ...model.fields import Fields, optional
from ...model.limits import MAX_MESSAGE_BYTES
from ...protocol import frames
from ...protocol.messages import error_message, expect
from ...service.access import Caller
from ...service.coordinator import Service
from ...service.transfer.record import RESTORE, STORE, Ended
from ..auth.handshake import NOBODY, Greeter, Peer
from ..channel import Channel
from .handlers import HANDLERS
from .link import Link, no_news

log = structlog.get_logger()


class Session:
    """Any error ends the connection, after it has been sent."""

    def __init__(self, service: Service, greeter: Greeter, sock: socket.socket, peer: Peer) -> None:
        self.peer = peer
        self.busy = False
        self._greeter = greeter
        self._service = service
        self._channel = Channel(sock, greeter.settings.idle_timeout)
        self._scope = trio.CancelScope()
        self._link = Link(service, self._channel, Caller(peer.address, NOBODY), self._peer_gone)
        self._preface = frames.MAGIC
        self._last_request = False

    def notify(self) -> None:
        self._link.notify()

    @property
    def _queued(self) -> bool:
        side = self._link.side
        return side is not None and side.turn is not None and side.turn.queued

    @property
    def stalled(self) -> bool:
        """Whether it only waits, for its peer or for a turn."""
        return self._channel.blocked or self._queued

    def _peer_gone(self) -> None:
        # Whoever is using the socket will find that out; this is for a transfer in the queue.
        if self._queued:
            self._cut_off(Ended("peer-closed"))

    def _cut_off(self, cause: Exception) -> None:
        if self._link.side is not None:
            self._link.side.transfer.end(cause)
        self._scope.cancel()

    def wind_down(self) -> None:
        """End now if idle, and otherwise after this request."""
        self._last_request = True
        if not self.busy:
            self._scope.cancel()

    def turn_away(self, error: CheckpointError) -> None:
        """End at once, with the reason if the socket takes it."""
        self._channel.post(self._preface + frames.message_frame(error_message(error)))
        self._cut_off(error)

    async def run(self) -> CheckpointError | None:
        """Returns the error that ended it."""
        error = None
        try:
            with self._scope:
                await trio.lowlevel.checkpoint_if_cancelled()  # it may have been turned away
                error = await self._converse()
                self.busy, self._link.news = False, None
                if error is not None and not self._channel.sending:
                    farewell = frames.message_frame(error_message(error))
                    await self._channel.say_last(self._preface + farewell)
        finally:
            self._channel.close()
        return error

    async def _converse(self) -> CheckpointError | None:
        try:
            await self._shake_hands()
            while not self._last_request:
                await self._serve(await self._channel.message())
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
        link, auth = self._link, None
        try:
            with trio.move_on_after(self._greeter.settings.handshake_timeout):
                handshake = await self._greeter.greet(self._channel, self.peer, link.caller)
                self._preface = b""
                await self._channel.send(frames.MAGIC + handshake.hello_frame)
                auth = expect(await self._channel.message(), "auth")
                link.caller.identity, welcome = await handshake.accept(auth)
                link.check_token = handshake.check_still_valid
                self._channel.decoder.message_limit = MAX_MESSAGE_BYTES
                return await self._channel.send_message(welcome)
            raise failure("unavailable", "the handshake took longer than the --handshake-timeout")
        except CheckpointError as error:
            await self._record_refusal(error, auth)
            raise

    async def _record_refusal(self, error: CheckpointError, auth: Fields | None) -> None:
        denied = isinstance(error, Denied)
        self._service.context.metrics.refused.labels("denied" if denied else "handshake").inc()
        (log.warning if denied else log.debug)("refused", peer=self.peer.address, error=str(error))
        purpose = optional(auth or {}, "purpose", dict) or {}
        if denied and purpose.get("type") in (STORE, RESTORE):
            await self._service.record_refusal(self._link.transfer(purpose["type"], purpose), error)

    async def _serve(self, request: Fields) -> None:
        kind, link = request["type"], self._link
        if kind == "ping":
            return
        if kind not in HANDLERS:
            raise failure("unsupported", f"this server does not know {kind[:40]!r}; upgrade it")
        if kind not in (STORE, RESTORE):  # a transfer checks it too, and puts a refusal on record
            link.check_token()
        self.busy, link.news = True, no_news
        answer = await HANDLERS[kind](link, request)
        link.news = link.side = None
        await self._channel.send_message({"type": "ok", **answer})
        self.busy = False
