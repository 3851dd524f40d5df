"""A job's recorded events, sorted into its runs."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress

from attrs import define, field

from ...model.errors import CheckpointError
from ...model.fields import Fields, optional, optional_count, optional_seconds, required
from ..transfer.record import OK, RESTORE, STORE

_PLATFORM = ("os", "kernel", "arch", "libc", "client")
_COUNTS = ("run", "number", "resume_from", "part", "parts", "arrived")
_SIZES = ("bytes", "expected", "step_bytes")


@define
class _Run:
    number: int
    events: list[Fields] = field(factory=list)

    @property
    def first(self) -> Fields:
        # A store's pin is on record just before the store, and names no host.
        ranks = {"start": 0, "pin": 2, "keep": 2}
        return min(self.events, key=lambda each: ranks.get(each["event"], 1))

    @property
    def stores(self) -> list[Fields]:
        """Those that made a checkpoint."""
        return [e for e in self.events if e["event"] in (STORE, "commit") and _succeeded(e)]

    @property
    def resumed_from(self) -> int | None:
        """What it restored before it stored anything, or else what its start told it."""
        for event in self.events:
            if event["event"] == STORE and "source" not in event:  # it may begin with a copy
                break
            resumes = event["event"] == RESTORE and "browse" not in event
            if resumes and _succeeded(event) and self._same_host(event):
                return int(event["number"])
        return self.first.get("resume_from")

    def _same_host(self, event: Fields) -> bool:
        return event.get("host") == self.first.get("host")

    @property
    def end(self) -> Fields | None:
        return next((each for each in self.events if _ending(each)), None)


def _succeeded(event: Fields) -> bool:
    return event.get("outcome", OK) == OK and event.get("number") is not None


def _ending(event: Fields) -> str | None:
    if event.get("number") is not None:
        return None
    if event["event"] == "leave":
        return event.get("ending")
    return {"finish": "finished", "remove": "removed", "expire": "expired"}.get(event["event"])


def _sound(events: Iterable[Fields]) -> Iterator[Fields]:
    """The history has no checksum."""
    for event in events:
        with suppress(CheckpointError):
            required(event, "event", str)
            for name in (*_COUNTS, *_SIZES):
                optional_count(event, name)
            for name in ("host", "peer", "label", "outcome", "ending"):
                optional(event, name, str)
            optional_seconds(event, "seconds")
            if optional_seconds(event, "time"):
                yield event


def _sort(events: Iterable[Fields], current_run: int) -> list[_Run]:
    runs: dict[int, _Run] = {}
    latest = None
    for event in _sound(events):
        number = event.get("run")
        # A restore or a refused store may name any run at all.
        vouched = event["event"] != RESTORE and event.get("outcome", OK) == OK
        if number is None or not (number in runs or vouched):
            number = min(number or 0, current_run) if latest is None else latest
        runs.setdefault(number, _Run(number)).events.append(event)
        latest = max(number, latest or 0)
    return [runs[number] for number in sorted(runs)]


def _lost_work(run: _Run, successor: _Run | None) -> tuple[float, float] | tuple[None, None]:
    """Bounds, since a killed job says nothing: it was alive at its last store, and is of no use
    from its successor's start. A checkpoint holds the work up to the beginning of its store.
    """
    usable = math.inf if successor is None else successor.resumed_from or 0
    kept = [each for each in run.stores if each["number"] <= usable]
    saved = kept[-1] if kept else run.first
    since = saved["time"] - (saved.get("seconds") or 0)
    if (end := run.end) is not None and end["event"] == "leave" and _ending(end) != "copied":
        lost = round(max(end["time"] - since, 0), 3)
        return lost, lost
    if end is not None or successor is None:
        return None, None
    signs = (each["time"] for each in run.events if each["event"] == STORE and each is not saved)
    at_least = max(max(signs, default=since) - since, 0)
    return round(at_least, 3), round(max(successor.first["time"] - since, at_least), 3)


def runs_of(events: Iterable[Fields], current_run: int) -> Iterator[Fields]:
    """Oldest first."""
    runs = _sort(events, current_run)
    for index, run in enumerate(runs, 1):
        successor, first, end = runs[index] if index < len(runs) else None, run.first, run.end
        lost = _lost_work(run, successor)
        yield {
            "run": run.number,
            "host": first.get("host") or first.get("peer"),
            "platform": {key: first[key] for key in _PLATFORM if key in first},
            "started": first["time"],
            "resumed_from": run.resumed_from,
            "checkpoints": [each["number"] for each in run.stores],
            "ending": _ending(end) if end else "replaced" if successor else None,
            "ended": end["time"] if end else successor and successor.first["time"],
            "lost_at_least": lost[0],
            "lost_at_most": lost[1],
            "events": run.events,
        }
