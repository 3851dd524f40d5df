"""Tasks of the event loop. A bug in one is reported, and ends neither the others nor the daemon."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVarTuple

import trio
from attrs import frozen

Args = TypeVarTuple("Args")

_PAUSE_AFTER_BUG = 0.5


@frozen
class Tasks:
    _nursery: trio.Nursery
    _on_error: Callable[[str, Exception], object]

    @contextmanager
    def guarding(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._on_error(doing, error)

    def start(self, doing: str, work: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
        async def run() -> None:
            with self.guarding(doing):
                await work(*args)

        self._nursery.start_soon(run, name=doing)

    def keep(self, doing: str, work: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
        """Like `start`, and after a failure the work begins again."""

        async def run() -> None:
            while True:
                with self.guarding(doing):
                    await work(*args)
                    return
                await trio.sleep(_PAUSE_AFTER_BUG)

        self._nursery.start_soon(run, name=doing)
