"""How a process's CPU time divides among its threads."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_PAUSE = 0.01


def busiest_share(pid: int, done: Callable[[], bool]) -> float:
    """The percentage of the process's CPU time that one thread uses, from now until `done`.

    A thread's count vanishes with it, so the counts are read all along. The process's own count
    includes the threads that have ended.
    """
    process = Path(f"/proc/{pid}")
    total, first = _ticks(process), _ticks_by_thread(process)
    last = dict(first)
    while not done():
        time.sleep(_PAUSE)
        last |= _ticks_by_thread(process)
    busiest = max(ticks - first.get(thread, 0) for thread, ticks in last.items())
    return 100 * busiest / max(_ticks(process) - total, 1)


def _ticks_by_thread(process: Path) -> dict[str, int]:
    counts = {}
    for thread in os.listdir(process / "task"):
        with suppress(FileNotFoundError, ProcessLookupError):
            counts[thread] = _ticks(process / "task" / thread)
    return counts


def _ticks(task: Path) -> int:
    user, system = (task / "stat").read_bytes().rpartition(b")")[2].split()[11:13]
    return int(user) + int(system)
