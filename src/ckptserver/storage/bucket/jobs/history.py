"""A job's history as one bounded object, which any server may add to."""

import json
import threading
from collections.abc import Callable

from ....model.errors import failure
from ....model.fields import Fields, dump
from ....model.runs.telling import Latest
from ....system.locks import KeyedLocks
from ... import history
from ...latest import latest_in
from ..bucket import RACE_PAUSE, Bucket, Pauses, Undelivered
from ..layout import HISTORY

_FAILURES_REMEMBERED = 1024
_ENDS_REMEMBERED = 20_000


class Histories:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._locks = KeyedLocks(threading.Lock)
        self._waiting: dict[str, list[Fields]] = {}
        self._waiting_lock = threading.Lock()
        self._failures: set[tuple[object, ...]] = set()
        self._ends: dict[str, dict[str, tuple[str, str]]] = {}
        """By owner and name, a history's ETag and its latest events. As JSON they are smaller."""

    def names(self, owner: str) -> set[str]:
        """The listing's ETags spare a request for each history that has not changed."""
        etags = {each.name: each.etag for each in self._bucket.objects(f"{HISTORY}/{owner}")}
        ends = self._ends.pop(owner, {}).copy()
        if etags:
            self._ends[owner] = {n: end for n, end in ends.items() if end[0] == etags.get(n)}
        return set(etags)

    def as_listed(self, job_key: str) -> Latest | None:
        owner, _, name = job_key.partition("/")
        end = self._ends.get(owner, {}).get(name)
        return json.loads(end[1]) if end else None

    def read(self, job_key: str) -> list[Fields]:
        found = self._bucket.get(f"{HISTORY}/{job_key}")
        return history.parse(found.content) if found else []

    def latest(self, job_key: str) -> Latest | None:
        owner, _, name = job_key.partition("/")
        # Taken before the read, so that a listing which overtakes it never gets the older events.
        ends = self._ends.get(owner, {})
        try:
            found = self._bucket.peek(f"{HISTORY}/{job_key}")
        except Undelivered:
            return None
        latest = latest_in(found.content if found else b"")
        if found and sum(map(len, [*self._ends.values()])) < _ENDS_REMEMBERED:
            ends[name] = found.etag, json.dumps(latest)
        return latest

    def append(self, job_key: str, event: Fields, is_known: Callable[[], bool]) -> None:
        """One write takes all events that wait."""
        with self._waiting_lock:
            if "part" in event and not self._stands_for_its_step(job_key, event):
                return
            self._waiting.setdefault(job_key, []).append(event)
        with self._locks[job_key]:
            with self._waiting_lock:
                events = self._waiting.pop(job_key, [])
            if events:
                self._add(f"{HISTORY}/{job_key}", _lines(events), is_known)

    def _stands_for_its_step(self, job_key: str, event: Fields) -> bool:
        """Thousands of ranks must not race for the history, so few of their transfers enter it."""
        if event.get("outcome") == "ok":
            return "number" in event if event["event"] == "store" else event["part"] == 0
        kind = (job_key, *map(event.get, ("event", "outcome", "run", "label", "number")))
        if len(self._failures) >= _FAILURES_REMEMBERED:
            self._failures.clear()
        is_new = kind not in self._failures
        self._failures.add(kind)
        return is_new

    def _add(self, key: str, lines: bytes, is_known: Callable[[], bool]) -> None:
        found, pauses = self._bucket.peek(key), Pauses(RACE_PAUSE)
        if found is None and not is_known():
            return
        while True:
            earlier, etag = found or (b"", None)
            if len(earlier) > history.MAX_BYTES:
                earlier = history.shortened(history.parse(earlier))
            if self._bucket.swap(key, earlier + lines, etag):
                return
            if not pauses.wait():
                raise failure("busy", "other servers keep adding to this job's history")
            if (found := self._bucket.peek(key)) and lines in found.content:
                return  # only the reply was lost

    def replace(self, job_key: str, events: list[Fields]) -> None:
        self._bucket.put(f"{HISTORY}/{job_key}", _lines(events))

    def delete(self, job_key: str) -> None:
        self._bucket.delete([f"{HISTORY}/{job_key}"])


def _lines(events: list[Fields]) -> bytes:
    return b"".join(dump(event) + b"\n" for event in events)
