"""Running a blocking call for a task, and its callbacks in that task, whatever the loop."""

import logging
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar

from ..net.retry import check_cancelled

T = TypeVar("T")
Callback = Callable[[], object]

_this_thread = threading.local()


class Call(Protocol):
    """One call of one task. Only `run` is for the loop's thread."""

    async def run(self, work: Callable[[], T], closing: bool) -> T:
        """Run `work` in a thread, and wait for its end even if cancelled."""

    def check_cancelled(self) -> None: ...

    def in_task(self, callback: Callback) -> None:
        """Wait while the task runs it, and raise what it raises."""

    def post(self, callback: Callback) -> None:
        """Have the loop run it soon, even after the call. RuntimeError if the loop has ended."""


def _new_call() -> Call:
    # trio is asked first, because a notebook runs it from within a task of asyncio.
    if "trio" in sys.modules:
        from .for_trio import TrioCall

        with suppress(RuntimeError):
            return TrioCall()
    from .for_asyncio import AsyncioCall

    return AsyncioCall()


class Threads:
    """Of one client."""

    _latest: Call

    async def run(self, work: Callable[[], T], closing: bool = False) -> T:
        """Cancellation stops `work` at its next wait or block. If `closing`, it always begins."""
        call = self._latest = _new_call()

        def in_thread() -> T:
            check_cancelled.set(call.check_cancelled)
            _this_thread.call = call
            try:
                return work()
            finally:
                del _this_thread.call

        return await call.run(in_thread, closing)

    def in_loop(self, callback: Callable[[T], object] | None) -> Callable[[T], object] | None:
        return callback and (lambda value: self._call_back(partial(callback, value)))

    def _call_back(self, callback: Callback) -> None:
        if (call := getattr(_this_thread, "call", None)) is not None:
            return call.in_task(callback)  # type: ignore[no-any-return]
        # A background save has no task, and must not wait for a loop that is busy or stopped.
        try:
            self._latest.post(partial(_logging_errors, callback))
        except RuntimeError:
            _logging_errors(callback)


def _logging_errors(callback: Callback) -> None:
    try:
        callback()
    except Exception:
        logging.getLogger("ckptserver").exception("a callback of a background save failed")
