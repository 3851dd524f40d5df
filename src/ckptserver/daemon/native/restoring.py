"""The `restore` request, and the reads that follow it."""

from collections.abc import Iterator

import trio

from ...model import limits, paths
from ...model.errors import failure
from ...model.fields import (
    Fields,
    count,
    flag,
    optional,
    optional_count,
    optional_seconds,
    required,
)
from ...model.names import check_label
from ...model.parts import read_part
from ...protocol import compression, frames
from ...protocol.messages import unexpected
from ...service.reporting.views import checkpoint_view
from ...service.transfer.outgoing import Outgoing, Range, RestoreRequest, Span
from ...service.transfer.record import RESTORE, Ended
from .link import Link, no_news
from .spans import SpanSender

# A frame, the file bytes that it stands for, and the bytes of its payload.
_Framed = tuple[bytes, int, int]


def parse_request(message: Fields) -> RestoreRequest:
    return RestoreRequest(
        number=optional_count(message, "number"),
        label=check_label(optional(message, "label", str)),
        part=read_part(message),
        run=optional_count(message, "run"),
        deadline=optional_seconds(message, "deadline"),
    )


async def serve_restore(link: Link, message: Fields) -> Fields:
    transfer, request = await link.parse_transfer(RESTORE, message, parse_request)
    async with link.service.restore(transfer, request) as outgoing:
        link.side = outgoing
        opened = await outgoing.open()
        await link.channel.send_message(
            {
                "type": "opened",
                "checkpoint": checkpoint_view(opened.state, opened.number, opened.summary),
                "upload": opened.summary.upload,
                "entries_digest": opened.summary.entries_digest,
                "finished": opened.state.record.finished is not None,
                "warnings": opened.warnings,
            }
        )
        await link.send_list(outgoing.manifest())
        try:
            await _serve_reads(link, outgoing)
        except (Ended, trio.Cancelled):
            if transfer.outcome is None:
                transfer.moved = max(transfer.moved - link.channel.undelivered(), 0)
            raise
    return {}


async def _serve_reads(link: Link, outgoing: Outgoing) -> None:
    bulk = link.service.context.bulk
    while True:
        link.news = None  # a client that holds a checkpoint open may not be listening
        message = await link.channel.message()
        link.news = lambda: link.queue_notice(outgoing.turn) or no_news()
        kind = message["type"]
        if kind == "read":
            await _send_ranges(link, outgoing, _ranges(message), flag(message, "compress"))
        elif kind == "confirm":
            return await outgoing.confirm()
        elif kind == "suspect":
            path = paths.from_text(required(message, "path", str))
            in_transit = failure("bad-digest", "a block was altered on its way; check the network")
            await bulk.run(outgoing.examine, Range(path, count(message, "offset"), 1), in_transit)
        elif kind == "abort":
            cause = "incompatible" if message.get("code") == "incompatible" else "aborted"
            raise Ended(cause, optional(message, "reason", str))
        elif kind != "ping":
            raise unexpected(message, "'read', 'suspect', 'confirm' or 'abort'")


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


async def _send_ranges(link: Link, outgoing: Outgoing, ranges: list[Range], pack: bool) -> None:
    channel, transfer, bulk = link.channel, outgoing.transfer, link.service.context.bulk
    turn = outgoing.enter_queue()
    if turn.queued:
        link.notify()
        await turn.wait()
    pieces = _framed(outgoing.pieces(ranges, spans=not pack), pack)
    # A span weighs enough to end its batch, since its descriptor lasts only until the next piece.
    async for batch in bulk.batches(pieces, _weight, limits.BLOCK_SIZE):
        if framed := [piece for piece in batch if not isinstance(piece, Span)]:
            transfer.settled += sum(size for _, size, _ in framed)
            transfer.moved += sum(length for _, _, length in framed)
            await channel.send(b"".join(frame for frame, _, _ in framed))
        if isinstance(span := batch[-1], Span):
            await SpanSender(link, transfer, span).send(turn)
        await turn.wait()


def _weight(piece: _Framed | Span) -> int:
    return limits.BLOCK_SIZE if isinstance(piece, Span) else piece[1]


def _framed(pieces: Iterator[bytes | Span], pack: bool) -> Iterator[_Framed | Span]:
    for piece in pieces:
        if isinstance(piece, Span):
            yield piece
            continue
        packed = compression.compress(piece) if pack else None
        kind, payload = (frames.DATA, piece) if packed is None else (frames.ZSTD, packed)
        header = frames.pack_header(kind, len(payload), len(piece), frames.NO_DIGEST)
        yield header + payload, len(piece), len(payload)
