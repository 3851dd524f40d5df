"""Blocking work on a lane's threads."""

import errno
import threading

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from ckptserver import CheckpointError
from ckptserver.service import threads
from ckptserver.service.threads import Lane


async def test_work_waits_in_order_for_a_thread_and_each_gets_its_own_result():
    lane, go, order, results = Lane(1), threading.Event(), [], {}

    def work(index):
        go.wait()
        order.append(index)
        return -index

    async def run(index):
        results[index] = await lane.run(work, index)

    async with trio.open_nursery() as nursery:
        for index in range(20):
            nursery.start_soon(run, index)
            await wait_all_tasks_blocked()
        go.set()
    assert order == list(range(20))
    assert results == {index: -index for index in order}
    assert lane.busy == 0


async def test_cancelling_withdraws_work_that_waits_and_waits_for_work_that_has_begun():
    lane, began, go, done = Lane(1), threading.Event(), threading.Event(), []

    def first():
        began.set()
        go.wait()
        done.append("first")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(lane.run, first)
        await trio.to_thread.run_sync(began.wait)
        nursery.start_soon(lane.run, done.append, "second")
        await wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
        go.set()
    assert done == ["first"]


async def test_work_gets_past_a_thread_that_is_stuck(monkeypatch):
    monkeypatch.setattr(threads, "_OVERDUE_SECONDS", 0.01)
    lane, freed = Lane(1), threading.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lane.run, freed.wait, 20)
        await wait_all_tasks_blocked()
        assert await lane.run(lambda: lane.busy) == 2
        freed.set()


async def test_a_disks_error_becomes_the_servers_and_the_lane_goes_on():
    def fail():
        raise OSError(errno.EIO, "Input/output error")

    lane = Lane(1)
    with pytest.raises(CheckpointError, match="Input/output error"):
        await lane.run(fail)
    assert await lane.run(int, "7") == 7


async def test_without_threads_work_is_refused_but_clearing_up_is_done(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threads, "start_thread_soon", refuse)
    lane, done = Lane(1), []
    with pytest.raises(CheckpointError, match="out of threads"):
        await lane.run(done.append, "work")
    await lane.run_surely(done.append, "clearing up")
    assert done == ["clearing up"]
