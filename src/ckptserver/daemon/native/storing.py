"""The `store` request: frames in, and the answer out."""

from functools import partial

from ...model import paths
from ...model.fields import Fields, count, required
from ...model.tree import KINDS, parse_entry
from ...protocol import compression, frames
from ...protocol.frames import Header, unexpected
from ...protocol.requests import Store
from ...service.transfer.incoming import Incoming
from ...service.transfer.record import Transfer
from ..channel import Channel
from .session import Session, aborted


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
    while True:
        await incoming.room()
        header, message = await session.idle.next_frame(channel, transfer, incoming.rest)
        if message.get("type") == "commit":
            incoming.end(count(message, "files"), count(message, "bytes"))
            return await incoming.write_out()
        if message.get("type") == "abort":
            raise aborted(message)
        await incoming.wait_for_turn()
        if header.kind == frames.ZEROS:
            incoming.add_zeros(header.size, header.digest)
        elif header.kind == frames.HELD:
            await incoming.add_held(header.size, header.digest)
        elif header.kind != frames.MESSAGE:
            fill = partial(_fill, channel, header, transfer)
            await incoming.add_data(header.size, fill, header.digest)
        elif message["type"] in KINDS:
            incoming.add_entry(parse_entry(message))
        elif message["type"] == "origin":
            path = paths.check_path(paths.from_text(required(message, "path", str)))
            incoming.set_origin(path, count(message, "block"))
        else:
            raise unexpected(message, "an entry, 'origin', 'commit' or 'abort'")


async def _fill(channel: Channel, header: Header, transfer: Transfer, block: memoryview) -> int:
    if header.kind == frames.ZSTD:
        compression.decompress_into(await channel.payload(header.length, transfer), block)
    else:
        await channel.payload_into(block, transfer)
    return len(block)
