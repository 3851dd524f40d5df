"""The four views of a site. Every bar has its figure in text beside it, or in a table."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import groupby

from ....client.doctor import describe_suspect
from ....client.results import JobInfo
from ....config.units import format_size, format_time
from ....model.fields import Fields
from ....model.names import plural
from .gather import SiteFacts
from .markup import Content, Html, percent, tag
from .parts import axis, card, legend, moment, sign, table
from .verdicts import CHECK, DONE, RISK, SAFE, Level

_NONE, _UNKNOWN = "No checkpoint", "Not known"
_AGES = {
    "Over a week": math.inf,
    "1 to 7 days": 7 * 86400,
    "6 to 24 hours": 86400,
    "1 to 6 hours": 6 * 3600,
    "15 to 60 min": 3600,
    "Under 15 min": 900,
}
_MOST_OWNERS = 8
_MOST_SUSPECTS = 2


def _bar(name: str, parts: Iterable[tuple[str, float]], whole: float, figure: Content) -> Html:
    fills = (tag(f"i.{style}", style=f"width:{percent(n, whole)}") for style, n in parts if n)
    drawn = tag("span.bar", fills, aria_hidden="true")
    return tag("li", tag("span.name", name), drawn, tag("span.figure", figure))


def _age(job: JobInfo, now: float) -> str:
    if job.saved is None:
        return _NONE if job.newest is None else _UNKNOWN
    return next(name for name, limit in reversed(_AGES.items()) if now - job.saved < limit)


def _worst_share(counts: Counter[Level]) -> str | None:
    level = RISK if counts[RISK] else CHECK
    return f" ({counts[level]:,} {level.title.lower()})" if counts[level] else None


def ages(facts: SiteFacts) -> Html:
    counts = {name: Counter[Level]() for name in (_NONE, _UNKNOWN, *_AGES)}
    for verdict, job in facts.jobs:
        if verdict.kind.level != DONE:
            counts[_age(job, facts.status["time"])][verdict.kind.level] += 1
    levels, most = (RISK, CHECK, SAFE), max(each.total() for each in counts.values())
    rows = (
        _bar(
            name,
            ((f"fill.{level.style}", each[level]) for level in levels),
            most,
            (
                tag("b", f"{each.total():,}"),
                tag("small", _worst_share(each)),
            ),
        )
        for name, each in counts.items()
        if each or name != _UNKNOWN
    )
    key = legend(*((f"fill.{level.style}", level.title.lower()) for level in levels))
    unfinished = sum(each.total() for each in counts.values())
    content = (tag("ul.bars", rows), key) if unfinished else None
    return card("Age of the last checkpoint", content, note=plural(unfinished, "unfinished job"))


def space(facts: SiteFacts) -> Html:
    owners = sorted(facts.owners, key=lambda each: -each["bytes"])
    used, free = sum(each["bytes"] for each in owners), facts.status["free_bytes"]
    rows = []
    for each in owners[:_MOST_OWNERS]:
        share = f" ({each['bytes'] / each['quota']:.0%} of quota)" if each["quota"] else ""
        figure = tag("b", format_size(each["bytes"])), tag("small", share)
        rows.append(_bar(each["owner"], [("fill", each["bytes"])], owners[0]["bytes"], figure))
    everyone = table(
        ("Owner", ">Jobs", ">Size", ">Quota"),
        (
            (
                o["owner"],
                f"{o['jobs']:,}",
                format_size(o["bytes"]),
                format_size(o["quota"]) if o["quota"] else None,
            )
            for o in owners
        ),
    )
    more = tag("details", tag("summary", f"All {len(owners):,} owners"), everyone)
    note = f"{format_size(used)} in all; the server's own disk has {format_size(free)} free"
    return card(
        "Space by owner", tag("ul.bars", rows), more if owners[_MOST_OWNERS:] else None, note=note
    )


def failures(facts: SiteFacts) -> Html:
    found = [server.diagnosis for server in facts.servers if server.diagnosis]
    title = "Failures over time"
    if not found:
        return card(title, note="Not known, since no server's log could be read")
    causes = sum((Counter(each["causes"]) for each in found), Counter[str]())
    transfers = plural(sum(each["transfers"] for each in found), "transfer")
    reached = [each.get("since", facts.since) for each in found]
    since = max(reached)
    note = f"{causes.total():,} of {transfers} failed in the last {format_time(since)}"
    if min(reached) < facts.since:
        note += f"; a busy server's log was read only {format_time(min(reached))} back"
    named = tag(
        "ul.chips", (tag("li", f"{name}: ", tag("b", f"{n:,}")) for name, n in causes.most_common())
    )
    if not all("periods" in each for each in found):
        return card(title, named, tag("p.quiet", "An older server does not say when."), note=note)
    failed, total, period = Counter[int](), Counter[int](), found[0]["period"]
    for each in (each for server in found for each in server["periods"]):
        failed[each["time"]] += each["failed"]
        total[each["time"]] += each["transfers"]
    now = facts.status["time"]
    first = int(max(now - since, 0) // period * period)
    times, peak = range(first, int(now) + 1, period), max(failed.values(), default=0)
    columns = (
        tag(
            "span",
            tag("i.fill.risk", style=f"height:{percent(failed[at], peak)}") if failed[at] else None,
            title=f"{moment(at)}: {failed[at]:,} of {total[at]:,} failed",
        )
        for at in times
    )
    scale = f"Failed transfers in each {format_time(period)}; the most is {peak:,}"
    rows = ((moment(at), f"{failed[at]:,}", f"{total[at]:,}") for at in sorted(+failed))
    chart = (
        tag(
            "div.columns",
            tag("small", f"{peak:,} in {format_time(period)}"),
            columns,
            role="img",
            aria_label=scale,
        ),
        axis(first, times[-1] + period),
        named,
        tag(
            "details", tag("summary", "As a table"), table(("From", ">Failed", ">Transfers"), rows)
        ),
    )
    return card(title, chart if peak else None, note=note)


def suspects(facts: SiteFacts) -> Html:
    found = [
        _suspect([*alike], f" (at {server.name})" * (len(facts.servers) > 1))
        for server in facts.servers
        # Traits that always go together have the same evidence.
        for _, alike in groupby(server.diagnosis.get("suspects", ()), _evidence)
    ]
    known = any(server.diagnosis for server in facts.servers)
    nothing = tag("p", "Nothing stands out." if known else "Not known.")
    more = tag("details", tag("summary", "More suspects"), found[_MOST_SUSPECTS:])
    shown = found[:_MOST_SUSPECTS] or nothing, more if found[_MOST_SUSPECTS:] else None
    return card("Suspects", shown, note="What failed transfers share, and others lack")


def _evidence(suspect: Fields) -> str:
    return describe_suspect(suspect).rpartition(": ")[2]


def _suspect(traits: list[Fields], where: str) -> Html:
    name, first = ", ".join(f"{each['kind']} {each['value']}" for each in traits), traits[0]
    rates = {
        "These": first["failed"] / first["transfers"],
        "The others": first["others_failed"] / max(first["others"], 1),
    }
    bars = (
        _bar(who, [("fill.risk", rate)], 1, f"{rate:.1%} failed") for who, rate in rates.items()
    )
    title = tag("h3", sign(CHECK), tag("span.name", name + where))
    return tag("article", title, tag("p", f"{_evidence(first)}."), tag("ul.bars", bars))
