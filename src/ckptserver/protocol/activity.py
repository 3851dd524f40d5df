"""What a job is doing, and which jobs a listing wants.

The server works both out. With an older server the client does, from the same facts.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import translate
from itertools import pairwise
from typing import NamedTuple

from ..model.fields import Fields
from ..model.runs.progress import OVER, UNCHANGED
from .requests import Jobs

# The current run may yet store something, so this is two that were in vain.
FRUITLESS_STARTS = 3
_ENDINGS = ("evicted", "failed", "interrupted")
# A run counts as running until its next checkpoint is this late, within these bounds.
_LATE = 1.5
_LEAST_SILENCE, _MOST_SILENCE = 5 * 60, 90 * 60


class Save(NamedTuple):
    """A checkpoint, and whether a restore would take it."""

    number: int
    state: str
    time: float | None
    run: int | None


class Evidence(NamedTuple):
    run: int
    started: bool
    """Whether anyone began that run. A job that is only stored to has a run's number too."""
    changed: float
    finished: float | None
    saves: Sequence[Save]
    """Oldest first."""
    latest: Mapping[str, Fields] | None
    """The latest event of each telling kind. None if there is no knowing."""
    fruitless_starts: int = 0
    storing: bool = False


def activity_view(job: Evidence, now: float) -> Fields:
    good = [each for each in job.saves if each.state == "good"]
    saved = good[-1].time if good else None
    view: Fields = dict.fromkeys(("activity", "started", "heard", "host", "detail", "trouble"))
    view |= {"saved": saved, "trouble": _damage(job.saves)}
    if job.finished is not None:
        return view | {"activity": "finished", "heard": job.finished}
    if job.latest is None:
        return view
    # A store that fails early may name no run.
    events = {kind: e for kind, e in job.latest.items() if e.get("run", job.run) == job.run}
    start, store, leave = (events.get(kind, {}) for kind in ("start", "store", "leave"))
    times = [each["time"] for each in events.values()]
    times += [each.time for each in job.saves if each.run == job.run]
    heard = now if job.storing else max(filter(None, times), default=job.changed)
    view |= {"started": start.get("time"), "heard": heard}
    view["host"] = _text(start, "host") or _text(store, "host")
    view["trouble"] = view["trouble"] or _trouble(events, saved or 0)
    if job.fruitless_starts >= FRUITLESS_STARTS and not view["trouble"]:
        view["trouble"] = f"it has started {job.fruitless_starts:,} times and stored nothing new"
    if leave.get("ending") in _ENDINGS:
        said = {"heard": leave["time"], "detail": _text(leave, "detail")}
        return view | said | {"activity": leave["ending"]}
    if leave or not job.started:  # as after a copy
        return view | {"activity": "no-run"}
    patience = min(max(_LATE * _pace(job, start), _LEAST_SILENCE), _MOST_SILENCE)
    return view | {"activity": "running" if now - heard <= patience else "silent"}


def _text(event: Fields, name: str) -> str | None:
    return value if isinstance(value := event.get(name), str) else None


def _pace(job: Evidence, start: Fields) -> float:
    """The time that its newest checkpoint was in coming, if that is known."""
    moments = [(each.run, each.time) for each in job.saves if each.time]
    moments += [(job.run, start["time"])] if start else []
    moments.sort(key=lambda each: each[1])
    return next((b[1] - a[1] for b, a in pairwise(reversed(moments)) if a[0] == b[0]), 0.0)


def _damage(saves: Sequence[Save]) -> str | None:
    newest = next((each for each in reversed(saves) if each.state != "rejected"), None)
    return f"checkpoint {newest.number} is damaged" if newest and newest.state != "good" else None


def _trouble(events: Mapping[str, Fields], saved: float) -> str | None:
    overdue, store = events.get("overdue"), events.get("store")
    cause = overdue and overdue.get("cause")
    if overdue and cause != OVER and (cause == UNCHANGED or overdue["time"] > saved):
        return f"a checkpoint is overdue: {_text(overdue, 'detail')}"
    if store and store.get("outcome") != "ok" and store["time"] > saved:
        return f"the latest store failed: {_text(store, 'detail') or _text(store, 'outcome')}"
    return None


class Wanted:
    """The filters of a `jobs` request. A pattern with a slash is for OWNER/NAME, as a job's is."""

    def __init__(self, request: Jobs) -> None:
        self._request = request
        owner, slash, name = (request.match or "*").partition("/")
        self._owner = _matcher(owner if slash else "*")
        self.name = _matcher(name if slash else owner)

    def owner(self, owner: str) -> bool:
        return self._request.owner in (None, owner) and self._owner(owner)

    def job(self, job: str) -> bool:
        owner, _, name = job.partition("/")
        return self.owner(owner) and self.name(name)

    def age(self, saved: float | None, changed: float, now: float) -> bool:
        """A job with no checkpoint is never new, and old only once nothing has changed in it."""
        older, newer = self._request.older_than, self._request.newer_than
        is_old = older is None or now - (saved or changed) >= older
        return is_old and (newer is None or (saved is not None and now - saved < newer))

    def activity(self, activity: str | None) -> bool:
        return not self._request.activity or activity in self._request.activity


def _matcher(pattern: str) -> Callable[[str], bool]:
    """A name matches itself, whatever brackets it holds."""
    match = re.compile(translate(pattern)).match
    return lambda text: text == pattern or match(text) is not None
