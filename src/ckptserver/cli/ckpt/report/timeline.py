"""A job's runs on one axis of time. Each row also says in words what it draws."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from ....client.results import JobInfo, RunInfo
from ....model.fields import Fields
from ....model.names import plural
from ..display import local_time
from ..history import lost_text
from ..listing import activity_text, format_age
from .markup import Content, Html, percent, tag
from .parts import axis, legend, moment

_LEGEND = {
    "kept": "work saved",
    "open": "not saved yet",
    "lost": "work lost",
    "maybe": "no word of it",
    "mark.save": "checkpoint",
    "mark.fault": "failed transfer",
    "mark.evicted": "evicted",
    "mark.failed": "failed",
}
_ENDINGS = {"replaced": "ended without a word"}
# A long silence would squeeze the runs into nothing, so it gets this share of their time at most.
_SILENCE_DRAWN = 0.3
_MARKS_APART = 0.02
_FORGOTTEN = "It stored checkpoints, but the history no longer has its events"

_Shape = tuple[str, float, float | None, str]
"""A style, a time, the time at which a bar ends, and a tooltip."""


def timeline(runs: Sequence[RunInfo], job: JobInfo | None, now: float, most: int) -> Content:
    left_out, runs = len(runs) - most, runs[-most:]
    if not runs:
        return tag("p.quiet", "The server has no history of this job.")
    first = min(run.started for run in runs)
    last = max(_last_sign(run) if run.ended is None else run.ended for run in runs)
    activity = job.activity if job else None
    if runs[-1].ended is None and activity in ("running", "silent"):
        silence = _SILENCE_DRAWN * max(last - first, 60)
        last = max(last, now if activity == "running" else min(now, last + silence))
    last = max(last, first + 1)
    forgotten = {a.run for a, b in pairwise(runs) if _is_forgotten(a, b)}
    apart = _MARKS_APART * (last - first)
    shapes = [[*_bars(run, activity, last), *_thinned(_marks(run), apart)] for run in runs]
    used = {style for each in shapes for style, *_ in each}
    rows = (
        tag(
            "li",
            tag("p.who", tag("b", f"Run {run.run}" if run.run else "No run"), " ", run.host),
            tag("div.track", (_draw(each, first, last) for each in drawn), aria_hidden="true"),
            tag("p.what", _FORGOTTEN if run.run in forgotten else _words(run, job, now)),
        )
        for run, drawn in zip(runs, shapes, strict=True)
    )
    return tag(
        "div.timeline",
        tag("p.quiet", f"{plural(left_out, 'earlier run')} not drawn") if left_out > 0 else None,
        tag("ol", rows),
        axis(first, last),
        legend(*((style, text) for style, text in _LEGEND.items() if style in used)),
    )


def _is_forgotten(run: RunInfo, successor: RunInfo) -> bool:
    """A long history keeps only the starts of its older runs."""
    return len(run.events) == 1 and (successor.resumed_from or 0) > (run.resumed_from or 0)


def _thinned(marks: Iterable[_Shape], apart: float) -> Iterator[_Shape]:
    """Of those that would hide each other, the latest."""
    drawn: dict[str, float] = {}
    for mark in reversed([*marks]):
        style, at, *_ = mark
        if drawn.get(style, math.inf) - at >= apart:
            drawn[style] = at
            yield mark


def _last_sign(run: RunInfo) -> float:
    own = (each["time"] for each in run.events if each["event"] in ("store", "commit", "overdue"))
    return float(max(own, default=run.started))


def _is_save(run: RunInfo, event: Fields) -> bool:
    made = event["event"] in ("store", "commit") and event.get("outcome", "ok") == "ok"
    return made and event.get("number") in run.checkpoints


def _bars(run: RunInfo, activity: str | None, last: float) -> Iterator[_Shape]:
    if run.ended is not None and run.lost_at_most is not None:
        saved = max(run.ended - run.lost_at_most, run.started)
        sure = min(saved + (run.lost_at_least or 0), run.ended)
        parts = [("kept", saved), ("lost", sure), ("maybe", run.ended)]
    elif run.ending == "finished" and run.ended:
        parts = [("kept", run.ended)]
    else:
        saved = max((e["time"] for e in run.events if _is_save(run, e)), default=run.started)
        parts = [("kept", saved)]
        if run.ended is None and activity == "running":
            parts += [("open", last)]
        elif run.ended is None and activity == "silent":
            parts += [("open", _last_sign(run)), ("maybe", last)]
    began = run.started
    for style, ended in parts:
        if ended - began > 0.005:  # the server rounds the lost work
            yield style, began, ended, f"{_LEGEND[style]}, from {local_time(began)}"
            began = ended


def _marks(run: RunInfo) -> Iterator[_Shape]:
    for event in run.events:
        at, outcome = event["time"], event.get("outcome", "ok")
        if _is_save(run, event):
            label = f" ({event['label']})" if "label" in event else ""
            yield "mark.save", at, None, f"checkpoint {event['number']}{label}, {local_time(at)}"
        elif _is_fault(event):
            yield "mark.fault", at, None, f"{event['event']} failed ({outcome}), {local_time(at)}"
    if run.ending in ("evicted", "failed") and run.ended:
        yield f"mark.{run.ending}", run.ended, None, f"{run.ending}, {local_time(run.ended)}"


def _is_fault(event: Fields) -> bool:
    return event.get("outcome", "ok") not in ("ok", "not-found")


def _draw(shape: _Shape, first: float, last: float) -> Html:
    style, began, ended, tooltip = shape
    place = f"left:{percent(began - first, last - first)}"
    width = "" if ended is None else f";width:{percent(ended - began, last - first)}"
    return tag(f"i.{style}", style=place + width, title=tooltip)


def _words(run: RunInfo, job: JobInfo | None, now: float) -> Iterator[Content]:
    origin = f" from checkpoint {run.resumed_from}" if run.resumed_from else ""
    yield f"{moment(run.started)}{origin} · {plural(len(run.checkpoints), 'checkpoint')}"
    if faults := sum(map(_is_fault, run.events)):
        yield f" · {plural(faults, 'failed transfer')}"
    if run.ending in _ENDINGS:
        yield " · ", tag("b", _ENDINGS[run.ending])
    elif run.ending and run.ended:
        yield " · ", tag("b", run.ending), f" after {format_age(run.ended - run.started)}"
    elif job and job.activity in ("running", "silent"):
        yield " · ", tag("b", activity_text(job, now))
    if run.lost_at_most is not None:
        yield " · ", tag("b.loss", f"lost {lost_text([run])}")
