"""The `copy` request."""

from contextlib import AbstractAsyncContextManager

from attrs import evolve

from ...model.fields import Fields, optional
from ...protocol.frames import expect
from ...protocol.requests import Copy, Store
from ...service.transfer.copying import Door
from ...service.transfer.record import Transfer
from .session import Session, aborted


async def serve_copy(session: Session, message: Fields) -> Fields:
    request, reader, channel = Copy.from_message(message), session.caller, session.channel
    if (credential := optional(message, "source_token", dict)) is not None:
        reader = evolve(reader, identity=await session.also(credential))

    def transfer(store: Store) -> AbstractAsyncContextManager[Transfer]:
        """All parts are listed and cancelled under one id."""
        return session.transfer(store.to_message(upload=request.key, retry=message.get("retry")))

    async def report(item: Fields) -> None:
        while await channel.hears_within(0):
            if (heard := await channel.message())["type"] != "ping":
                raise aborted(expect(heard, "abort"))
        await channel.send_message({"type": "item", "item": item})

    return await session.service.copy(Door(session.caller, reader, transfer, report), request)
