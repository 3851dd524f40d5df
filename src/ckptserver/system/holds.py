"""Reference counts that threads share: a key is held until its last holder releases it."""

import threading
from collections import Counter
from typing import Generic, TypeVar

K = TypeVar("K")


class Holds(Generic[K]):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[K] = Counter()

    def hold(self, key: K) -> None:
        with self._lock:
            self._counts[key] += 1

    def release(self, key: K) -> None:
        with self._lock:
            self._counts[key] -= 1
            if not self._counts[key]:
                del self._counts[key]

    def __contains__(self, key: K) -> bool:
        with self._lock:
            return key in self._counts

    def snapshot(self) -> list[K]:
        with self._lock:
            return list(self._counts)
