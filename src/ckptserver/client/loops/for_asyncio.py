"""A call under asyncio, whose own `to_thread` would leave the thread running when cancelled."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from ..net.retry import WAIT_SLICE

T = TypeVar("T")


def _settle(outcome: Future[T], work: Callable[[], T]) -> None:
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)


class AsyncioCall:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._callbacks: asyncio.Queue[Callable[[], None] | None] = asyncio.Queue()
        """From the thread, which sends None at its end."""
        self._stopping = self._abandoned = False

    async def run(self, work: Callable[[], T], closing: bool) -> T:
        if not closing:
            await asyncio.sleep(0)  # a task that is already cancelled must begin nothing
        outcome: Future[T] = Future()
        cancelled = None
        try:
            # Not the default executor, whose few threads a few long transfers would take.
            target = partial(copy_context().run, self._work, outcome, work)
            threading.Thread(target=target, name="ckpt-call", daemon=True).start()
            while True:
                try:
                    callback = await self._callbacks.get()
                except asyncio.CancelledError as error:
                    cancelled, self._stopping = error, True
                    continue
                if callback is None:
                    break
                callback()
        except BaseException:  # the loop is being torn down, so nobody can wait for the thread
            self._stopping = self._abandoned = True
            raise
        if cancelled is None:
            return outcome.result()
        # asyncio cancels only once, so no result or error may take the cancellation's place.
        if isinstance(hidden := outcome.exception(), Exception):
            logging.getLogger("ckptserver").warning("a cancelled call also failed: %r", hidden)
        raise cancelled

    def _work(self, outcome: Future[T], work: Callable[[], T]) -> None:
        _settle(outcome, work)
        self._send(None)

    def _send(self, callback: Callable[[], None] | None) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self.post(partial(self._callbacks.put_nowait, callback))

    def check_cancelled(self) -> None:
        if self._stopping or self._loop.is_closed():
            raise asyncio.CancelledError

    def in_task(self, callback: Callable[[], object]) -> None:
        outcome: Future[object] = Future()
        self._send(partial(_settle, outcome, callback))
        while not wait([outcome], WAIT_SLICE).done:
            if self._abandoned or self._loop.is_closed():
                raise asyncio.CancelledError
        outcome.result()

    def post(self, callback: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(callback)
