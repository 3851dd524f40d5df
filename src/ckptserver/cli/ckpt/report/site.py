"""The page of all the jobs that the caller may see."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from ....client.results import JobInfo
from ....config.units import format_size, format_time
from ....model.names import plural
from ..listing import format_age
from . import charts
from .gather import SiteFacts
from .markup import Content, Html, tag
from .parts import Page, banner, card, command, page, sign, table
from .timeline import timeline
from .verdicts import CHECK, DONE, LEVELS, RISK, SAFE, Level, Verdict

_RUNS_DRAWN = 3
_MOST_PROBLEMS = 3
_MOST_ROWS = 5000
_MOST_ROWS_OPEN = 8
_NEARLY_FULL = 0.9


def site_page(facts: SiteFacts) -> Page:
    counts = Counter(verdict.kind.level for verdict, _ in facts.jobs)
    problems = sorted(_server_problems(facts))
    level, headline = _headline(counts, problems)
    tiles = (
        tag(f"div.{each.style}", tag("dt", sign(each), each.title), tag("dd", f"{counts[each]:,}"))
        for each in LEVELS
    )
    worst = [_worst(facts, *pair) for pair in facts.jobs if pair[1].job in facts.runs]
    more = counts[RISK] + counts[CHECK] - len(worst)
    rest = tag("p", tag("a", f"{more:,} more to look at", href="#jobs")) if more else None
    return page(
        "All jobs" if facts.status["admin"] else f"Jobs of {facts.status['owner']}",
        headline,
        facts.status,
        [server.name for server in facts.servers],
        banner(level, headline, _summary(facts), _problems([text for _, text in problems])),
        tag("dl.tiles", tiles),
        card("Worst first", worst, rest) if worst else None,
        tag(
            "div.pair",
            charts.ages(facts),
            charts.space(facts),
            charts.failures(facts),
            charts.suspects(facts),
        ),
        tag("section.card", tag("h2", "Every job"), _groups(facts), id="jobs") if counts else None,
    )


def _headline(counts: Counter[Level], problems: list[tuple[Level, str]]) -> tuple[Level, str]:
    total, levels = plural(counts.total(), "job"), {level for level, _ in problems}
    if risky := counts[RISK]:
        return RISK, f"{risky:,} of {total} {'is' if risky == 1 else 'are'} at risk"
    if RISK in levels:
        return RISK, "New checkpoints may fail"
    if doubtful := counts[CHECK]:
        return CHECK, f"{doubtful:,} of {total} {'needs' if doubtful == 1 else 'need'} a look"
    if levels:
        return CHECK, "The server needs a look"
    if not counts:
        return DONE, "There is no job to show"
    return SAFE, "Every unfinished job has a good checkpoint" if counts[
        SAFE
    ] else "Every job has finished"


def _summary(facts: SiteFacts) -> Iterator[Html]:
    kinds = Counter(verdict.kind for verdict, _ in facts.jobs if verdict.kind.level <= CHECK)
    if kinds:
        links = (
            tag("li", tag("a", f"{kind.title}: ", tag("b", f"{n:,}"), href=f"#{_id(kind.title)}"))
            for kind, n in kinds.items()
        )
        yield tag("ul.chips", links)
    if facts.filters:
        given = (f"--{name.replace('_', '-')} {_typed(v)}" for name, v in facts.filters.items())
        yield tag("p", "Only the jobs of ", tag("code", f"ckpt ls {' '.join(given)}"), " count.")


def _problems(texts: list[str]) -> Content:
    said = [tag("p", tag("b", text)) for text in texts]
    rest = said[_MOST_PROBLEMS:]
    more = tag("details", tag("summary", f"{len(rest):,} more"), rest) if rest else None
    return said[:_MOST_PROBLEMS], more


def _typed(value: str | float | list[str]) -> str:
    if isinstance(value, list):
        return ",".join(value)
    return value if isinstance(value, str) else format_time(value)


def _id(title: str) -> str:
    return "-".join(title.lower().replace(",", "").split())


def _server_problems(facts: SiteFacts) -> Iterator[tuple[Level, str]]:
    for name, status, diagnosis, error in facts.servers:
        if error:
            yield CHECK, f"The health and the failures of {name} are missing: {error}."
            continue
        if status["store"] != facts.status["store"]:
            yield (
                CHECK,
                f"{name} has other jobs than the server that answered, and they are missing.",
            )
        yield from ((RISK, f"{name}: {each['detail']}.") for each in status.get("troubles", ()))
        if not diagnosis["room_bytes"]:
            yield RISK, f"{name} has no room for another checkpoint."
    full = [
        o["owner"] for o in facts.owners if o["quota"] and o["bytes"] > _NEARLY_FULL * o["quota"]
    ]
    if full:
        others = f" and {len(full) - 5:,} more" * (len(full) > 5)
        yield CHECK, f"Near or over the quota: {', '.join(full[:5])}{others}."


def _worst(facts: SiteFacts, verdict: Verdict, job: JobInfo) -> Html:
    title = tag("h3", sign(verdict.kind.level), tag("span.name", job.job))
    return tag(
        "article",
        title,
        tag("p", tag("b", f"{verdict.kind.title}. "), verdict.why),
        timeline(facts.runs[job.job], job, facts.status["time"], _RUNS_DRAWN),
        command(verdict.advice(job.job)),
    )


def _groups(facts: SiteFacts) -> Iterator[Html]:
    columns, now = ("Job", "Why", "Host", ">Last checkpoint", ">Size"), facts.status["time"]
    for kind, alike in groupby(facts.jobs, lambda pair: pair[0].kind):
        jobs = [*alike]
        count = tag("span.count", plural(len(jobs), "job"))
        beyond = len(jobs) - _MOST_ROWS
        cut = f"{beyond:,} more are left out; choose fewer with --owner or --match."
        is_open = len(jobs) <= _MOST_ROWS_OPEN and (kind.level == RISK or len(facts.jobs) <= 20)
        yield tag(
            "details",
            tag("summary", sign(kind.level), tag("span.name", kind.title), count),
            # A link to what is inside opens the group.
            tag(
                "div",
                table(columns, (_row(*p, now) for p in jobs[:_MOST_ROWS]), ".jobs"),
                id=_id(kind.title),
            ),
            tag("p.quiet", cut) if beyond > 0 else None,
            open="" if is_open else None,
        )


def _row(verdict: Verdict, job: JobInfo, now: float) -> tuple[Content, ...]:
    unknown = "none" if job.newest is None else "not known"
    age = unknown if job.saved is None else f"{format_age(now - job.saved)} ago"
    return job.job, verdict.why, job.host, age, format_size(job.bytes)
