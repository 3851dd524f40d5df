"""Quotas and free space."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptserver import CheckpointError, NoSpace
from ckptserver.storage.interface import Space
from tests.support.servers import eventually
from tests.support.spools import get, put, states
from tests.support.trees import MIB, contents, noise
from tests.support.wire import logged_in

RESERVED = "ckptserver_spool_reserved_bytes"


def break_an_upload(server, size, owner="alice"):
    with logged_in(server, owner) as peer:
        assert peer.begin_store("broken")["type"] == "ready"
        peer.send_file("data", noise(size))
        peer.socket.shutdown(1)
        eventually(lambda: not server.daemon.service.transfers)


def test_the_quota_holds_to_the_byte_for_each_owner_and_across_a_restart(serve):
    server = serve("--quota", 1000)
    client = server.client()
    put(client, "a", b"x" * 600)
    server.restart()
    with pytest.raises(NoSpace, match=r"alice's quota of 1000 B .*600 B in use"):
        put(client, "b", b"x" * 401)
    put(client, "b", b"x" * 400)
    put(server.client("bob"), "b", b"x" * 1000)
    client.remove("a")
    put(client, "c", b"x" * 600)


@pytest.mark.parametrize("keep", [1, 2, 3])
def test_the_quota_credits_the_checkpoint_that_is_about_to_be_pruned(serve, keep):
    client = serve("--quota", 100 * keep, "--keep", keep).client()
    for _ in range(keep + 2):
        put(client, content=b"x" * 100)
    with pytest.raises(NoSpace):
        put(client, content=b"x" * 101)
    assert list(states(client)) == list(range(3, keep + 3))


def test_one_job_cannot_spend_what_another_has_yet_to_prune(serve):
    client = serve("--quota", 1000, "--keep", 1).client()
    put(client, "big", b"x" * 1000)
    with client.upload("big", size=1) as upload, upload.open("data") as file:
        with pytest.raises(NoSpace):
            put(client, "other", b"x" * 900)
        file.write(b"x")
    put(client, "other", b"x" * 900)


def test_a_checkpoint_that_is_removed_meanwhile_is_not_credited_twice(serve):
    client = serve("--quota", 1000, "--keep", 1).client()
    put(client, content=b"x" * 1000)

    def overfill():
        with client.upload("sim") as upload, upload.open("data") as file:
            client.remove("sim", number=1)
            file.write(b"x" * 1001)

    with pytest.raises(NoSpace):
        overfill()


def test_usage_is_right_when_a_removal_overtakes_a_commit(serve, monkeypatch):
    server = serve("--quota", 1000)
    client, spool = server.client(), server.daemon.spool
    update, committed, removed = spool.update, threading.Event(), threading.Event()

    def slow_to_return(job, transition, upload=None):
        state = update(job, transition, upload)
        if upload:
            committed.set()
            removed.wait(20)
        return state

    monkeypatch.setattr(spool, "update", slow_to_return)
    with ThreadPoolExecutor() as pool:
        storing = pool.submit(put, client, "gone", b"x" * 1000)
        assert committed.wait(20)
        client.remove("gone")
        removed.set()
        storing.result()
    assert put(client, content=b"x" * 1000) == 1


def test_room_is_promised_once_and_given_back(serve):
    server = serve("--quota", 1000)
    with logged_in(server) as peer:
        assert peer.begin_store("first", size=600)["type"] == "ready"
        assert server.metric(RESERVED) == 600
        with pytest.raises(NoSpace):
            put(server.client(), content=b"x" * 600)
    eventually(lambda: server.metric(RESERVED) == 0)
    put(server.client(), content=b"x" * 600)


@pytest.mark.parametrize(("flag", "value"), [("--quota", "1MiB"), ("--min-free", "1000T")])
def test_a_store_that_cannot_fit_is_refused_before_its_bytes_travel(server, tree, flag, value):
    put(server.client())
    server.flags += [flag, value]
    server.restart()
    refused = server.ckpt("store", "sim", tree({"data": noise(2 * MIB)}))
    assert refused.returncode == 6
    assert flag.strip("-") in refused.stderr
    line = server.transfers(2)[1]
    assert (line["kind"], line["bytes"], line["cause"]) == ("R F", 0, "no-space")
    assert get(server.client()) == b"state"
    server.client().remove("sim")


def test_min_free_counts_what_is_promised_to_others(serve):
    free = shutil.disk_usage(serve().spool).free
    server = serve("--min-free", free // 2)
    with logged_in(server) as first, logged_in(server, "bob") as second:
        assert first.begin_store("sim", size=free // 3)["type"] == "ready"
        assert second.begin_store("sim", size=free // 3)["code"] == "no-space"


def test_holes_cost_no_quota(serve, tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.write(b"island")
        file.truncate(100 * MIB)
    client = serve("--quota", "2MiB").client()
    assert client.store("sim", tmp_path / "sparse").bytes == 100 * MIB
    assert client.jobs()[0].bytes == MIB


@pytest.mark.parametrize("size", [None, 3 * MIB + 1])
def test_a_stream_is_stopped_at_the_quota_whatever_it_announced(serve, size):
    server = serve("--quota", "3MiB")
    with logged_in(server) as peer:
        assert peer.begin_store("sim", size=size, stored_size=0)["type"] == "ready"
        peer.send_file("data", noise(3 * MIB + 1), size=size)
        assert peer.receive()["code"] == "no-space"
    assert not os.listdir(server.spool / "uploads")
    assert put(server.client(), content=noise(3 * MIB), size=None) == 1


def test_a_short_stream_does_not_hoard_the_quota(serve):
    server = serve("--quota", "70MiB")
    with logged_in(server) as stream, logged_in(server) as other:
        stream.begin_store("stream")
        stream.send_file("data", noise(MIB), size=None)
        eventually(lambda: server.metric(RESERVED))
        assert other.begin_store("sim", size=60 * MIB)["type"] == "ready"


def test_a_broken_upload_gives_way_only_to_a_store_that_then_fits(serve):
    server = serve("--quota", "3MiB")
    break_an_upload(server, 2 * MIB)
    with pytest.raises(NoSpace):
        put(server.client(), content=noise(4 * MIB))
    assert os.listdir(server.spool / "uploads")
    put(server.client(), content=noise(3 * MIB))
    assert not os.listdir(server.spool / "uploads")


def test_a_short_disk_takes_back_broken_uploads(serve, monkeypatch):
    server = serve("--min-free", 0)
    break_an_upload(server, 2 * MIB, "bob")

    def space():
        used = sum(len(os.listdir(server.spool / name)) for name in ("uploads", "trash"))
        return Space(0 if used > 1 else 10 * MIB, 10 * MIB)

    monkeypatch.setattr(server.daemon.spool, "space", space)
    assert put(server.client()) == 1


def test_an_abandoned_upload_expires(serve):
    server = serve("--expire-uploads", "200ms")
    break_an_upload(server, 2 * MIB)
    eventually(lambda: server.metric("ckptserver_expired_total", kind="upload") == 1)
    eventually(
        lambda: not os.listdir(server.spool / "uploads") + os.listdir(server.spool / "trash")
    )


def test_status_shows_each_owner_to_an_admin_and_only_to_an_admin(serve):
    server = serve("--quota", 1000)
    put(server.client(), "a", b"x" * 100)
    put(server.client(), "b", b"x" * 150)
    put(server.client("bob"), "a", b"x" * 7)
    everyone = json.loads(server.ckpt("status", "--owners", "--json", owner=None).stdout)["owners"]
    assert [(o["owner"], o["jobs"], o["bytes"]) for o in everyone] == [
        ("alice", 2, 250),
        ("bob", 1, 7),
    ]
    own = server.ckpt("status", "--owners").stdout
    assert own.splitlines()[-1].split() == ["alice", "2", "2", "250", "B", "25%"]
    assert "bob" not in own


def test_no_create_refuses_an_empty_mount_point_and_takes_a_spool(serve, tmp_path):
    (tmp_path / "spool").mkdir()
    with pytest.raises(CheckpointError, match="is its disk mounted"):
        serve("--no-create")
    assert contents(tmp_path) == {}
    server = serve()
    server.flags += ["--no-create"]
    server.restart()
    assert put(server.client()) == 1


def test_a_hopeless_store_costs_nobody_a_broken_upload(server):
    with logged_in(server, "bob") as bob:
        bob.begin_store("sim")
        bob.send_file("image", noise(MIB))
    server.transfers(1)
    status = server.client().status()
    with logged_in(server) as alice:
        assert alice.begin_store("sim", size=status["total_bytes"] - 1)["code"] == "no-space"
    assert len(os.listdir(server.spool / "uploads")) == 1


def test_resuming_under_new_names_cannot_outgrow_the_quota(serve):
    server, upload, answers = serve("--quota", "2M"), os.urandom(16).hex(), []
    for index in range(3):
        with logged_in(server) as peer:
            answers.append(peer.begin_store("sim", upload=upload, size=2 * MIB)["type"])
            if answers[-1] == "ready":
                if index:
                    peer.receive()
                peer.send_file(f"name{index}", noise(2 * MIB))
        server.transfers(index + 1)
    assert answers == ["ready", "ready", "error"]
