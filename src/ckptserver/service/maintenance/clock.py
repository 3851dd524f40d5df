"""Telling what is surely old, by a wall clock that may jump.

A job's times are those of the wall clock. Where that has jumped forward, or was behind for a while,
recent times look old. So this follows the wall clock's offset from a clock that cannot jump, and
takes an age by the lowest offset of that same span of time. A jump then only delays an expiry, and
is forgotten once the clock has been steady for as long as the age in question.
"""

import math
import threading
import time
from contextlib import suppress

import structlog

from ...model.errors import CheckpointError
from ...model.fields import dump, load
from ...system.disk import durable

log = structlog.get_logger()

_LEAST_JUMP = 1.0
# A longer gap between two daemons cannot be told from a jump, and no job could be used in it.
_LONGEST_RESTART = 600.0
_MOST_JUMPS = 100


def _read() -> tuple[float, float]:
    return time.time(), time.monotonic()


class Clock:
    def __init__(self) -> None:
        wall, steady = _read()
        self._lock = threading.Lock()
        self._offset = wall - steady
        self._lower: list[tuple[float, float]] = []
        """Each earlier and lower offset, with the steady time at which it ended. Both ascend."""

    def look(self) -> None:
        """Call often, and whenever a time is stored."""
        with self._lock:
            wall, steady = _read()
            if abs(jump := wall - steady - self._offset) < _LEAST_JUMP:
                return
            self._lower.append((self._offset, steady))
            self._offset = wall - steady
            self._lower = [each for each in self._lower if each[0] < self._offset]
            if len(self._lower) > _MOST_JUMPS:
                self._lower[:2] = [(self._lower[0][0], self._lower[1][1])]
        log.warning("clock-jumped", seconds=round(jump))

    def ago(self, seconds: float) -> float:
        """Whatever bears this time, or an earlier one, is at least that old."""
        self.look()
        with self._lock:
            then = _read()[1] - seconds
            return then + next((low for low, until in self._lower if until > then), self._offset)

    def save(self, path: str) -> None:
        self.look()
        with self._lock:
            steady = _read()[1]
            # What each of those clocks would show now, and for how long it has been out of use.
            clocks = [(steady + low, steady - until) for low, until in self._lower]
            clocks.append((steady + self._offset, 0.0))
        durable.replace_file(path, dump({"clocks": clocks}) + b"\n")

    def load(self, path: str) -> None:
        """Go on from where an earlier daemon saved."""
        with suppress(OSError, CheckpointError, LookupError, TypeError, ValueError), self._lock:
            saved = load(durable.read_file(path))["clocks"]
            clocks = [(float(shown), float(unused)) for shown, unused in saved]
            wall, steady = _read()
            saved_at = steady - min(max(wall - clocks[-1][0], 0), _LONGEST_RESTART)
            earlier = [(shown - saved_at, steady - unused) for shown, unused in clocks]
            self._lower = [e for e in earlier if -math.inf < e[0] < self._offset - _LEAST_JUMP]
