"""What a request's handler has of its connection."""

from collections.abc import Callable
from typing import TypeVar

from attrs import define

from ...model.errors import CheckpointError
from ...model.fields import Fields, required
from ...model.limits import BLOCK_SIZE
from ...model.names import Job, parse_job
from ...protocol import frames
from ...service.access import Caller
from ...service.admission import Turn
from ...service.coordinator import Service
from ...service.threads import Batches
from ...service.transfer.incoming import Incoming
from ...service.transfer.outgoing import Outgoing
from ...service.transfer.record import Transfer
from ..channel import Channel

T = TypeVar("T")


def no_news() -> Fields:
    return {"type": "progress"}


@define(eq=False)
class Link:
    service: Service
    channel: Channel
    caller: Caller
    on_peer_gone: Callable[[], None]
    check_token: Callable[[], None] = lambda: None
    news: Callable[[], Fields | None] | None = None
    """Set while a request is being served: the notice that tells how it stands."""
    side: Incoming | Outgoing | None = None
    """The transfer that is being served."""

    def notify(self) -> None:
        """Send a notice, if one is due and the socket has room."""
        notice = self.news and self.news()
        if notice and not self.channel.post(frames.message_frame(notice)):
            self.on_peer_gone()

    def job(self, message: Fields) -> Job:
        return parse_job(required(message, "job", str), self.caller.identity.owner)

    def transfer(self, direction: str, message: Fields) -> Transfer:
        """Never raises, so that even a request with a bad name can be put on record."""
        owner = self.caller.identity.owner or "-"
        try:
            job = parse_job(required(message, "job", str), owner)
        except CheckpointError:
            job = Job(owner, str(message.get("job"))[:200].encode(errors="replace").decode())
        retry = message.get("retry") is True
        return Transfer(direction, job, self.caller, lambda: self.channel.blocked, retry=retry)

    async def parse_transfer(
        self, direction: str, message: Fields, parse: Callable[[Fields], T]
    ) -> tuple[Transfer, T]:
        transfer = self.transfer(direction, message)
        try:
            self.check_token()
            self.job(message)
            return transfer, parse(message)
        except CheckpointError as error:
            await self.service.record_refusal(transfer, error)
            raise

    def queue_notice(self, turn: Turn | None) -> Fields | None:
        if turn is None or not turn.queued:
            return None
        served = self.service.context.admission[turn.transfer.direction].moved
        place = {"position": turn.position(), "served": served}
        return {"type": "queued", **place, "run": turn.transfer.run}

    async def send_list(self, chunks: Batches[bytes]) -> None:
        """Manifest lines, in DATA frames up to an `end`."""
        async for batch in chunks:
            content = b"".join(batch)
            for start in range(0, len(content), BLOCK_SIZE):
                await self.channel.send(frames.data_frame(content[start : start + BLOCK_SIZE]))
        await self.channel.send_message({"type": "end"})
