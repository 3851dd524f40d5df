"""The `store` request: frames in, and the answer out."""

import time
from functools import partial

from ...model import paths
from ...model.blocks import BLOCK_SIZE
from ...model.fields import Fields, count, required
from ...model.tree import KINDS, parse_entry
from ...protocol import compression, frames
from ...protocol.frames import Header, unexpected
from ...protocol.requests import Store
from ...service.transfer.incoming import Incoming
from ..channel import Channel
from .session import Session, aborted

# After this the thread is given back, so that a cancellation takes effect.
_STINT_SECONDS = 0.05
_NEXT_FRAME_SECONDS = 0.005


async def serve_store(session: Session, message: Fields) -> Fields:
    async with session.transfer(message) as transfer:
        request, receive = Store.from_message(message), partial(_receive, session)
        number, summary, warnings, _ = await session.service.store(transfer, request, receive)
    return {
        "job": str(transfer.job),
        "number": number,
        "run": summary.run,
        "label": summary.label,
        "files": summary.files,
        "bytes": summary.bytes,
        **({"warnings": warnings} if warnings else {}),
    }


async def _receive(session: Session, incoming: Incoming) -> None:
    channel, transfer, lists = session.channel, incoming.transfer, incoming.held_lists()
    session.idle.check_room(transfer.job)
    ready = {"type": "ready", "run": transfer.run, "held": len(lists)}
    await channel.send_message(ready | {"previous": True} if incoming.has_base else ready)
    for chunks in lists:
        await channel.send_list(chunks)
    receiver = _Receiver(channel, incoming)
    try:
        while not incoming.ended:
            if receiver.frame is None:
                await incoming.room()
                receiver.frame = await session.idle.next_frame(channel, transfer, incoming.rest)
            await receiver.prepare()
            await incoming.run_stint(receiver.stint)
    finally:
        receiver.close()


class _Receiver:
    """Turns frames into entries and blocks on a thread, for as long as they keep coming.

    Whatever takes longer, such as a turn or a slow peer, is waited for on the event loop.
    """

    def __init__(self, channel: Channel, incoming: Incoming) -> None:
        self._channel = channel
        self._incoming = incoming
        self.frame: tuple[Header, Fields] | None = None
        """One that has been begun."""
        self._payload: memoryview | None = None
        self._filled = 0

    async def prepare(self) -> None:
        """Wait for whatever keeps a thread from taking the frame."""
        assert self.frame is not None
        (header, message), incoming = self.frame, self._incoming
        if self._payload is not None:
            await self._channel.payload_into(self._payload[self._filled :], incoming.transfer)
            self._filled = len(self._payload)
        elif message.get("type") not in ("commit", "abort"):
            await incoming.wait_for_turn(0 if message else header.size)

    def stint(self) -> None:
        incoming, until = self._incoming, time.monotonic() + _STINT_SECONDS
        while self.frame is not None and self._take(*self.frame):
            self.frame = None
            if incoming.ended:
                break
            if incoming.must_write:
                incoming.write()
            if time.monotonic() < until:
                self.frame = self._next_frame()
                if self.frame and not incoming.may_take(0 if self.frame[1] else self.frame[0].size):
                    break
        if not incoming.is_small:
            incoming.write_out() if incoming.ended else incoming.write()

    def _next_frame(self) -> tuple[Header, Fields] | None:
        channel = self._channel
        while (frame := channel.take_frame()) is None:
            if not channel.receive_within(_NEXT_FRAME_SECONDS * self._incoming.has_slot):
                break
        return frame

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
