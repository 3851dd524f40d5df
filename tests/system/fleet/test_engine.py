"""Real daemons on the real engine, while either is killed, cut off or unwilling."""

import itertools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptserver import Client, NoSpace, Unavailable
from ckptserver.storage.bucket.bucket import Bucket
from ckptserver.storage.bucket.s3 import connect
from tests.support.commands import assert_fails, run_daemon_command, running, succeeded
from tests.support.manual import ROOT
from tests.support.servers import eventually, run_ckpt
from tests.support.trees import MIB, contents, make_tree, noise, snapshot
from tests.system.fleet.gateway import HANG, LOSE_REPLY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_a_checkpoint_outlives_its_server_and_a_run_elsewhere_fences_the_old(join, tree, target):
    a, b = join(), join()
    source = tree({"image": noise(40 * MIB + 1), **{f"d/{n}": noise(n, n) for n in range(300)}})
    run = succeeded(a.ckpt("start", "sim")).strip()
    succeeded(a.ckpt("store", "sim", source, "--run", run))
    token = a.token()
    a.stop(signal.SIGKILL)
    shutil.rmtree(a.spool)
    env = {"CKPT_SERVER": f"{a.address},{b.address}", "CKPT_TOKEN": token}
    succeeded(run_ckpt("restore", "sim", "--to", target, env=env))
    assert snapshot(target) == snapshot(source)

    a.start()
    assert succeeded(b.ckpt("start", "sim")).strip() == "2"
    late = run_ckpt("store", "sim", source, "--run", run, env=env | {"CKPT_SERVER": a.address})
    assert_fails(late, 8, "run 2 has replaced it")
    runs = json.loads(succeeded(run_ckpt("history", "sim", "--json", env=env)))
    assert [(each["run"], each["resumed_from"]) for each in runs] == [(1, None), (2, 1)]


def test_eight_writers_through_three_servers_that_are_killed(join, bucket, tmp_path):
    servers = [join("--collect-after", "2s", "--keep", "3") for _ in range(3)]
    token, stop, acknowledged = servers[0].token(), threading.Event(), []
    jobs = ["one", "two"]

    def files(label):
        seed = random.Random(label)
        size = seed.choice([1000, MIB, MIB, 9 * MIB])
        return {"label": label.encode(), "same": noise(MIB), "state": noise(size, label)}

    def write(writer):
        order = ",".join(servers[(writer + step) % 3].address for step in range(3))
        with Client(order, token=token, timeout=200) as client:
            for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                label, job = f"{writer}-{step}", jobs[writer % 2]
                stored = client.store(job, [make_tree(tmp_path / label, files(label))], label=label)
                acknowledged.append((job, stored.number, label))
                shutil.rmtree(tmp_path / label)

    chance, kills = random.Random(7), 0
    with ThreadPoolExecutor(8) as threads:
        writers = [threads.submit(write, writer) for writer in range(8)]
        try:
            while (kills < 12 or len(acknowledged) < 150) and not any(w.done() for w in writers):
                time.sleep(chance.uniform(0.5, 3))
                (victim := chance.choice(servers)).stop(signal.SIGKILL)
                if chance.random() < 0.3:
                    shutil.rmtree(victim.spool)
                victim.start()
                kills += 1
            left = len(bucket.data_ids())
        finally:
            stop.set()
        for writer in writers:
            writer.result()

    labels = {(job, number): label for job, number, label in acknowledged}
    assert len(labels) == len(acknowledged), "a number was given twice"
    assert left < len(acknowledged), "nothing was collected while the writers ran"
    fresh = join().client()
    for job in jobs:
        newest = max(number for each, number in labels if each == job)
        assert [each.number for each in fresh.list(job)] == [newest - 2, newest - 1, newest]

    def only_the_kept_are_left():
        return len(bucket.data_ids()) == 6 and not bucket.names("servers")

    eventually(only_the_kept_are_left, 120)
    for job in jobs:
        for kept in fresh.list(job):
            assert labels.get((job, kept.number), kept.label) == kept.label
            fresh.restore(job, to=(to := tmp_path / f"{job}{kept.number}"), number=kept.number)
            assert contents(to) == files(kept.label)
        fresh.remove(job)
    tombstones = [f"{folder}/alice/{job}" for folder in ("history", "jobs") for job in jobs]
    eventually(lambda: bucket.names() == ["FORMAT", *tombstones], 120)
    print(f"{len(acknowledged)} checkpoints were acknowledged through {kills} kills")


