"""The order in which a part tries the servers. Each rank works it out alone, from any list."""

from ...model.blocks import digest_of
from ..config import Endpoint


def meeting_order(endpoints: list[Endpoint], job: str) -> list[Endpoint]:
    """The same for every rank. The first server that answers is where their parts meet."""
    _, _, name = job.partition("/")
    # One rank may write the owner and another not, unless the name has a slash of its own.
    job = name if name and "/" not in name else job
    return sorted(
        dict.fromkeys(endpoints),
        key=lambda each: digest_of(ascii((job, each.host, each.port)).encode()),
    )


def spread_order(meeting: list[Endpoint], rank: int) -> list[Endpoint]:
    """Ranks take the servers in turn, and those of a server that is down take the rest in turn."""
    left, order = [*meeting], []
    while left:
        rank, index = divmod(rank, len(left))
        order.append(left.pop(index))
    return order
