"""Within one call, a broken transfer goes on where it stopped."""

import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptserver import Unavailable
from tests.support.proxy import DOWN, UP, Fault, Proxy
from tests.support.servers import BIN, eventually
from tests.support.stores import restored, store
from tests.support.trees import MIB, contents, flip_bit, noise
from tests.support.wire import ZEROS, frame, logged_in

SHAPES = {
    "one file": {"image": noise(40 * MIB + 17)},
    "many files": {f"d{n % 7}/f{n}": noise(100_000, n) for n in range(200)},
}
shapes = pytest.mark.parametrize("files", SHAPES.values(), ids=SHAPES.keys())
ways = pytest.mark.parametrize("stream", [False, True], ids=["paths", "stream"])


def size_of(files):
    return sum(map(len, files.values()))


@shapes
@ways
def test_a_store_cut_twice_sends_little_again(server, client, tree, target, files, stream):
    size = size_of(files)
    with Proxy(server, Fault(UP, after=size // 2), Fault(UP, after=size * 2 // 5)) as proxy:
        assert store(server.client(via=proxy), tree, files, stream).number == 1
    lines = server.transfers(3)
    assert [line["kind"] for line in lines] == ["R F", "R F", "R S"]
    assert size <= sum(line["bytes"] for line in lines) <= size + 2 * MIB
    assert restored(client, target) == files
    assert sorted(os.listdir(server.job_folder("alice/sim") / "000001")) == [
        "files",
        "manifest.jsonl",
    ]


@shapes
def test_a_restore_cut_twice_fetches_little_again(server, client, tree, target, files):
    size = size_of(files)
    client.store("sim", tree(files))
    with Proxy(server, Fault(DOWN, after=size // 2), Fault(DOWN, after=size * 2 // 5)) as proxy:
        assert restored(server.client(via=proxy), target) == files
        assert proxy.passed[DOWN] <= size + 2 * MIB + 200_000
    assert sorted(line["kind"] for line in server.transfers(4)[1:]) == ["S F", "S F", "S S"]


@ways
@pytest.mark.lengthy
def test_a_store_goes_on_after_the_daemon_is_killed(spawn, tree, target, stream):
    server, files = spawn(), SHAPES["one file"]
    stall = Fault(UP, "stall", after=36 * MIB)
    with Proxy(server, stall) as proxy, ThreadPoolExecutor() as pool:
        storing = pool.submit(store, server.client(via=proxy), tree, files, stream)
        eventually(lambda: sum(p.stat().st_size for p in server.spool.rglob("image")) == 36 * MIB)
        server.restart()
        stall.release.set()
        assert storing.result().number == 1
    assert server.transfers(1)[0]["bytes"] == 4 * MIB + 17
    assert restored(server.client(), target) == files


@pytest.mark.lengthy
def test_a_restore_goes_on_after_the_daemon_is_killed(spawn, tree, target):
    server, files = spawn(), SHAPES["one file"]
    server.client().store("sim", tree(files))
    stall = Fault(DOWN, "stall", after=10 * MIB)
    with Proxy(server, stall) as proxy, ThreadPoolExecutor() as pool:
        restoring = pool.submit(restored, server.client(via=proxy), target)
        assert stall.struck.wait(20)
        server.restart()
        stall.release.set()
        assert restoring.result() == files
    assert server.transfers(2)[1]["bytes"] <= 30 * MIB + 17


def test_what_a_power_cut_spoiled_in_an_upload_is_sent_again(server, client, tree, target):
    files = {"image": noise(6 * MIB)}

    def spoil(progress):
        if progress.phase == "retrying":
            server.transfers(1)
            flip_bit(next(server.spool.glob("uploads/*/files/image")), MIB)

    with Proxy(server, Fault(UP, after=4 * MIB)) as proxy:
        server.client(via=proxy).store("sim", tree(files), progress=spoil)
    assert server.transfers(2)[1]["bytes"] == 3 * MIB
    assert restored(client, target) == files


def test_a_stream_whose_start_is_lost_fails_and_commits_nothing(server, client):
    def lose(progress):
        if progress.phase == "retrying":
            server.transfers(1)
            shutil.rmtree(next(server.spool.glob("uploads/*")))

    with Proxy(server, Fault(UP, after=38 * MIB)) as proxy:
        upload = server.client(via=proxy).upload("sim", progress=lose)
        lost = pytest.raises(Unavailable, match="no longer has the start of the stream")
        with lost, upload, upload.open("image") as file:
            file.write(SHAPES["one file"]["image"])
    assert client.jobs() == []


def test_only_what_the_last_connection_names_is_committed(server, client, target):
    upload = os.urandom(16).hex()
    with logged_in(server) as peer:
        peer.begin_store("sim", upload=upload)
        for name in ("stray", "shrinks", "becomes a folder"):
            peer.send_file(name, noise(2 * MIB))
    server.transfers(1)
    with logged_in(server) as peer:
        assert peer.begin_store("sim", upload=upload)["held"] == 1
        assert peer.receive()["type"] == "end"
        peer.send("folder", path="becomes a folder", mode=0o755, mtime_ns=0)
        peer.send("file", path="shrinks", mode=0o644, mtime_ns=0, size=100)
        peer.socket.sendall(frame(ZEROS, size=100, digest=frame(ZEROS, bytes(100))[12:28]))
        assert peer.call("commit", files=1, bytes=100)["number"] == 1
    expected = {"shrinks": bytes(100)}
    assert contents(server.job_folder("alice/sim") / "000001/files") == expected
    assert restored(client, target) == expected


def test_a_retry_displaces_the_connection_that_it_gave_up_on(server):
    upload = os.urandom(16).hex()
    with logged_in(server) as old, logged_in(server) as new:
        assert old.begin_store("sim", upload=upload)["type"] == "ready"
        assert new.begin_store("sim", upload=upload)["type"] == "ready"
        new.send_file("data", b"new")
        assert new.call("commit", files=1, bytes=3)["number"] == 1
        with pytest.raises((EOFError, ConnectionError)):
            old.receive()
    assert [line.get("cause") for line in server.transfers(2)] == ["displaced", None]


def test_a_restore_whose_checkpoint_was_pruned_meanwhile_takes_the_newest(serve, tree, target):
    server = serve("--keep", 1)
    client, newer = server.client(), {"image": noise(3 * MIB, 1), "new": b"x"}
    client.store("sim", tree({"image": noise(3 * MIB), "old": b"y"}))

    def prune(progress):
        if progress.phase == "retrying":
            client.store("sim", tree(newer))

    with Proxy(server, Fault(DOWN, after=2 * MIB)) as proxy:
        assert server.client(via=proxy).restore("sim", target, progress=prune).number == 2
    assert contents(target) == newer


@pytest.mark.lengthy
def test_a_job_that_was_suspended_past_both_timeouts_goes_on(serve, tree):
    server, stall = serve("--idle-timeout", "1s"), Fault(UP, "stall", after=MIB)
    with Proxy(server, stall) as proxy:
        command = [BIN / "ckpt", "store", "sim", tree({"image": noise(2 * MIB)}), "-q"]
        env = os.environ | server.env(via=proxy) | {"CKPT_TIMEOUT": "3s"}
        with subprocess.Popen(command, env=env) as job:
            assert stall.struck.wait(30)
            job.send_signal(signal.SIGSTOP)
            time.sleep(3.5)
            job.send_signal(signal.SIGCONT)
    assert job.returncode == 0