@pytest.mark.parametrize("outage", ["stopped", "cut off", "not found", "key refused"])
def test_without_its_bucket_nothing_is_acknowledged_or_called_absent(
    join, engine, request, tree, target, outage
):
    gateway = None if outage == "stopped" else request.getfixturevalue("gateway")
    server = join(env=gateway.env if gateway else {})
    succeeded(server.ckpt("store", "sim", tree({"f": "1"})))
    verdicts = {"cut off": HANG, "not found": (404, "NoSuchBucket"), "key refused": (403, "Denied")}
    if gateway:
        gateway.rule = lambda *_: verdicts[outage]
    else:
        engine.stop()
    try:
        for command in (
            ["store", "sim", tree({"f": "2"})],
            ["restore", "sim", "--to", target],
            ["restore", "none", "--to", target],
            ["start", "sim"],
            ["ls", "sim"],
            ["ls"],
        ):
            assert_fails(server.ckpt(*command, "--timeout", "1s"), 4)
        eventually(lambda: server.events("bucket-lost"), 60)
        assert_fails(
            server.ckpt("ls", "none", "--timeout", "0s"), 4, "the bucket " if gateway else ""
        )
        assert server.metric("ckptserver_bucket_errors_total") > 0
        assert server.metric("ckptserver_transfers_total", outcome="ok") == 1
        assert server.metric("ckptserver_transfers_total", outcome="not-found") == 0
    finally:
        if gateway:
            gateway.rule = lambda *_: None
            gateway.released.set()
        else:
            engine.start()
    client = server.client(timeout=120)
    client.restore("sim", to=target)
    assert client.store("sim", [tree({"f": "3"})]).number == 2
    assert contents(target) == {"f": b"1"}
    assert server.events("bucket-back")


def test_a_client_leaves_a_server_that_is_cut_off_for_one_that_is_not(join, gateway, tree):
    a, b = join(env=gateway.env), join()
    gateway.rule = lambda *_: (503, "ServiceUnavailable")
    with Client(f"{a.address},{b.address}", token=a.token(), timeout=120) as client:
        assert client.store("sim", [tree({"f": "1"})]).number == 1
    assert [each["kind"] for each in a.transfers(1) + b.transfers(1)] == ["R F", "R S"]


def test_a_stream_goes_on_after_the_bucket_has_refused_a_pack(join, gateway, target):
    server = join(env=gateway.env)
    refusals = itertools.count()

    def for_a_while(method, path):
        return (403, "AccessDenied") if "/pack-" in path and next(refusals) < 2 else None

    gateway.rule = for_a_while
    with server.client(timeout=120).upload("sim") as upload, upload.open("f") as file:
        file.write(content := noise(30 * MIB))
    assert server.transfers()[0]["cause"] == "unavailable"
    join().client().restore("sim", to=target)
    assert contents(target) == {"f": content}


@pytest.mark.parametrize(
    "verdict",
    [(503, "SlowDown"), (429, "Busy"), (500, "InternalError"), (400, "RequestTimeout"), LOSE_REPLY],
    ids=str,
)
def test_every_request_may_fail_once_without_a_client_noticing(
    join, gateway, tree, target, verdict
):
    a, b = join(env=gateway.env), join(env=gateway.env)
    tries = {}

    def every_other(method, path):
        tries[method, path] = tries.get((method, path), 0) + 1
        return verdict if tries[method, path] % 2 and not path.endswith("FORMAT") else None

    gateway.rule = every_other
    client, files = a.client(timeout=120), {"f": noise(9 * MIB)}
    assert client.start("sim").number == 1
    assert [client.store("sim", [tree(files)]).number for _ in range(2)] == [1, 2]
    assert b.client(timeout=120).restore("sim", to=target).number == 2
    assert contents(target) == files
    assert [each["kind"] for each in a.transfers()] == ["R S", "R S"]
    assert a.metric("ckptserver_bucket_errors_total") > 0


