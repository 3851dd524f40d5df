"""A call under trio, whose own threads do all that is needed."""

import math
from collections.abc import Callable
from typing import TypeVar

import trio

T = TypeVar("T")


class TrioCall:
    def __init__(self) -> None:
        """Raises RuntimeError outside a task of trio."""
        trio.lowlevel.current_task()
        self._token = trio.lowlevel.current_trio_token()

    async def run(self, work: Callable[[], T], closing: bool) -> T:
        def begun() -> T:
            if closing:
                self.in_task(lambda: setattr(scope, "shield", False))
            return work()

        with trio.CancelScope(shield=closing) as scope:
            # The shared limiter would let a few long transfers starve the program's other threads.
            result = await trio.to_thread.run_sync(begun, limiter=trio.CapacityLimiter(math.inf))
        return result  # noqa: RET504 (mypy takes it that the scope could swallow an error)

    def check_cancelled(self) -> None:
        trio.from_thread.check_cancelled()

    def in_task(self, callback: Callable[[], object]) -> None:
        trio.from_thread.run_sync(callback)

    def post(self, callback: Callable[[], object]) -> None:
        self._token.run_sync_soon(callback)
