"""Seeing transfers, and cancelling them."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import trustme

from ckptserver import CheckpointError, Invalid, NotFound, Unavailable
from ckptserver.model import job as rules
from ckptserver.storage.local.upload import SpoolUpload
from tests.support import wire
from tests.support.commands import as_json, assert_fails, ended, running_ckpt, succeeded
from tests.support.programs import Runs, ends_with, hear_line
from tests.support.proxy import DOWN, UP, Fault
from tests.support.servers import eventually
from tests.support.shadow import FAILED, TMP, Shadow, own_host, read_all
from tests.support.sites import client_of, folder_fleet
from tests.support.spools import put, states

MIB = 1 << 20
BLOCK = os.urandom(MIB)
lengthy = pytest.mark.lengthy


@pytest.fixture
def begin(stack):
    """Runs a call on a thread."""
    pool = ThreadPoolExecutor()
    stack.callback(pool.shutdown, wait=False)
    return pool.submit


def the_transfer(client, state, job="sim", done=0):
    def look():
        return [each for each in client.transfers(job) if each.state == state and each.done >= done]

    return eventually(look)[0]


def assert_cancelled(call, by="alice"):
    with pytest.raises(CheckpointError, match=f"was cancelled by {by}") as raised:
        call()
    assert (raised.value.code, raised.value.retry) == ("cancelled", False)


def stream(client, job="sim", go_on=None, **options):
    """Without end, or with a pause after its first block."""
    with client.upload(job, **options) as upload, upload.open("data") as file:
        file.write(BLOCK)
        if go_on is not None:
            go_on.wait(30)
        for _ in range(3000):
            file.write(BLOCK)
            time.sleep(0.01)


def read_on(client, job="sim", go_on=None):
    with client.checkpoint(job) as saved:
        saved.open("data").read(1)
        if go_on is not None:
            go_on.wait(30)
        for _ in range(300):
            with saved.open("data") as file:
                while file.read(MIB):
                    time.sleep(0.01)


def causes(server):
    return [(each.get("cause"), each.get("cancelled_by")) for each in server.transfers()]


@contextmanager
def stalled(monkeypatch, owner, name):
    """That function waits until the block ends. Gives an event for its being reached."""
    reached, release, real = threading.Event(), threading.Event(), getattr(owner, name)

    def waiting(*arguments, **options):
        reached.set()
        release.wait(30)
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, waiting)
    try:
        yield reached
    finally:
        release.set()


@pytest.mark.parametrize("tls", [False, pytest.param(True, marks=lengthy)], ids=["plain", "tls"])
@pytest.mark.parametrize("state", ["moving", "idle", "queued"])
@pytest.mark.parametrize("work", [stream, read_on])
def test_it_ends_at_once_and_for_good(serve, stack, begin, tmp_path, monkeypatch, work, state, tls):
    flags, scheme, options = [], "ckpt", {}
    if tls:
        (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca")
        issued = authority.issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
        flags, scheme = ["--tls-cert", pem, "--tls-key", pem], "ckpts"
        options["ca_file"] = tmp_path / "ca"
    server = serve(*flags)
    connect = partial(client_of, stack, **options)
    alice = connect(server.token(), address := f"{scheme}://{server.address}")
    root = connect(server.token("root", admin=True), address)
    put(alice, content=BLOCK * 20 if work is read_on else b"earlier")
    if state == "queued":
        for queue in server.daemon.service.transfers._queues.values():
            monkeypatch.setattr(queue, "_slots", 0)
    go_on = threading.Event() if state == "idle" else None
    call = begin(work, alice, go_on=go_on)
    seen = the_transfer(root, state, "alice/sim", done=MIB * (state != "queued"))
    assert seen.position == (1 if state == "queued" else None)

    began = time.monotonic()
    assert root.cancel(seen.id).id == seen.id
    assert root.transfers() == []
    if go_on:
        go_on.set()
    assert_cancelled(partial(call.result, 30), by="root")
    assert time.monotonic() - began < 2
    assert causes(server) == [(None, None), ("cancelled", "root")]
    last = alice.history("sim")[-1].events[-1]
    assert (last["outcome"], last["cancelled_by"]) == ("cancelled", "root")
    assert states(alice) == {1: "good"}
    facts = root.status(owners=True)
    assert [
        facts[f"{way}_{how}"] for way in ("stores", "restores") for how in ("active", "queued")
    ] == [0] * 4
    assert [facts["owners"][0][f"{kind}_bytes"] for kind in ("broken", "under_way")] == [0, 0]


def test_the_list_says_who_from_where_how_far_and_how_fast(server, client, begin):
    token = server.token()
    call = begin(stream, server.client(token=token), label="step", size=4000 * MIB)
    seen = the_transfer(client, "moving", done=4 * MIB)
    assert (seen.job, seen.direction, seen.user, seen.label) == (
        "alice/sim",
        "store",
        "alice",
        "step",
    )
    assert (seen.host, seen.peer, seen.server) == (os.uname().nodename, "127.0.0.1", server.address)
    assert seen.done < seen.total == 4000 * MIB
    assert 0 < seen.rate < 400 * MIB
    assert client.transfers("other") == server.client("bob").transfers() == []
    with pytest.raises(NotFound):
        server.client("bob").cancel(seen.id)
    assert client.cancel(f" {seen.id.upper()}\n").state == "cancelled"
    assert client.cancel(seen.id).id == seen.id  # as after a lost answer
    assert_cancelled(call.result)
    for wrong in ("", "sim", seen.id[:6], 7):
        with pytest.raises(Invalid, match="not a transfer's id"):
            client.cancel(wrong)
    assert put(client) == 1


@pytest.mark.parametrize("fleet", [False, pytest.param(True, marks=lengthy)])
@pytest.mark.parametrize("size", [5, 2 * MIB])
def test_a_cancel_after_the_commit_has_begun_says_so(
    serve, tmp_path, tree, begin, monkeypatch, size, fleet
):
    with stalled(monkeypatch, rules, "commit") as reached:
        client = (folder_fleet(serve, tmp_path, 1)[0] if fleet else serve()).client()
        call = begin(client.store, "sim", tree({"data": "x" * size}))
        assert reached.wait(20)
        (seen,) = client.transfers()
        with pytest.raises(CheckpointError, match="too late") as raised:
            client.cancel(seen.id)
    assert (raised.value.code, call.result().number) == ("too-late", 1)
    with pytest.raises(NotFound, match="nothing was cancelled"):
        client.cancel(seen.id)


@lengthy
@pytest.mark.parametrize("options", [{}, {"label": "step", "part": (0, 1)}])
def test_a_store_that_waits_for_the_disk_hears_at_once_and_never_commits(
    server, client, begin, monkeypatch, options
):
    put(client)
    with stalled(monkeypatch, SpoolUpload, "seal") as reached:
        call = begin(put, client, **options)
        assert reached.wait(20)
        client.cancel(the_transfer(client, "committing").id)
        assert_cancelled(partial(call.result, 2))
        assert [each.state for each in client.transfers()] == ["cancelled"]
    assert server.transfers(2)[1]["cause"] == "cancelled"
    assert states(client) == {1: "good"}


def test_a_background_save_fails_once_and_the_next_is_stored(server, proxy):
    way = proxy(server, stall := Fault(UP, "stall", after=MIB // 2))
    client = server.client(via=way, on_warning=(warnings := []).append)
    with client.upload("sim", background=True) as upload, upload.open("data") as file:
        file.write(BLOCK)
    assert stall.struck.wait(20)
    client.cancel(client.transfers()[0].id)
    assert_cancelled(upload.wait)
    assert "was cancelled" in eventually(lambda: warnings)[0]
    assert put(client) == 1
    assert causes(server) == [("cancelled", "alice"), (None, None)]


@lengthy
def test_a_client_that_reads_nothing_for_long_still_hears_why(server, client):
    """Its socket is full, with half a frame to go, for longer than an error usually waits."""
    put(client, content=BLOCK * 32)
    with wire.logged_in(server) as peer:
        peer.call("restore", job="sim")
        peer.receive()
        peer.send("read", ranges=[["data", 0, 32 * MIB]])
        client.cancel(the_transfer(client, "moving", done=MIB).id)
        time.sleep(2.5)
        error = peer.receive()
    # It has not said that it knows the code `cancelled`.
    assert (error["code"], error["retry"]) == ("limit", False)


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_client_that_never_heard_is_refused_by_every_server(
    serve, proxy, stack, begin, tmp_path, tree, target, direction
):
    first, second = folder_fleet(serve, tmp_path, 2)
    put(owner := client_of(stack, first.token(), second, first), content=BLOCK * 8)
    deaf = Fault(DOWN, "stall", **({"at": "ready"} if direction == UP else {"after": MIB}))
    way = proxy(first, deaf)
    client = client_of(stack, first.token(), way, second)
    source = tree({"data": "x" * MIB})
    call = (
        begin(client.store, "sim", source)
        if direction == UP
        else begin(client.restore, "sim", target)
    )
    assert deaf.struck.wait(20)
    (seen,) = owner.transfers()
    assert owner.cancel(seen.id).server == seen.server == first.address
    way.__exit__()
    assert_cancelled(call.result)
    assert causes(first) == causes(second)[1:] == [("cancelled", "alice")]
    assert states(owner) == {1: "good"}


def test_a_fleets_list_covers_every_server_and_names_the_silent(serve, stack, tmp_path, nowhere):
    first, second = folder_fleet(serve, tmp_path, 2)
    for server, job in ((first, "one"), (second, "two")):
        stack.enter_context(wire.logged_in(server)).begin_store(job)
    alias, warnings = f"localhost:{first.port}", []
    client = client_of(
        stack, first.token(), nowhere, alias, first, second, on_warning=warnings.append
    )
    one, two = client.transfers()
    assert [(each.job, each.server) for each in (one, two)] == [
        ("alice/one", first.address),
        ("alice/two", second.address),
    ]
    assert [f"the transfers of {nowhere} are not listed" in each for each in warnings] == [True]
    assert client.cancel(two.id).job == "alice/two"
    assert [each.id for each in client.transfers()] == [one.id]
    with pytest.raises(Unavailable, match=f"not cancelled: it may be at {nowhere}"):
        client.cancel("0" * 12)
    with pytest.raises(NotFound):
        client_of(stack, first.token(), first, second).cancel("0" * 12)
    first.stop()
    with pytest.raises(Unavailable):
        client_of(stack, first.token(), first, nowhere).transfers()


@lengthy
def test_the_commands(server, proxy, tree):
    assert succeeded(server.ckpt("transfers")) == "no transfers\n"
    way = proxy(server, stall := Fault(UP, "stall", after=MIB))
    with running_ckpt(server, "store", "sim", tree({"data": "x" * 3 * MIB}), via=way) as store:
        assert stall.struck.wait(20)
        eventually(lambda: server.client().transfers()[0].done == MIB)
        (seen,) = as_json(server.ckpt("transfers", "--json"))
        assert (seen["job"], seen["host"], seen["done"]) == ("alice/sim", os.uname().nodename, MIB)
        row = succeeded(server.ckpt("transfers", "sim")).splitlines()[1].split()
        assert row[:5] == [seen["id"], "alice/sim", "store", "alice", seen["host"]]
        assert row[6:10] == ["1.0", "MiB", "3.0", "MiB"]
        assert_fails(server.ckpt("cancel", seen["id"], owner="bob"), 3, "nothing was cancelled")
        assert "cancelled the store of alice/sim" in succeeded(server.ckpt("cancel", seen["id"]))
        assert_fails(ended(store), 1, "was cancelled by alice")


@lengthy
def test_ckpt_run_warns_leaves_that_save_and_stores_the_next(server, client, tmp_path, monkeypatch):
    script = """seq 99999 > new; mv new state; await next
        echo 2 > new; mv new state; await end; exit 1"""
    queue = server.daemon.service.transfers._queues["store"]
    with Runs(server, tmp_path) as runs:
        with monkeypatch.context() as patch:
            patch.setattr(queue, "_slots", 0)
            process = runs.start(script, "--watch", "state")
            client.cancel(the_transfer(client, "queued").id)
        hear_line(process, "the store of alice/sim was cancelled by alice")
        time.sleep(1.5)  # longer than the pause before another try
        assert runs.numbers() == []
        runs.allow("next")
        hear_line(process, "stored checkpoint 1")
        assert runs.stored() == {"state": "2\n"}
        runs.allow("end")
        ends_with(process, 1)


@lengthy
def test_ckpt_run_does_not_start_afresh_when_its_restore_is_cancelled(
    server, client, tmp_path, monkeypatch
):
    put(client, content=BLOCK)
    monkeypatch.setattr(server.daemon.service.transfers._queues["restore"], "_slots", 0)
    with Runs(server, tmp_path) as runs:
        process = runs.start("say began")
        client.cancel(the_transfer(client, "queued").id)
        assert "was cancelled by alice" in ends_with(process, 1)
        assert (runs.said(), runs.numbers()) == ([], [1])


@lengthy
def test_a_legacy_store_is_listed_and_is_told_that_it_has_failed(serve):
    server = serve("--condor", host := own_host())
    root, shadow = server.client(token=server.token("root", admin=True)), Shadow(host)
    shadow.checkpoint(b"earlier")
    with shadow.ask_store(TMP, 2 * MIB).connect() as sock:
        sock.sendall(BLOCK)
        (seen,) = eventually(lambda: [each for each in root.transfers() if each.done == MIB])
        root.cancel(seen.id)
        assert read_all(sock) == FAILED
    assert causes(server)[-1] == ("cancelled", "root")
    assert shadow.restore() == b"earlier"


def test_a_copy_is_listed_and_cancelled_as_a_store(server, client, begin, monkeypatch):
    put(client, content=BLOCK)
    monkeypatch.setattr(server.daemon.service.transfers._queues["store"], "_slots", 0)
    call = begin(client.copy, "sim", "other")
    seen = the_transfer(client, "queued", "other")
    assert [each.id for each in client.transfers()] == [seen.id]
    client.cancel(seen.id)
    assert_cancelled(call.result)
    assert states(client, "other") == {}
