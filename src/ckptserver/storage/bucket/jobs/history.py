"""A job's history as one bounded object, which any server may add to."""

import threading
from collections.abc import Callable

from ....model.errors import failure
from ....model.fields import Fields, dump
from ... import history
from ..layout import HISTORY
from ..s3 import Bucket, Pauses
from .records import PlaceLocks

_FIRST_PAUSE = 0.01


class Histories:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._locks = PlaceLocks()
        self._waiting: dict[str, list[Fields]] = {}
        self._waiting_lock = threading.Lock()

    def read(self, place: str) -> list[Fields]:
        found = self._bucket.get(f"{HISTORY}/{place}")
        return history.parse(found.content) if found else []

    def append(self, place: str, event: Fields, is_known: Callable[[], bool]) -> None:
        """One write takes all events that wait, so a crowd of parts does not need one each."""
        with self._waiting_lock:
            self._waiting.setdefault(place, []).append(event)
        with self._locks[place]:
            with self._waiting_lock:
                events = self._waiting.pop(place, [])
            if events:
                self._add(f"{HISTORY}/{place}", _lines(events), is_known)

    def _add(self, key: str, lines: bytes, is_known: Callable[[], bool]) -> None:
        found, pauses = self._bucket.peek(key), Pauses(_FIRST_PAUSE)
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

    def replace(self, place: str, events: list[Fields]) -> None:
        self._bucket.put(f"{HISTORY}/{place}", _lines(events))

    def delete(self, place: str) -> None:
        self._bucket.delete([f"{HISTORY}/{place}"])


def _lines(events: list[Fields]) -> bytes:
    return b"".join(dump(event) + b"\n" for event in events)
