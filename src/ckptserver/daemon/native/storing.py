"""The `store` request."""

import re

from ...model import limits
from ...model.errors import Invalid
from ...model.fields import (
    Fields,
    count,
    flag,
    optional,
    optional_count,
    optional_seconds,
    required,
    text_map,
)
from ...model.names import check_label, check_pairs
from ...model.parts import check_storable, read_part
from ...model.tree import KINDS, parse_entry
from ...protocol import compression, frames
from ...protocol.frames import Header
from ...protocol.messages import unexpected
from ...service.pending import StoreResult
from ...service.transfer.incoming import Incoming, StoreRequest
from ...service.transfer.record import STORE, Ended
from .link import Link

_UPLOAD_ID = re.compile(r"[A-Za-z0-9_-]{16,64}")
_ACKNOWLEDGE_EVERY = 4 * limits.BLOCK_SIZE


def parse_request(message: Fields) -> StoreRequest:
    upload = required(message, "upload", str)
    if not _UPLOAD_ID.fullmatch(upload):
        raise Invalid("an upload's id must be 16 to 64 letters, digits, '-' or '_'")
    label, part = check_label(optional(message, "label", str)), read_part(message)
    if part is not None:
        check_storable(part, label)
    return StoreRequest(
        upload=upload,
        run=optional_count(message, "run"),
        label=label,
        part=part,
        meta=check_pairs("metadata", text_map(message, "meta"), limits.MAX_META_BYTES),
        require=check_pairs("requirement", text_map(message, "require"), limits.MAX_PLATFORM_BYTES),
        size=optional_count(message, "size"),
        stored_size=optional_count(message, "stored_size"),
        entries=optional_count(message, "entries"),
        deadline=optional_seconds(message, "deadline"),
        delta=flag(message, "delta"),
        retain=flag(message, "retain"),
    )


async def serve_store(link: Link, message: Fields) -> Fields:
    transfer, request = await link.parse_transfer(STORE, message, parse_request)
    async with link.service.store(transfer, request) as incoming:
        link.side = incoming
        _report_progress(link, incoming)
        committed = await incoming.begin(link.notify) or await _receive(link, incoming)
    summary = committed.summary
    return {
        "job": str(transfer.job),
        "number": committed.number,
        "run": summary.run,
        "label": summary.label,
        "files": summary.files,
        "bytes": summary.bytes,
    }


def _report_progress(link: Link, incoming: Incoming) -> None:
    told = 0

    def news() -> Fields:
        nonlocal told
        told = incoming.written
        progress = {"type": "progress", "written": told, "steps": incoming.transfer.activity}
        return link.queue_notice(incoming.turn) or progress

    def on_written() -> None:
        if link.news is news and incoming.written - told >= _ACKNOWLEDGE_EVERY:
            link.notify()

    link.news, incoming.on_written = news, on_written


async def _receive(link: Link, incoming: Incoming) -> StoreResult:
    channel, lists = link.channel, incoming.held_lists()
    await channel.send_message({"type": "ready", "run": incoming.transfer.run, "held": len(lists)})
    for chunks in lists:
        await link.send_list(chunks)
    while True:
        await incoming.room()
        header = await channel.header()
        if header.kind == frames.ZEROS:
            incoming.add_zeros(header.size, header.digest)
        elif header.kind == frames.HELD:
            await incoming.add_held(header.size, header.digest)
        elif header.kind != frames.MESSAGE:
            await _receive_block(link, incoming, header)
        else:
            message = frames.parse_message(header, await channel.payload(header.length))
            if message["type"] in KINDS:
                incoming.add_entry(parse_entry(message))
            elif message["type"] == "commit":
                return await incoming.commit(count(message, "files"), count(message, "bytes"))
            elif message["type"] == "abort":
                raise Ended("aborted", optional(message, "reason", str))
            elif message["type"] != "ping":
                raise unexpected(message, "an entry, 'commit' or 'abort'")


async def _receive_block(link: Link, incoming: Incoming, header: Header) -> None:
    channel, transfer, pool = link.channel, incoming.transfer, link.service.context.pool
    block = pool.take_block(header.size)
    try:
        if header.kind == frames.ZSTD:
            compression.decompress_into(await channel.payload(header.length, transfer), block)
        else:
            await channel.payload_into(block, transfer)
        frames.check_digest(header, block)
    except BaseException:
        pool.give(block)
        raise
    await incoming.add_data(block, header.digest)
