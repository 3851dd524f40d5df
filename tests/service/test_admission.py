"""Who gets a slot. The rules run on a virtual clock; the last tests use a real daemon."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import trio

from ckptserver import Superseded, Unavailable
from ckptserver.model.names import Job
from ckptserver.service import admission
from ckptserver.service.access import Caller, Identity
from ckptserver.service.admission import TICK_SECONDS, Admission
from ckptserver.service.transfer.record import STORE, Transfer
from tests.support.crash.calls import intercepted
from tests.support.proxy import Proxy
from tests.support.servers import eventually
from tests.support.trees import MIB, contents, noise
from tests.support.wire import logged_in

GIB = 1024 * MIB


class Crowd:
    def __init__(self, slots):
        self.waits = []
        self.queue = Admission(slots, self.waits.append)
        self.rates = {}

    def enter(self, name, owner="alice", size=GIB, deadline=None, rate=100 * MIB, peer_bound=True):
        caller = Caller("127.0.0.1", Identity(owner))
        transfer = Transfer(STORE, Job(owner, name), caller, lambda: peer_bound, expected=size)
        turn = self.queue.enter(transfer, deadline)
        self.rates[turn] = rate
        return turn

    @property
    def running(self):
        return sorted(turn.transfer.job.name for turn in self.queue.running)

    async def pass_time(self, seconds):
        for _ in range(round(seconds / TICK_SECONDS)):
            await trio.sleep(TICK_SECONDS)
            for turn in (*self.queue.running, *self.queue.slow):
                turn.transfer.settled += int(self.rates[turn] * TICK_SECONDS)
            self.queue.tick()

    def order_of_service(self):
        served = []
        while self.queue.running:
            (turn,) = self.queue.running
            served.append(turn.transfer.job.name)
            turn.leave()
        return served


@pytest.fixture
def crowd():
    return Crowd(slots=1)


async def test_the_earliest_deadline_goes_first(autojump_clock, crowd):
    crowd.enter("running")
    for name, deadline in (("none", None), ("late", 600), ("soon", 30), ("middle", 60)):
        crowd.enter(name, owner=name, deadline=deadline)
    await trio.sleep(20)
    assert crowd.order_of_service() == ["running", "soon", "middle", "late", "none"]
    assert not crowd.queue.busy


async def test_owners_take_turns_however_many_each_has_queued(autojump_clock, crowd):
    for name in ("a1", "a2", "a3", "a4", "b1", "b2", "c1"):
        crowd.enter(name, owner=name[0])
    assert crowd.order_of_service() == ["a1", "b1", "c1", "a2", "b2", "a3", "a4"]


@pytest.mark.parametrize("deadline", [None, 600])
async def test_deadlines_cannot_starve_another_owner(autojump_clock, crowd, deadline):
    crowd.enter("a0", deadline=100)
    crowd.enter("patient", owner="bob", deadline=deadline)
    for index in range(1, 30):
        crowd.enter(f"a{index}", deadline=100)
    await trio.sleep(11)
    assert crowd.order_of_service()[:3] == ["a0", "a1", "patient"]


async def test_a_slow_sender_steps_aside_and_queues_again_when_it_speeds_up(autojump_clock, crowd):
    slow, fast = crowd.enter("slow", rate=100_000), crowd.enter("fast")
    await crowd.pass_time(0.3)
    assert (crowd.running, slow.queued) == (["fast"], False)
    crowd.rates[slow] = 100 * MIB
    await crowd.pass_time(0.5)
    assert (crowd.running, slow.queued) == (["fast"], True)
    fast.leave()
    assert crowd.running == ["slow"]


async def test_an_idle_transfer_gives_up_its_slot_and_takes_it_back(autojump_clock, crowd):
    pausing, _ = crowd.enter("pausing"), crowd.enter("later")
    pausing.rest()
    assert crowd.running == ["later"]
    crowd.queue.wake(pausing)
    await crowd.pass_time(2)
    assert crowd.running == ["pausing"]


async def test_a_slow_disk_does_not_let_more_in(autojump_clock, crowd):
    crowd.enter("first", rate=100_000, peer_bound=False)
    crowd.enter("second")
    await crowd.pass_time(5)
    assert crowd.running == ["first"]


async def test_one_owner_cannot_fill_the_room_for_slow_transfers(
    autojump_clock, crowd, monkeypatch
):
    monkeypatch.setattr(admission, "_MAX_SLOW_PER_OWNER", 3)
    for index in range(10):
        crowd.enter(f"stalled{index}", rate=0)
    await crowd.pass_time(5)
    assert len(crowd.queue.slow) == 3
    crowd.enter("honest", owner="bob")
    await crowd.pass_time(1)
    assert crowd.running == ["honest"]


async def test_a_small_checkpoint_does_not_wait_for_huge_ones(autojump_clock, crowd):
    for name in ("huge1", "huge2", "huge3"):
        crowd.enter(name, size=100 * GIB)
    small = crowd.enter("small", size=MIB, rate=MIB * 2)
    await crowd.pass_time(0.6)
    assert crowd.running == ["small"]
    small.leave()
    assert crowd.order_of_service() == ["huge1", "huge2", "huge3"]


async def test_a_short_stream_does_not_wait_for_a_huge_store(autojump_clock, crowd):
    crowd.enter("huge", size=100 * GIB)
    crowd.enter("stream", size=None)
    await crowd.pass_time(0.6)
    assert crowd.running == ["stream"]


async def test_deadlines_do_not_take_the_last_slot_of_another_owner(autojump_clock):
    crowd = Crowd(slots=2)
    crowd.enter("patient", owner="bob", size=100 * GIB)
    for name in ("a1", "a2"):
        crowd.enter(name, size=100 * GIB, deadline=30)
    await crowd.pass_time(3)
    assert crowd.running == ["a1", "patient"]


async def test_transfers_of_one_size_finish_one_by_one(autojump_clock, crowd):
    for name in ("first", "second"):
        crowd.enter(name, size=10 * GIB)
    await crowd.pass_time(60)
    assert (crowd.running, crowd.waits) == (["first"], [0])


async def test_a_deadline_takes_the_slot_of_a_transfer_without_one(autojump_clock, crowd):
    crowd.enter("periodic")
    crowd.enter("evicted", deadline=30)
    await crowd.pass_time(0.6)
    assert crowd.running == ["evicted"]


async def test_an_owner_with_every_slot_gives_one_up(autojump_clock):
    crowd = Crowd(slots=3)
    for name in ("a1", "a2", "a3", "b1", "b2"):
        crowd.enter(name, owner=name[0], size=100 * GIB)
    await crowd.pass_time(5)
    assert [name[0] for name in crowd.running] == ["a", "a", "b"]


@pytest.fixture
def jammed(serve, stack, monkeypatch):
    """A server whose one store slot is held for good, by the peer that comes with it."""
    monkeypatch.setattr(admission, "_WINDOW_SECONDS", 1e9)
    monkeypatch.setattr(admission, "_QUANTUM_SECONDS", 1e9)
    server = serve("--max-stores", 1)
    with server.client().upload("old") as upload, upload.open("data") as file:
        file.write(b"old")
    holder = stack.enter_context(logged_in(server))
    assert holder.begin_store("holder")["type"] == "ready"
    return server, holder


def queued(server):
    return server.metric("ckptserver_transfers_queued", direction="store")


def test_a_queued_store_says_so_holds_nothing_and_then_runs(jammed, tree, target):
    (server, holder), seen, files = jammed, [], {"image": noise(2 * MIB)}
    with ThreadPoolExecutor() as pool:
        storing = pool.submit(server.client().store, "sim", tree(files), progress=seen.append)
        eventually(lambda: seen)
        assert (seen[0].phase, seen[0].position, queued(server)) == ("queued", 1, 1)
        assert not os.listdir(server.spool / "uploads")
        assert server.client().restore("old", target).files == 1
        assert holder.call("commit", files=0, bytes=0)["type"] == "ok"
        assert storing.result().number == 1
    assert server.metric("ckptserver_queue_wait_seconds_sum", direction="store") > 0
    assert [line["job"] for line in server.transfers(4) if "waited" in line] == ["alice/sim"]
    server.client().restore("sim", target, exact=True)
    assert contents(target) == files


@pytest.mark.lengthy
def test_ckpt_says_that_it_is_queued_and_gives_up_at_its_deadline(jammed, tree):
    server, _ = jammed
    result = server.ckpt("store", "sim", tree({"a": noise(MIB)}), "--deadline", "2s")
    assert result.returncode == 4
    assert "queued at the server, in place 1" in result.stderr
    assert "deadline" in result.stderr
    assert server.transfers(2)[1]["kind"] == "R F"
    assert queued(server) == 0


def test_a_store_that_breaks_in_the_queue_keeps_its_run(jammed, tree):
    server, _ = jammed

    def replace_the_run(progress):
        if progress.phase == "queued":
            for connection in proxy._sockets:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            server.client().start("sim")

    with Proxy(server) as proxy, pytest.raises(Superseded):
        server.client(via=proxy).store("sim", tree({"a": noise(MIB)}), progress=replace_the_run)


def test_a_queue_that_stands_still_times_out(jammed, tree):
    with pytest.raises(Unavailable, match="no progress"):
        jammed[0].client(timeout=1).store("sim", tree({"a": noise(MIB)}))


def test_a_small_store_queues_too_while_the_threads_are_busy(jammed, tree):
    (server, holder), freed = jammed, threading.Event()
    server.daemon.service._lanes.bulk._threads = 1

    def stuck(name, call):
        freed.wait(20)
        return call()

    with ThreadPoolExecutor() as pool, intercepted(["rename"], stuck):
        first = pool.submit(server.client().store, "first", tree({"a": "a"}))
        eventually(lambda: [each for each in server.client().transfers() if each.done])
        second = pool.submit(server.client().store, "second", tree({"a": "a"}))
        eventually(lambda: queued(server))
        freed.set()
        assert holder.call("commit", files=0, bytes=0)["type"] == "ok"
        assert first.result().number == second.result().number == 1


def test_a_small_store_needs_no_turn_until_it_turns_out_large(jammed, tree):
    server, holder = jammed
    assert server.client().store("sim", tree({"a": "a"})).number == 1
    with logged_in(server) as peer:
        assert peer.begin_store("sim")["type"] == "ready"
        peer.send_file("a", b"still small")
        assert peer.call("commit", files=1, bytes=11)["number"] == 2
        assert peer.begin_store("sim", upload="v" * 32)["type"] == "ready"
        peer.send_file("a", noise(65 << 10))
        peer.send("commit", files=1, bytes=65 << 10)
        eventually(lambda: queued(server))
        assert len(server.client().list("sim")) == 2
        assert holder.call("commit", files=0, bytes=0)["type"] == "ok"
        assert peer.receive()["number"] == 3


def test_a_stalled_sender_does_not_hold_up_the_next(serve, tree):
    server = serve("--max-stores", 1)
    with logged_in(server) as stalled:
        assert stalled.begin_store("stalled")["type"] == "ready"
        assert server.client().store("sim", tree({"a": noise(MIB)})).number == 1
        stalled.send_file("late", b"late")
        assert stalled.call("commit", files=1, bytes=4)["number"] == 1
