"""What only asyncio can do to the async client: cancel twice, or too late, or close its loop."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import trio

from ckptserver import AsyncClient, NotFound
from ckptserver.client.loops.threads import Threads
from ckptserver.client.store.upload import Upload
from tests.support.loops import Asyncio, until
from tests.support.servers import eventually


def calls():
    return [each for each in threading.enumerate() if each.name == "ckpt-call"]


class Gate:
    """Holds a thread up after it has done its work."""

    def __init__(self, work):
        self.work, self.reached, self.open = work, threading.Event(), threading.Event()

    def __call__(self, *arguments):
        try:
            return self.work(*arguments)
        finally:
            self.reached.set()
            assert self.open.wait(30)

    async def cancel_in_vain(self, task):
        await until(Asyncio, self.reached.is_set)
        for _ in range(2):
            task.cancel()
            assert (await asyncio.wait([task], timeout=0.01))[1] == {task}
        self.open.set()
        with pytest.raises(asyncio.CancelledError):
            await task


@pytest.mark.parametrize("held_in", ["__enter__", "__exit__"])
def test_a_block_is_cleaned_up_however_often_it_is_cancelled(server, monkeypatch, held_in):
    gate = Gate(getattr(Upload, held_in))
    monkeypatch.setattr(Upload, held_in, lambda *arguments: gate(*arguments))

    async def store():
        async with AsyncClient(server.address, token=server.token()) as client, client.upload("a"):
            asyncio.current_task().cancel()

    async def main():
        await gate.cancel_in_vain(asyncio.create_task(store()))

    asyncio.run(main())
    assert [(each["kind"], each["cause"]) for each in server.transfers(1)] == [("R F", "aborted")]


def test_an_error_neither_hides_a_cancellation_nor_is_lost(client, caplog):
    async def main():
        gate = Gate(lambda: client.list("absent"))
        await gate.cancel_in_vain(asyncio.create_task(Threads().run(gate)))

    asyncio.run(main())
    assert NotFound.__name__ in caplog.text


def test_calls_leave_the_default_executor_free_and_end_with_their_timeout(nowhere):
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        async with AsyncClient(nowhere, timeout="10m") as client:
            waiting = [asyncio.create_task(client.list("sim")) for _ in range(3)]
            await until(Asyncio, lambda: len(calls()) == 3)
            assert await asyncio.to_thread(lambda: "free") == "free"
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*waiting), 0.01)

    asyncio.run(main())
    eventually(lambda: not calls())


def test_a_call_ends_when_its_loop_is_closed_under_it(nowhere, tree):
    loop, client = asyncio.new_event_loop(), AsyncClient(nowhere, timeout="10m")
    loop.set_exception_handler(lambda *_: None)
    storing = client.store("sim", tree({"a": "1"}), progress=lambda _: loop.stop())
    task = loop.create_task(storing)
    loop.run_forever()
    loop.close()
    eventually(lambda: not calls())
    assert not task.done()
    with suppress(RuntimeError):  # asyncio cannot tidy up without its loop
        storing.close()


def test_trio_is_served_inside_a_task_of_asyncio_as_in_a_notebook(server):
    async def inner():
        async with AsyncClient(server.address, token=server.token()) as client:
            return await client.jobs()

    async def cell():
        return trio.run(inner)

    assert asyncio.run(cell()) == []
