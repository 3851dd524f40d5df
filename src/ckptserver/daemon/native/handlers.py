"""The handler of each kind of request."""

import os
from collections.abc import Sequence
from functools import cache, partial

from ...model.blocks import BLOCK_SIZE
from ...model.errors import failure
from ...model.fields import Fields
from ...protocol import frames
from ...protocol.requests import Cancel, Probe, Request, Transfers
from .copying import serve_copy
from .restoring import serve_restore
from .session import Handler, Session
from .storing import serve_store


async def _send_items(session: Session, steps: Sequence[Fields | int | None]) -> None:
    session.steps += len(steps)
    items = ({"type": "item", "item": step} for step in steps if isinstance(step, dict))
    await session.channel.send(b"".join(map(frames.message_frame, items)))


async def _serve_call(kind: type[Request], session: Session, message: Fields) -> Fields:
    request = kind.from_message(message)
    return await session.service.call(session.caller, request, partial(_send_items, session))


async def _serve_transfers(session: Session, message: Fields) -> Fields:
    oversight = session.service.transfers.oversight
    await _send_items(session, oversight.views(session.caller, Transfers.from_message(message)))
    return {}


async def _serve_cancel(session: Session, message: Fields) -> Fields:
    oversight = session.service.transfers.oversight
    await _send_items(session, await oversight.cancel(session.caller, Cancel.from_message(message)))
    return {}


@cache
def _block_frame() -> bytes:
    return frames.data_frame(os.urandom(BLOCK_SIZE))


async def _serve_probe(session: Session, message: Fields) -> Fields:
    """Blocks that cross the link, and touch neither the disk nor the record."""
    request, channel = Probe.from_message(message), session.channel
    for _ in range(request.up or 0):
        if (header := await channel.header()).kind != frames.DATA:
            raise failure("protocol", "a probe takes only DATA frames")
        frames.check_digest(header, await channel.payload(header.length))
    for _ in range(request.down or 0):
        await channel.send(_block_frame())
    return {}


HANDLERS: dict[str, Handler] = {
    **{each.kind: partial(_serve_call, each) for each in Request.__subclasses__()},
    "store": serve_store,
    "restore": serve_restore,
    "copy": serve_copy,
    "probe": _serve_probe,
    "transfers": _serve_transfers,
    "cancel": _serve_cancel,
    "token": lambda session, _: session.issue_token(),
}
