"""Crowds and shortages: the real daemon sheds load, lives, and gives everything back."""

import os
import re
import resource
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from ckptserver import Unavailable
from ckptserver.server.connections import raise_descriptor_limit
from tests.support.servers import eventually
from tests.support.spools import get, put, states
from tests.support.trees import MIB, noise
from tests.support.wire import DATA, frame, logged_in

DATA_BYTES = noise(8 * MIB)


def usage(server, name):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"^{name}:\s+(\d+)", status, re.M)[1])


def descriptors(server):
    return len(os.listdir(f"/proc/{server.process.pid}/fd"))


def quiet_descriptors(server):
    """The least of a few looks, since the daemon's upkeep opens a file now and then."""
    eventually(lambda: server.metric("ckptserver_connections") == 0)
    return min(time.sleep(0.02) or descriptors(server) for _ in range(5))


def figures(server):
    memory = usage(server, "VmRSS") / 1024
    return (
        f"{descriptors(server)} descriptors, {usage(server, 'Threads')} threads, {memory:.0f} MiB"
    )


def stall(peer, index):
    """Half are stores that stop inside a block, and half restores that nobody reads."""
    if index % 2:
        peer.send("restore", job="sim")
        peer.send("read", ranges=[["data", 0, len(DATA_BYTES)]])
    else:
        assert peer.begin_store(f"stalled{index}")["type"] == "ready"
        peer.send("file", path="data", mode=0o644, mtime_ns=0)
        block = frame(DATA, DATA_BYTES[:MIB])
        peer.socket.sendall(block + block[:-1])


def crowd(server, idle, stalled):
    """Returns how long an honest store and a scrape took in the midst of it."""
    with ExitStack() as stack:
        for _ in range(idle):
            stack.enter_context(logged_in(server))
        for index in range(stalled):
            stall(stack.enter_context(logged_in(server)), index)
        eventually(lambda: server.metric("ckptserver_transfers_slow") == stalled, 60)
        began = time.monotonic()
        with server.client("bob") as client:
            put(client, content=DATA_BYTES, delta=False)
            stored = time.monotonic()
            assert server.metric("ckptserver_connections") == idle + stalled + 1
            scraped = time.monotonic()
            assert get(client) == DATA_BYTES
        return f"store {stored - began:.2f} s, scrape {scraped - stored:.3f} s, {figures(server)}"


def prepared(server):
    with server.client() as client:
        put(client, content=DATA_BYTES)
    return server


def test_a_crowd_holds_up_nobody_and_leaves_no_descriptor(spawn):
    server = prepared(spawn())
    before = quiet_descriptors(server)
    crowd(server, idle=200, stalled=14)
    eventually(lambda: descriptors(server) <= before)
    assert server.metric("ckptserver_spool_reserved_bytes") == 0


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_after_5000_idle_and_200_stalled_all_is_given_back(spawn):
    assert raise_descriptor_limit() >= 10_500, "raise `ulimit -Hn` for this test"
    server = prepared(spawn("--expire-uploads", "1s"))
    before = quiet_descriptors(server)
    threads = usage(server, "Threads")
    print(f"\nbefore: {figures(server)}")
    for _ in range(int(os.environ.get("SOAK_ROUNDS", 3))):
        print(f"during: {crowd(server, idle=5000, stalled=200)}")
        eventually(lambda: descriptors(server) <= before, 60)
        eventually(lambda: usage(server, "Threads") <= threads, 60)
        print(f"after:  {figures(server)}")
    assert not server.events("internal-error")


@pytest.mark.parametrize("spare", [0, 1, 2])
def test_out_of_descriptors_idle_connections_make_way(spawn, stack, spare):
    server = prepared(spawn())
    before = quiet_descriptors(server)
    for _ in range(40):
        stack.enter_context(logged_in(server, "bob"))
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (before + 40 + spare,) * 2)
    client = server.client(timeout=10)
    assert get(client) == DATA_BYTES
    assert put(client) == 2
    assert states(client) == {1: "good", 2: "good"}
    assert server.metric("ckptserver_connections_refused_total", reason="overload") > 0


def test_out_of_descriptors_the_answer_is_busy_and_never_none_or_damaged(spawn):
    server = spawn()
    with server.client(None) as client:
        owner = client.status()["owner"]
        put(client)
    pid, before = server.process.pid, quiet_descriptors(server)
    _, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    answers = set()
    for spare in range(1, 12):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (before + spare, hard))
        try:
            with server.client(None, timeout=0) as client:
                assert client.status()["owner"] == owner
                answers.add(get(client))
        except Unavailable as error:
            answers.add(error.code)
        eventually(lambda: descriptors(server) <= before)
    assert answers - {"unavailable"} == {"busy", b"state"}
    assert server.metric("ckptserver_damaged_checkpoints_total") == 0


def test_a_user_is_not_taken_for_another_when_the_look_up_fails():
    script = """if True:
        import os, resource
        from ckptserver.host.accounts import account_name
        print(account_name(0), account_name(1234567))
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        try:
            print(account_name(1234567))
        except OSError:
            print("failed")
    """
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.stdout.split() == ["root", "1234567", "failed"], ran.stderr


def test_out_of_threads_the_answer_is_busy_and_the_daemon_recovers(spawn):
    # Root has no limit of processes, so here each thread's stack is too big to map.
    server = spawn(prefix=("prlimit", f"--stack={1 << 30}"))
    pid = server.process.pid
    unlimited = resource.prlimit(pid, resource.RLIMIT_AS)
    tight = (usage(server, "VmSize") << 10) + 512 * MIB
    resource.prlimit(pid, resource.RLIMIT_AS, (tight, unlimited[1]))
    with pytest.raises(Unavailable, match="thread"):
        put(server.client(timeout=0), content=DATA_BYTES)
    eventually(lambda: server.metric("ckptserver_transfers_active") == 0)
    resource.prlimit(pid, resource.RLIMIT_AS, unlimited)
    put(server.client(), content=DATA_BYTES)
    assert get(server.client()) == DATA_BYTES
    assert not server.events("internal-error")
