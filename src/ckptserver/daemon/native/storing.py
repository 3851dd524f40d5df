"""The `store` request: frames in, and the answer out."""

import time

from ...model import paths
from ...model.blocks import BLOCK_SIZE
from ...model.fields import Fields, count, required
from ...model.tree import KINDS, parse_entry
from ...protocol import compression, frames
from ...protocol.frames import Header, unexpected
from ...protocol.requests import Store
from ...service.transfer.incoming import Incoming
from .session import Session, aborted, store_progress

# After this the thread is given back, so that a cancellation takes effect.
_STINT_SECONDS = 0.05
_NEXT_FRAME_SECONDS = 0.005
_ANSWER_SECONDS = 0.02


async def serve_store(session: Session, message: Fields) -> Fields:
    async with session.transfer(message) as transfer:
        request, receiver = Store.from_message(message), _Receiver(session)
        try:
            number, summary, warnings, _ = await session.service.store(
                transfer, request, receiver.receive, at_once=receiver.at_once
            )
        finally:
            receiver.close()
    return {
        "job": str(transfer.job),
        "number": number,
        "run": summary.run,
        "label": summary.label,
        "files": summary.files,
        "bytes": summary.bytes,
        **({"warnings": warnings} if warnings else {}),
    }


class _Receiver:
    """Turns frames into entries and blocks on a thread, for as long as they keep coming.

    Whatever takes longer, such as a turn or a slow peer, is waited for on the event loop.
    """

    _incoming: Incoming

    def __init__(self, session: Session) -> None:
        self._channel, self._idle = session.channel, session.idle
        self._is_ready = False
        self._frame: tuple[Header, Fields] | None = None
        """One that has been begun."""
        self._payload: memoryview | None = None
        self._filled = 0

    def _ready(self, incoming: Incoming, lists: int) -> bytes:
        self._idle.check_room(incoming.transfer.job)
        self._incoming, self._is_ready = incoming, True
        ready = {"type": "ready", "run": incoming.transfer.run, "held": lists}
        return frames.message_frame(ready | {"previous": True} if incoming.has_base else ready)

    def at_once(self, incoming: Incoming) -> None:
        self._channel.send_soon(self._ready(incoming, 0))
        if self._take_next(_ANSWER_SECONDS):
            self._stint()

    async def receive(self, incoming: Incoming) -> None:
        channel = self._channel
        if self._is_ready:
            await channel.send(b"")  # what is left of it
        else:
            await channel.send(self._ready(incoming, len(lists := incoming.held_lists())))
            for chunks in lists:
                await channel.send_list(chunks)
        while not incoming.ended:
            if self._frame is None:
                await incoming.room()
                self._frame = await self._idle.next_frame(channel, incoming.transfer, incoming.rest)
            await self._prepare(*self._frame)
            await incoming.run_stint(self._stint)

    async def _prepare(self, header: Header, message: Fields) -> None:
        """Wait for whatever keeps a thread from taking the frame."""
        incoming = self._incoming
        if self._payload is not None:
            await self._channel.payload_into(self._payload[self._filled :], incoming.transfer)
            self._filled = len(self._payload)
        elif message.get("type") not in ("commit", "abort"):
            await incoming.wait_for_turn(0 if message else header.size)

    def _stint(self) -> None:
        incoming, until = self._incoming, time.monotonic() + _STINT_SECONDS
        while self._frame is not None and self._take(*self._frame):
            self._frame = None
            if incoming.must_write:
                incoming.write()
            if incoming.take_acknowledgement():
                self._channel.post(frames.message_frame(store_progress(incoming.transfer)))
            patience = _NEXT_FRAME_SECONDS * incoming.has_slot
            if incoming.ended or time.monotonic() > until or not self._take_next(patience):
                break
        if incoming.is_small:
            return
        if incoming.ended:
            incoming.write_out()
        else:
            incoming.write()

    def _take_next(self, patience: float) -> bool:
        """Whether another frame has come, and the store may go on with it."""
        until = time.monotonic() + patience
        while (frame := self._channel.take_frame()) is None:
            if not self._channel.receive_until(until):
                return False
        header, message = self._frame = frame
        return self._incoming.may_take(0 if message else header.size)

    def _take(self, header: Header, message: Fields) -> bool:
        """False if the rest of its payload has yet to come."""
        incoming, kind = self._incoming, header.kind
        if kind == frames.MESSAGE:
            self._obey(message)
        elif kind == frames.ZEROS:
            incoming.add_zeros(header.size, header.digest)
        elif kind == frames.HELD:
            incoming.add_held(header.size, header.digest)
        elif (payload := self._whole_payload(header.length)) is None:
            return False
        else:
            block = payload if kind == frames.DATA else self._unpacked(payload, header.size)
            incoming.add_block(block, header.size, header.digest)
        return True

    def _obey(self, message: Fields) -> None:
        incoming, kind = self._incoming, message["type"]
        if kind in KINDS:
            incoming.add_entry(parse_entry(message))
        elif kind == "origin":
            path = paths.check_path(paths.from_text(required(message, "path", str)))
            incoming.set_origin(path, count(message, "block"))
        elif kind == "commit":
            incoming.end(count(message, "files"), count(message, "bytes"))
        elif kind == "abort":
            raise aborted(message)
        elif kind != "ping":
            raise unexpected(message, "an entry, 'origin', 'commit' or 'abort'")

    def _whole_payload(self, length: int) -> memoryview | None:
        incoming, channel = self._incoming, self._channel
        if self._payload is None:
            if length < BLOCK_SIZE and (arrived := channel.decoder.take(length)) is not None:
                incoming.transfer.moved += length
                return memoryview(arrived)
            self._payload, patience = incoming.pool.take_block(length), _STINT_SECONDS
            patience *= incoming.has_slot
            self._filled = channel.fill_within(self._payload, patience, incoming.transfer)
        if self._filled < length:
            return None
        payload, self._payload = self._payload, None
        return payload

    def _unpacked(self, payload: memoryview, size: int) -> memoryview:
        pool = self._incoming.pool
        block = pool.take_block(size)
        try:
            compression.decompress_into(payload, block)
        except BaseException:
            pool.give(block)
            raise
        finally:
            pool.give(payload)
        return block

    def close(self) -> None:
        if self._payload is not None:
            self._incoming.pool.give(self._payload)
