"""The client for asyncio and for trio."""

import inspect
import threading
from functools import partial

import pytest

from ckptserver import AsyncClient, Client, Invalid, NotFound, Unavailable
from tests.support.loops import Asyncio, Trio, under_both, until
from tests.support.proxy import DOWN, UP, Fault, Proxy
from tests.support.servers import eventually
from tests.support.trees import MIB, contents, make_tree, noise, snapshot


def connect(server, via=None):
    return AsyncClient((via or server).address, token=server.token(), timeout="10m")


async def cancel_when(loop, event, call, *arguments):
    async with loop.tasks() as (start, cancel):
        start(call, *arguments)
        await until(loop, event.is_set)
        cancel()


def test_it_has_every_call_of_the_blocking_client():
    for name in {name for name in vars(Client) if not name.startswith("_")} - {"close"}:
        ours, theirs = getattr(AsyncClient, name), getattr(Client, name)
        assert inspect.signature(ours) == inspect.signature(theirs)
    assert inspect.signature(AsyncClient) == inspect.signature(Client)


@under_both
async def test_many_jobs_store_and_restore_at_once(loop, server, tree, target):
    async def round_trip(client, name):
        assert (await client.store(name, tree({"a": name}))).number == 1
        await client.restore(name, to=target / name)
        await client.remove(name)
        with pytest.raises(NotFound):
            await client.list(name)

    async with connect(server) as client, loop.tasks() as (start, _):
        for index in range(10):
            start(round_trip, client, str(index))
    assert contents(target) == {f"{index}/a": b"%d" % index for index in range(10)}


@under_both
async def test_files_are_written_and_read_and_callbacks_run_in_the_task(loop, server):
    data, tasks = noise(2 * MIB), set()

    def note(progress):
        tasks.add(loop.current_task())

    async with connect(server) as client:
        async with client.upload("sim", progress=note) as upload, upload.open("a") as file:
            await file.write(data)
        assert upload.result.bytes == len(data)
        async with client.checkpoint("sim", progress=note) as saved, saved.open("a") as file:
            await file.seek(-3, 2)
            assert (await file.read(), await file.tell()) == (data[-3:], len(data))
    assert tasks == {loop.current_task()}


@under_both
async def test_a_cancelled_store_commits_nothing(loop, server, proxy, tree):
    stall = Fault(UP, "stall", after=MIB)
    async with connect(server, proxy(server, stall)) as client:
        await cancel_when(loop, stall.struck, client.store, "sim", tree({"a": noise(3 * MIB)}))
        assert (await client.store("sim", tree({"a": "1"}))).number == 1


@under_both
async def test_a_cancelled_restore_leaves_its_target(loop, server, client, proxy, tree, target):
    client.store("sim", tree({"a": noise(3 * MIB)}))
    make_tree(target, {"a": "old"})
    before, stall = snapshot(target), Fault(DOWN, "stall", after=MIB + 1)
    async with connect(server, proxy(server, stall)) as slow:
        await cancel_when(loop, stall.struck, slow.restore, "sim", target)
    assert snapshot(target) == before


@under_both
async def test_retrying_can_be_cancelled(loop, nowhere):
    async with AsyncClient(nowhere, timeout="10m") as client:
        with pytest.raises(loop.TooSlow):
            async with loop.fail_after(0.1):
                await client.list("sim")


@under_both
async def test_an_error_in_a_callback_ends_the_call(loop, server, tree):
    async with connect(server) as client:
        with pytest.raises(ZeroDivisionError):
            await client.store("sim", tree({"a": "1"}), progress=lambda _: 1 / 0)
        assert await client.jobs() == []


@pytest.mark.parametrize("file_is_open", [True, False])
@under_both
async def test_an_upload_cancelled_in_its_block_is_aborted(loop, server, file_is_open):
    async with connect(server) as client:
        with pytest.raises(loop.TooSlow):  # noqa: PT012
            async with loop.fail_after(60) as cancel, client.upload("sim") as upload:
                async with upload.open("a") as file:
                    await file.write(b"half")
                    if file_is_open:
                        cancel()
                if not file_is_open:
                    cancel()
    assert upload.result is None
    assert [(each["kind"], each["cause"]) for each in server.transfers(1)] == [("R F", "aborted")]


@under_both
async def test_a_read_that_was_cancelled_cannot_go_on_from_the_wrong_place(
    loop, server, client, tree
):
    client.store("sim", tree({"image": noise(20 * MIB)}))
    stall = Fault(DOWN, "stall", after=18 * MIB)
    with Proxy(server, stall) as proxy:
        async with (
            AsyncClient(proxy.address, token=server.token()) as reader,
            reader.checkpoint("sim") as saved,
            saved.open("image") as file,
        ):
            await cancel_when(loop, stall.struck, file.read, 20 * MIB)
            with pytest.raises(Invalid, match="open it again"):
                await file.read(MIB)


async def save_in_the_background(client, **options):
    async with client.upload("sim", background=True, **options) as upload, upload.open("a") as file:
        await file.write(b"x" * 3 * MIB)
        await file.truncate(2 * MIB)
        await file.seek(0)
        await file.write(b"head")
    return upload


@under_both
async def test_a_background_save_outlives_a_cancelled_wait_and_close(loop, server, proxy):
    stall, threads = Fault(UP, "stall", after=MIB), set()
    client = connect(server, proxy(server, stall))
    upload = await save_in_the_background(
        client, progress=lambda _: threads.add(threading.current_thread())
    )
    with pytest.raises(loop.TooSlow):
        async with loop.fail_after(0.01):
            await upload.wait()
    with pytest.raises(loop.TooSlow):
        async with loop.fail_after(0):
            await client.aclose()
    stall.release.set()
    await client.aclose()
    assert upload.result.bytes == (await upload.wait()).bytes == 2 * MIB
    assert threads == {threading.current_thread()}


@under_both
async def test_closing_raises_the_error_of_a_background_save(loop, nowhere):
    warnings = []
    with pytest.raises(Unavailable, match="background save"):
        async with AsyncClient(nowhere, timeout=0, on_warning=warnings.append) as client:
            await save_in_the_background(client)
    await until(loop, lambda: any("background save" in each for each in warnings))


@pytest.mark.parametrize("loop", [Trio, Asyncio])
def test_a_background_save_outlives_its_loop(loop, server, proxy):
    stall, done = Fault(UP, "stall", after=0), []
    client = connect(server, proxy(server, stall))
    loop.run(partial(save_in_the_background, client, run=0, progress=lambda p: done.append(p.done)))
    stall.release.set()
    eventually(lambda: 2 * MIB in done)
    loop.run(client.aclose)
    assert server.client().list("sim")[0].bytes == 2 * MIB
