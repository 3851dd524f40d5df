"""A lock for each key, which lasts only while someone uses it."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

L = TypeVar("L")


class KeyedLocks(Generic[L]):
    def __init__(self, make_lock: Callable[[], L]) -> None:
        self._make_lock = make_lock
        self._locks: WeakValueDictionary[Hashable, L] = WeakValueDictionary()
        self._guard = threading.Lock()

    def __getitem__(self, key: Hashable) -> L:
        with self._guard:
            return self._locks.setdefault(key, self._make_lock())