def test_a_conflict_with_a_concurrent_request_is_tried_again(join, gateway):
    client, conflicts = join(env=gateway.env).client(), iter([True, False, True])

    def conflict(method, path):
        writes_record = method == "PUT" and "/jobs/" in path
        return (409, "ConditionalRequestConflict") if writes_record and next(conflicts, 0) else None

    gateway.rule = conflict
    assert [client.start("sim").number for _ in range(2)] == [1, 2]


def test_a_full_engine_is_no_space_and_keeps_the_last_checkpoint(join, gateway, tree):
    client = join("--keep", "1", env=gateway.env).client()
    client.store("sim", [tree({"f": "1"})])
    gateway.rule = lambda method, path: (507, "Full") if method == "PUT" else None
    with pytest.raises(NoSpace, match=r"bucket .* is full"):
        client.store("sim", [tree({"f": "2"})])
    assert [(each.number, each.state) for each in client.verify("sim")] == [(1, "good")]


def test_a_404_for_a_pack_from_something_in_between_marks_nothing(join, gateway, tree, target):
    join().client().store("sim", [tree({"f": "1"})])
    client = join(env=gateway.env).client(timeout=1)
    gateway.rule = lambda method, path: (404, "NoRoute") if "/pack-" in path else None
    with pytest.raises(Unavailable):
        client.restore("sim", to=target)
    assert [each.state for each in join().client().list("sim")] == ["good"]


def test_listings_and_deletions_go_past_one_page(engine, gateway, monkeypatch):
    for name, value in gateway.env.items():
        monkeypatch.setenv(name, value)
    bucket = Bucket(url := f"s3://ckpt/{os.urandom(6).hex()}", connect(url, 60))
    names = [f"{index:04d}" for index in range(1100)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: bucket.put(f"many/{name}/x", b""), names))
    assert bucket.folders("many") == names
    later_pages = itertools.count()

    def second_page(method, path):
        return (503, "SlowDown") if "continuation" in path and next(later_pages) == 0 else None

    gateway.rule = second_page
    assert [each.name for each in bucket.objects("many")] == [f"{name}/x" for name in names]
    assert next(later_pages) > 0
    bucket.delete([f"many/{name}/x" for name in names])
    assert list(bucket.objects("many")) == []


def test_a_wrong_bucket_or_key_is_told_at_the_start(s3_engine, bucket, tmp_path):
    spool = "--spool", tmp_path / "spool"
    assert_fails(run_daemon_command(*spool, "--remote", "s3://absent/x"), 4, "NoSuchBucket")
    wrong = run_daemon_command(*spool, "--remote", bucket.url, env={"AWS_SECRET_ACCESS_KEY": "x"})
    assert_fails(wrong, 4, "SignatureDoesNotMatch")


def test_the_fleet_of_make_fleet_does_what_it_says(tmp_path, target):
    command = [sys.executable, "-m", "tests.support.fleet", tmp_path / "fleet"]
    with running(command, cwd=ROOT, stdout=subprocess.PIPE) as fleet:
        try:
            said = "".join(itertools.takewhile(lambda line: "Ctrl-C" not in line, fleet.stdout))
            env = dict(re.findall(r"export (\w+)=(\S+)", said))
            succeeded(run_ckpt("store", "sim", ROOT / "README.md", env=env))
            os.kill(int(re.search(r"server 1: .* process (\d+)", said)[1]), signal.SIGKILL)
            succeeded(run_ckpt("restore", "sim", "--to", target, env=env))
        finally:
            fleet.terminate()
            assert fleet.wait(90) == 0, fleet.stderr.read()
    assert contents(target) == {"README.md": (ROOT / "README.md").read_bytes()}
