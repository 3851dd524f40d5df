"""What is wrong with a server or a quota, and so threatens the next checkpoints of any job."""

from collections.abc import Iterator
from typing import NamedTuple

from ....model.fields import Fields
from .markup import Content, tag
from .verdicts import CHECK, RISK, Level

_MAY_FAIL, _LOOK = "New checkpoints may fail", "The server needs a look"
_NEARLY_FULL = 0.9
_MOST_OWNERS = 5
_MOST_SHOWN = 3


class Hazard(NamedTuple):
    level: Level
    headline: str
    text: str


def of_server(name: str, status: Fields, diagnosis: Fields) -> Iterator[Hazard]:
    for each in status.get("troubles", ()):
        yield Hazard(RISK, _MAY_FAIL, f"{name}: {each['detail']}.")
    if diagnosis.get("room_bytes") == 0:
        yield Hazard(RISK, _MAY_FAIL, f"{name} has no room for another checkpoint.")


def unknown(text: str) -> Hazard:
    return Hazard(CHECK, _LOOK, text)


def of_quotas(owners: list[Fields]) -> Iterator[Hazard]:
    full = [o["owner"] for o in owners if o["quota"] and o["bytes"] > _NEARLY_FULL * o["quota"]]
    if full:
        more = len(full) - _MOST_OWNERS
        names = ", ".join(full[:_MOST_OWNERS]) + f" and {more:,} more" * (more > 0)
        yield Hazard(CHECK, _MAY_FAIL, f"Near or over the quota: {names}.")


def listed(hazards: list[Hazard]) -> Content:
    said = [tag("p", tag("b", each.text)) for each in hazards]
    rest = said[_MOST_SHOWN:]
    more = tag("details", tag("summary", f"{len(rest):,} more"), rest) if rest else None
    return said[:_MOST_SHOWN], more
