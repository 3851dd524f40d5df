"""The `restore` request, and the reads that follow it."""

from collections.abc import Iterator

import trio

from ...model import limits, paths
from ...model.blocks import BLOCK_SIZE
from ...model.errors import failure
from ...model.fields import Fields, count, flag, required
from ...protocol import compression, frames
from ...protocol.frames import unexpected
from ...protocol.requests import Restore
from ...service.reporting.views import checkpoint_view
from ...service.transfer.outgoing import Outgoing, Range, Span
from ...service.transfer.record import Ended
from ..channel import Channel
from .session import Session, aborted
from .spans import SpanSender

# A frame, the file bytes that it stands for, and the bytes of its payload.
_Framed = tuple[bytes, int, int]


async def serve_restore(session: Session, message: Fields) -> Fields:
    async with (
        session.transfer(message) as transfer,
        session.service.restore(transfer, request := Restore.from_message(message)) as outgoing,
    ):
        session.idle.check_room(transfer.job)
        chosen = frozenset(map(paths.from_text, request.paths))
        await _describe(session.channel, outgoing, chosen)
        try:
            await _serve_reads(session, outgoing, chosen)
        except (Ended, trio.Cancelled):
            if transfer.outcome is None:
                transfer.moved = max(transfer.moved - session.channel.undelivered(), 0)
            raise
    return {}


async def _describe(channel: Channel, outgoing: Outgoing, chosen: frozenset[bytes]) -> None:
    (number, state, warnings), summary = outgoing.grant, outgoing.summary
    await channel.send_message(
        {
            "type": "opened",
            "checkpoint": checkpoint_view(state, number or 0, summary),
            "upload": summary.upload,
            "entries_digest": summary.entries_digest,
            "finished": state.record.finished is not None,
            "warnings": warnings,
            **({"partial": True} if chosen else {}),
        }
    )
    await channel.send_list(outgoing.manifest(chosen))


async def _serve_reads(session: Session, outgoing: Outgoing, chosen: frozenset[bytes]) -> None:
    channel, lane = session.channel, outgoing.lane
    while True:
        session.client_waits = False  # it may hold a checkpoint open and not be listening
        header, message = await session.idle.next_frame(channel, outgoing.transfer)
        session.client_waits = True
        frames.check_is_message(header)
        kind = message["type"]
        if kind == "read":
            await _send_ranges(channel, outgoing, _ranges(message), flag(message, "compress"))
        elif kind == "part":
            await lane.run(outgoing.open_part, count(message, "part"))
            if flag(message, "describe"):
                await _describe(channel, outgoing, chosen)
        elif kind == "confirm":
            return outgoing.confirm()
        elif kind == "suspect":
            path = paths.from_text(required(message, "path", str))
            in_transit = failure("bad-digest", "a block was altered on its way; check the network")
            await lane.run(outgoing.examine, Range(path, count(message, "offset"), 1), in_transit)
        elif kind == "abort":
            raise aborted(message)
        else:
            raise unexpected(message, "'read', 'part', 'suspect', 'confirm' or 'abort'")


def _ranges(message: Fields) -> list[Range]:
    items = required(message, "ranges", list)
    if len(items) > limits.MAX_READ_RANGES:
        raise failure("limit", f"a read has {len(items)} ranges, limit {limits.MAX_READ_RANGES}")
    ranges = []
    for item in items:
        match item:
            case [str(path), int(offset), int(length)] if (
                0 <= offset < offset + length <= limits.MAX_SIZE
            ):
                ranges.append(Range(paths.from_text(path), offset, length))
            case _:
                raise failure("protocol", "a range must be [path, offset, length above 0]")
    return ranges


async def _send_ranges(
    channel: Channel, outgoing: Outgoing, ranges: list[Range], pack: bool
) -> None:
    await outgoing.wait_for_turn()
    transfer, lane = outgoing.transfer, outgoing.lane
    pieces = _framed(outgoing.pieces(ranges, spans=not pack), pack)
    # A span weighs enough to end its batch, since its descriptor lasts only until the next piece.
    async for batch in lane.batches(pieces, _weight, BLOCK_SIZE):
        if framed := [piece for piece in batch if not isinstance(piece, Span)]:
            transfer.settled += sum(size for _, size, _ in framed)
            transfer.moved += sum(length for _, _, length in framed)
            await channel.send(b"".join(frame for frame, _, _ in framed))
        if isinstance(span := batch[-1], Span):
            await SpanSender(channel, outgoing, span).send()
        await outgoing.wait_for_turn()


def _weight(piece: _Framed | Span) -> int:
    return BLOCK_SIZE if isinstance(piece, Span) else piece[1]


def _framed(pieces: Iterator[bytes | Span], pack: bool) -> Iterator[_Framed | Span]:
    for piece in pieces:
        if isinstance(piece, Span):
            yield piece
            continue
        packed = compression.compress(piece) if pack else None
        kind, payload = (frames.DATA, piece) if packed is None else (frames.ZSTD, packed)
        header = frames.pack_header(kind, len(payload), len(piece), frames.NO_DIGEST)
        yield header + payload, len(piece), len(payload)
