"""Running one async test under trio and under asyncio."""

import asyncio
import functools
from contextlib import asynccontextmanager

import pytest
import trio


class Trio:
    run, sleep = staticmethod(trio.run), staticmethod(trio.sleep)
    current_task = staticmethod(trio.lowlevel.current_task)
    TooSlow = trio.TooSlowError

    @staticmethod
    @asynccontextmanager
    async def fail_after(seconds):
        """Gives a function that makes the time run out now."""
        with trio.fail_after(seconds) as scope:
            yield scope.cancel

    @staticmethod
    @asynccontextmanager
    async def tasks():
        """Gives a function that starts a task, and one that cancels them."""
        async with trio.open_nursery() as nursery:
            yield nursery.start_soon, nursery.cancel_scope.cancel


class Asyncio:
    sleep, current_task = staticmethod(asyncio.sleep), staticmethod(asyncio.current_task)
    TooSlow = TimeoutError

    @staticmethod
    def run(main):
        return asyncio.run(main())

    @staticmethod
    @asynccontextmanager
    async def fail_after(seconds):
        async with asyncio.timeout(seconds) as timeout:
            yield lambda: timeout.reschedule(0)

    @staticmethod
    @asynccontextmanager
    async def tasks():
        async with asyncio.TaskGroup() as group:
            started = []
            yield (
                lambda call, *arguments: started.append(group.create_task(call(*arguments))),
                lambda: [task.cancel() for task in started],
            )


def under_both(test):
    """The test's argument `loop` is the library that runs it."""

    @pytest.mark.parametrize("loop", [Trio, Asyncio], ids=["trio", "asyncio"])
    @functools.wraps(test)
    def run(**arguments):
        arguments["loop"].run(functools.partial(test, **arguments))

    return run


async def until(loop, condition):
    async with loop.fail_after(30):
        while not condition():
            await loop.sleep(0.005)
