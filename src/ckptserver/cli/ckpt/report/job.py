"""The page of one job."""

from collections import Counter
from collections.abc import Iterator

from ....client.results import CheckpointInfo, JobInfo, RunInfo
from ....config.units import format_size, format_time
from ....model.names import plural
from ..display import local_time
from ..history import happenings, lost_text, runs_ever, totals
from ..listing import format_age, meta_text
from . import hazards
from .gather import JobFacts
from .markup import Content, Html, tag
from .parts import Page, banner, card, command, moment, page, table
from .timeline import timeline
from .verdicts import CHECK, DONE, RISK, SAFE, judge

_MOST_RUNS = 50


def job_page(facts: JobFacts) -> Page:
    job, runs, now = facts.job, facts.runs, facts.status["time"]
    if job is None:
        headline = "Removed"
        top: Content = banner(CHECK, headline, tag("p", "Only its history is left."))
    else:
        verdict = judge(job, now)
        level, title, _ = verdict.kind
        headline = f"At risk: {title.lower()}" if level == RISK else title
        if level == SAFE:
            age = f", made {format_age(now - job.saved)} ago" if job.saved else ""
            headline = f"Safe up to checkpoint {job.newest}{age}"
        found = [*hazards.of_server("The server", facts.status, facts.diagnosis)]
        found = [*found, *hazards.of_quotas(facts.owners)] if level != DONE else []
        if found and level == SAFE:
            level, headline = found[0].level, f"{headline}, but {found[0].headline.lower()}"
        said = tag("p", verdict.why), hazards.listed(found), command(verdict.advice(job.job))
        top = banner(level, headline, said), tag("dl.tiles", _figures(job, runs, now))
    steps = (job.pending if job else None) or ()
    waiting = (tag("p", f"Not yet a checkpoint: {step['detail']}.") for step in steps)
    return page(
        facts.name,
        headline,
        facts.status,
        facts.servers,
        top,
        card("Runs", timeline(runs, job, now, _MOST_RUNS), note=totals(runs)),
        card("Checkpoints on the server", _checkpoints(facts.checkpoints), waiting),
        card("What happened", map(_events, reversed(runs[-_MOST_RUNS:]))) if runs else None,
    )


def _figures(job: JobInfo, runs: list[RunInfo], now: float) -> Iterator[Html]:
    endings = Counter(run.ending for run in runs)
    ended = (f"{endings[each]:,} {each}" for each in ("evicted", "failed") if endings[each])
    least = format_time(sum(run.lost_at_least or 0 for run in runs))
    most = format_time(sum(run.lost_at_most or 0 for run in runs))
    lost = least, f"or up to {most}" * (most != least)
    age = "none" if job.saved is None else f"{format_age(now - job.saved)} ago"
    figures = {
        "Last checkpoint": (age, job.saved and moment(job.saved)),
        "Work lost": lost if lost_text(runs) else ("none known", ""),
        "Runs": (f"{runs_ever(runs):,}", ", ".join(ended)),
        "Space": (format_size(job.bytes), plural(job.checkpoints, "checkpoint")),
    }
    for name, (figure, note) in figures.items():
        yield tag("div", tag("dt", name), tag("dd", figure, " ", tag("small", note or None)))


def _checkpoints(found: list[CheckpointInfo]) -> Html:
    if not found:
        return tag("p.quiet", "There is none.")
    columns = ("Checkpoint", "State", "Stored", "Host", ">Files", ">Size", "Notes")
    return table(columns, map(_checkpoint_row, reversed(found)))


def _checkpoint_row(each: CheckpointInfo) -> tuple[Content, ...]:
    name = str(each.number) + (f" ({each.label})" if each.label else "")
    state = each.state if each.state == "good" else tag("b.loss", each.state)
    pins = each.pins and f"pinned as {', '.join(each.pins)}"
    notes = "; ".join(filter(None, (each.damage, pins or None, meta_text(each.meta))))
    where = local_time(each.time), each.platform.get("host")
    return name, state, *where, f"{each.files:,}", format_size(each.bytes), notes


def _events(run: RunInfo) -> Html:
    lines = [
        tag("li", tag("span.quiet", local_time(at)), " ", text) for at, text in happenings(run)
    ]
    name = f"Run {run.run} on {run.host or 'an unknown host'}" if run.run else "With no run"
    count = tag("span.count", plural(len(lines), "event"))
    return tag("details", tag("summary", tag("span.name", name), count), tag("ol.events", lines))
