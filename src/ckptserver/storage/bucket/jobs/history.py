"""A job's history as one bounded object, which any server may add to."""

import threading
from collections.abc import Callable

from ....model.errors import failure
from ....model.fields import Fields, dump
from ....system.locks import KeyedLocks
from ... import history
from ..bucket import RACE_PAUSE, Bucket, Pauses
from ..layout import HISTORY


class Histories:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._locks = KeyedLocks(threading.Lock)
        self._waiting: dict[str, list[Fields]] = {}
        self._waiting_lock = threading.Lock()

    def read(self, job_key: str) -> list[Fields]:
        found = self._bucket.get(f"{HISTORY}/{job_key}")
        return history.parse(found.content) if found else []

    def append(self, job_key: str, event: Fields, is_known: Callable[[], bool]) -> None:
        """One write takes all events that wait, so a crowd of parts does not need one each."""
        with self._waiting_lock:
            self._waiting.setdefault(job_key, []).append(event)
        with self._locks[job_key]:
            with self._waiting_lock:
                events = self._waiting.pop(job_key, [])
            if events:
                self._add(f"{HISTORY}/{job_key}", _lines(events), is_known)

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
