"""Transfers whose client is doing something else, as when a job's ranks wait at a barrier.

Between two frames a transfer needs neither a buffer nor a slot. If it kept them, the ranks that
wait for the others would keep those very ranks out.
"""

from collections import Counter
from collections.abc import Awaitable, Callable

from ...model.errors import failure
from ...model.fields import Fields
from ...model.names import Job
from ...protocol import frames
from ...protocol.frames import Header
from ...service.active import ActiveTransfers
from ...service.transfer.record import Transfer
from ..channel import Channel

Rest = Callable[[bool], Awaitable[None]]
"""Gives up a transfer's buffers, and if told so its open files too."""

# Closing a file takes an fsync, so a few idle transfers are spared that.
_MOST_WITH_OPEN_FILES = 32


class IdleTransfers:
    def __init__(self, transfers: ActiveTransfers, connections: int, descriptors: int) -> None:
        self._transfers = transfers
        # Each keeps its socket and one folder open. A quarter is left for everyone else.
        self.limit = min(connections, descriptors // 2) * 3 // 4
        self._most_with_open_files = min(_MOST_WITH_OPEN_FILES, descriptors // 128)
        self._count = 0
        self._by_job: Counter[Job] = Counter()

    def check_room(self, job: Job) -> None:
        """Trying again would not help, since the job's other ranks may be waiting for this one."""
        if self._count >= self.limit and job in self._by_job:
            raise failure(
                "limit",
                f"the server is at its limit of {self.limit} uploads and checkpoints that are held "
                f"open, and {job} holds {self._by_job[job]}; list more servers of the fleet, or "
                "have the admin raise --max-connections and the limit of open files",
            )

    async def next_frame(
        self, channel: Channel, transfer: Transfer, rest: Rest | None = None
    ) -> tuple[Header, Fields]:
        """The next frame that is no ping. Only a message comes with its payload read.

        Afterwards the transfer must wait for its turn before it moves any data.
        """
        patience = self._transfers.patience(transfer)
        while channel.has_header or (patience and await channel.hears_within(patience)):
            if frame := await _unless_ping(channel):
                return frame
        self._count += 1
        self._by_job[job := transfer.job] += 1
        try:
            if rest is not None:
                await rest(self._count > self._most_with_open_files)
            self._transfers.rest(transfer)
            while True:
                if patience:
                    channel.stop_reading_ahead()
                if frame := await _unless_ping(channel):
                    return frame
        finally:
            self._count -= 1
            self._by_job[job] -= 1
            if not self._by_job[job]:
                del self._by_job[job]


async def _unless_ping(channel: Channel) -> tuple[Header, Fields] | None:
    header = await channel.header()
    if header.kind != frames.MESSAGE:
        return header, {}
    message = frames.parse_message(header, await channel.payload(header.length))
    return None if message["type"] == "ping" else (header, message)
