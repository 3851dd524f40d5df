"""The page of all the jobs that the caller may see."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from ....client.results import JobInfo
from ....config.units import format_size, format_time
from ....model.names import plural
from ..listing import format_age
from . import charts, hazards
from .gather import SiteFacts
from .markup import Content, Html, tag
from .parts import Page, banner, card, command, page, sign, table
from .timeline import timeline
from .verdicts import CHECK, DONE, LEVELS, RISK, SAFE, Level, Verdict

_RUNS_DRAWN = 3
_MOST_ROWS = 5000
_MOST_ROWS_OPEN = 8


def site_page(facts: SiteFacts) -> Page:
    counts = Counter(verdict.kind.level for verdict, _ in facts.jobs)
    found = sorted(_hazards(facts))
    is_all = not facts.filters and not facts.status.get("only_job")
    level, headline = _headline(counts, found, "job" if is_all else "chosen job")
    tiles = (
        tag(f"div.{each.style}", tag("dt", sign(each), each.title), tag("dd", f"{counts[each]:,}"))
        for each in LEVELS
    )
    worst = [_worst(facts, *pair) for pair in facts.jobs if pair[1].job in facts.runs]
    more = counts[RISK] + counts[CHECK] - len(worst)
    rest = tag("p", tag("a", f"{more:,} more to look at", href="#jobs")) if more else None
    return page(
        _title(facts),
        headline,
        facts.status,
        [server.name for server in facts.servers],
        banner(level, headline, _summary(facts), hazards.listed(found)),
        tag("dl.tiles", tiles),
        card("Worst first", worst, rest) if worst else None,
        tag(
            "div.pair",
            charts.ages(facts),
            charts.space(facts),
            charts.failures(facts),
            charts.suspects(facts),
            id="charts",
        ),
        tag("section.card", tag("h2", "Every job"), _groups(facts), id="jobs") if counts else None,
    )


def _title(facts: SiteFacts) -> str:
    owner = facts.filters.get("owner") or (None if facts.status["admin"] else facts.status["owner"])
    if facts.filters.keys() - {"owner"} or facts.status.get("only_job"):
        return f"Some jobs of {owner}" if owner else "Some jobs"
    return f"Jobs of {owner}" if owner else "All jobs"


def _headline(counts: Counter[Level], found: list[hazards.Hazard], job: str) -> tuple[Level, str]:
    total = plural(counts.total(), job)
    if risky := counts[RISK]:
        return RISK, f"{risky:,} of {total} {'is' if risky == 1 else 'are'} at risk"
    if found and (found[0].level == RISK or not counts[CHECK]):
        return found[0].level, found[0].headline
    if doubtful := counts[CHECK]:
        return CHECK, f"{doubtful:,} of {total} {'needs' if doubtful == 1 else 'need'} a look"
    if counts[SAFE]:
        return SAFE, f"Every {job} has finished or has a good checkpoint"
    return DONE, f"Every {job} has finished" if counts else "There is no job to show"


def _summary(facts: SiteFacts) -> Iterator[Html]:
    kinds = Counter(verdict.kind for verdict, _ in facts.jobs if verdict.kind.level <= CHECK)
    if kinds:
        links = (
            tag("li", tag("a", f"{kind.title}: ", tag("b", f"{n:,}"), href=f"#{_id(kind.title)}"))
            for kind, n in kinds.items()
        )
        yield tag("ul.chips", links)
    # A job whose very first store fails is in no list.
    failed = sum(sum(each.diagnosis.get("causes", {}).values()) for each in facts.servers)
    if failed and not kinds:
        yield tag("p", tag("a", plural(failed, "transfer"), " failed.", href="#charts"))
    if facts.filters:
        given = (f"--{name.replace('_', '-')} {_typed(v)}" for name, v in facts.filters.items())
        yield tag("p", "Only the jobs of ", tag("code", f"ckpt ls {' '.join(given)}"), " count.")


def _typed(value: str | float | list[str]) -> str:
    if isinstance(value, list):
        return ",".join(value)
    return value if isinstance(value, str) else format_time(value)


def _id(title: str) -> str:
    return "-".join(title.lower().replace(",", "").split())


def _hazards(facts: SiteFacts) -> Iterator[hazards.Hazard]:
    for name, status, diagnosis, error in facts.servers:
        if error:
            yield hazards.unknown(f"The health and the failures of {name} are missing: {error}.")
        elif status["store"] != facts.status["store"]:
            yield hazards.unknown(
                f"{name} has other jobs than the server that answered, and they are missing."
            )
        yield from hazards.of_server(name, status, diagnosis)
    yield from hazards.of_quotas(facts.owners)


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
