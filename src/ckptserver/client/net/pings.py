"""Pinging for the calls that stay open. They share a thread, since most end within a moment."""

import os
import threading
import time
from collections.abc import Callable

Ping = Callable[[], None]
"""It must neither wait nor raise."""

_LOOK_SECONDS = 0.25

_lock = threading.Lock()
_by_pause: dict[float, set[Ping]] = {}


def start(ping: Ping, pause: float) -> Callable[[], None]:
    """Gives the function that stops it."""
    with _lock:
        if (pings := _by_pause.get(pause)) is None:
            threading.Thread(target=_run, args=(pause,), name="ckpt-ping", daemon=True).start()
            pings = _by_pause[pause] = set()
        pings.add(ping)
    return lambda: pings.discard(ping)


def _run(pause: float) -> None:
    due = time.monotonic() + pause
    while True:
        time.sleep(min(max(due - time.monotonic(), 0), _LOOK_SECONDS))
        with _lock:
            if not (pings := _by_pause[pause].copy()):
                del _by_pause[pause]
                return
        if time.monotonic() >= due:
            due = time.monotonic() + pause
            for ping in pings:
                ping()


def _forget_parents_calls() -> None:
    global _lock
    _lock = threading.Lock()
    _by_pause.clear()


os.register_at_fork(after_in_child=_forget_parents_calls)
