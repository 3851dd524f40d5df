"""Stores and restores: the grant, and then the data connection from another host."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import trio
from attrs import define, field

from ...config.settings import Settings
from ...model.errors import CheckpointError, Damaged, NotFound
from ...service.coordinator import Service
from ...service.transfer.record import STORE, Ended, Transfer
from ..channel import Channel, peer_lost
from . import packets
from .exchange import Exchange
from .files import Files
from .images import read_image, transfer_of
from .names import File, caller_at, file_of
from .packets import Refusal, Reply, Status
from .ports import Ports

_NOBODY = "0.0.0.0"
_LAST_CALL_SECONDS = 1.0
# A job that has everything and stays connected for this long is taken to have read it.
_CLOSE_SECONDS = 1.0
_POLL_SECONDS = 0.05


@define
class Transfers:
    _service: Service
    _settings: Settings
    _files: Files
    _ports: Ports
    slots: set[Transfer] = field(factory=set)
    _unused: set[trio.CancelScope] = field(factory=set)
    _stopping: bool = False

    def wind_down(self) -> None:
        self._stopping = True
        for scope in self._unused:
            scope.deadline = min(scope.deadline, trio.current_time() + _LAST_CALL_SECONDS)

    @contextmanager
    def _slot(self, exchange: Exchange) -> Iterator[tuple[File, Transfer]]:
        request, settings = exchange.request, self._settings
        stores = sum(each.direction == STORE for each in self.slots)
        if len(self.slots) >= settings.condor_max_transfers:
            raise Refusal(Status.BUSY, "the server is at its --condor-max-transfers")
        if request.kind == STORE and stores >= settings.condor_max_stores:
            raise Refusal(Status.BUSY, "the server is at its --condor-max-stores")
        file = file_of(exchange.peer, request.owner, request.name)
        caller = caller_at(exchange.peer)
        caller.platform["client"] = f"condor-{request.bits}"
        transfer = transfer_of(
            request.kind,
            file,
            caller,
            account=file.account,
            waiting_for_peer=exchange.waiting_for_peer,
        )
        self.slots.add(transfer)
        try:
            yield file, transfer
        finally:
            self.slots.discard(transfer)

    async def _grant(
        self, exchange: Exchange, transfer: Transfer, listener: socket.socket, size: int = 0
    ) -> Channel:
        transfer.on_record, transfer.caller.address = True, _NOBODY
        exchange.answer(Reply(Status.OK, exchange.own_address, listener.getsockname()[1], size))
        patience = _LAST_CALL_SECONDS if self._stopping else self._settings.condor_grant_timeout
        with trio.move_on_after(patience) as scope:
            self._unused.add(scope)
            try:
                sock, address = await self._ports.first_admitted(listener)
            finally:
                self._unused.remove(scope)
            exchange.data_channel = channel = Channel(sock, self._settings.idle_timeout)
            transfer.caller.address = transfer.caller.platform["host"] = address
            return channel
        raise Ended("shutdown" if self._stopping else "idle-timeout", "nobody used the grant")

    async def store(self, exchange: Exchange) -> None:
        with ExitStack() as stack:
            try:
                with self._slot(exchange) as (file, transfer):
                    size = exchange.request.size
                    if (size or 0) > packets.MAX_SIZE:
                        why = f"the legacy protocol cannot carry a file of {size} bytes"
                        raise Refusal(Status.BAD_REQUEST, why)
                    listener = stack.enter_context(self._ports.data_port(exchange.own_address))
                    async with self._files.storing(transfer, file, size) as store:
                        channel = await self._grant(exchange, transfer, listener)
                        stack.callback(channel.close)
                        size = await self._files.receive(
                            store, partial(_receive, channel, transfer)
                        )
                        verdict = packets.acknowledgement(size)
            except (CheckpointError, Ended):
                if exchange.data_channel is None:
                    raise
                verdict = packets.FAILED
            # Only now, with the slot free for the request that follows at once.
            await channel.say_last(verdict)

    async def restore(self, exchange: Exchange) -> None:
        """Damage that shows before the grant is marked, so the next try takes an older one."""
        tried: set[int | None] = {None}
        while True:
            with self._slot(exchange) as (file, transfer):
                try:
                    return await self._restore(exchange, file, transfer)
                except Damaged:
                    if exchange.answered or transfer.number in tried:
                        raise
                    tried.add(transfer.number)

    async def _restore(self, exchange: Exchange, file: File, transfer: Transfer) -> None:
        if not await self._files.exists(transfer.caller, file):
            raise NotFound("there is no such file")
        async with self._files.reading(transfer, file) as outgoing:
            size, blocks = await read_image(outgoing)
            with self._ports.data_port(exchange.own_address) as listener:
                channel = await self._grant(exchange, transfer, listener, size)
            try:
                while transfer.moved < size:
                    await outgoing.wait_for_turn()
                    [block] = await anext(blocks)
                    transfer.settled = transfer.moved = transfer.moved + len(block)
                    await channel.send(block)
                self._service.transfers.release_slot(transfer)
                self.slots.discard(transfer)  # the next request may follow at once
                await _await_delivery(channel, self._settings.idle_timeout)
            except Ended:
                transfer.moved = max(transfer.moved - channel.undelivered(), 0)
                raise
            finally:
                channel.close()
            outgoing.confirm()


async def _receive(channel: Channel, transfer: Transfer, block: memoryview) -> int:
    before = transfer.moved
    try:
        await channel.payload_into(block, transfer)
    except Ended as ending:
        if ending.cause != "peer-closed":  # a reset is no end of a stream
            raise
    return transfer.moved - before


async def _await_delivery(channel: Channel, idle_timeout: float) -> None:
    """The nearest thing to a confirmation: the job's host took every byte, and did not reset."""
    sock, pause = channel.socket, _POLL_SECONDS / 64
    with suppress(OSError):
        sock.shutdown(socket.SHUT_WR)
    left, since = channel.undelivered(), trio.current_time()
    while True:
        try:
            if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
            closed = not sock.recv(1024)
        except BlockingIOError:
            closed = False
        except OSError as error:
            raise peer_lost(error) from None
        if (now_left := channel.undelivered()) != left:
            left, since = now_left, trio.current_time()
        waited = trio.current_time() - since
        if not left and (closed or waited >= _CLOSE_SECONDS):
            return
        if left and waited >= idle_timeout:
            raise Ended("idle-timeout")
        await trio.sleep(pause := min(2 * pause, _POLL_SECONDS))
