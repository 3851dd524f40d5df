"""Letting threads with short work run one after another.

Python hands its interpreter lock to another thread at every system call. A small commit makes a
hundred quick ones, so threads that commit side by side spend half of their time on switching.
Whoever holds the baton keeps it through such calls, and passes it on only to really wait.
It protects nothing: behind a holder that is slow, the others go on without it.
"""

import threading
import time
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")

_SLOW_SECONDS = 0.1


class _Own(threading.local):
    holds = False


_own = _Own()
_lock = threading.Lock()
_taken_at = 0.0


def _take() -> None:
    global _taken_at
    taken = _lock.acquire(blocking=False)
    while not taken and (left := _taken_at + _SLOW_SECONDS - time.monotonic()) > 0:
        taken = _lock.acquire(timeout=left)
    if taken:
        _own.holds, _taken_at = True, time.monotonic()


def _pass_on() -> None:
    if _own.holds:
        _own.holds = False
        _lock.release()


def holding(work: Callable[[*Args], T], *args: *Args) -> T:
    _take()
    try:
        return work(*args)
    finally:
        _pass_on()


def without(wait: Callable[[*Args], T], *args: *Args) -> T:
    """For a call that waits for a disk, a peer or another thread. Any thread may use it."""
    if not _own.holds:
        return wait(*args)
    _pass_on()
    try:
        return wait(*args)
    finally:
        _take()
