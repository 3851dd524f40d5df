"""Crowds and shortages: the real daemon sheds load, lives, and gives everything back."""

import resource
import subprocess
import sys

import pytest

from ckptserver import Unavailable
from tests.support.crowds import DATA_BYTES, crowd, descriptors, prepared, quiet_descriptors, usage
from tests.support.servers import eventually
from tests.support.spools import get, put, states
from tests.support.trees import MIB
from tests.support.wire import logged_in


@pytest.mark.lengthy
def test_a_crowd_holds_up_nobody_and_leaves_no_descriptor(spawn):
    server = prepared(spawn())
    before = quiet_descriptors(server)
    crowd(server, idle=200, stalled=14)
    eventually(lambda: descriptors(server) <= before)
    assert server.metric("ckptserver_spool_reserved_bytes") == 0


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
        from ckptserver.system.accounts import account_name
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
