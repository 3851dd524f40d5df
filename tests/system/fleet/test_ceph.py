"""What only a real Ceph can show: its quota, its policies, and its disk when the power fails."""

import itertools
import json
import os
import random
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from ckptserver import NoSpace
from ckptserver.storage.bucket.backend import Transient
from ckptserver.storage.bucket.bucket import Bucket
from ckptserver.storage.bucket.s3 import connect
from tests.support.commands import assert_fails, run_daemon_command
from tests.support.fleet.engines import CHOSEN
from tests.support.manual import ROOT
from tests.support.servers import eventually
from tests.support.trees import MIB, contents, make_tree, noise

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(CHOSEN != "ceph", reason="ENGINE is not ceph"),
]
CUTS = int(os.environ.get("CUTS") or 2)
SEED = int(os.environ.get("SEED") or 1)
RANKS = 3


@pytest.fixture
def own_bucket(engine):
    engine.request("PUT", name := os.urandom(6).hex())
    return name


def test_a_bucket_over_its_quota_serves_restores_and_can_be_emptied(
    engine, own_bucket, join, tree, target
):
    def limit(size):
        whose = "--quota-scope", "bucket", "--bucket", own_bucket
        engine.admin("quota", "set", *whose, "--max-size", size)
        engine.admin("quota", "enable", *whose)

    remote = "--remote", f"s3://{own_bucket}/site"
    client, small = join(*remote).client(timeout=120), tree({"f": noise(MIB)})
    for job in ("a", "b", "kept"):
        client.store(job, [tree({"f": noise(10 * MIB, job)})])
    limit(50 * MIB)
    with pytest.raises(NoSpace, match="QuotaExceeded"):
        client.store("kept", [tree({"f": noise(60 * MIB)})])
    assert client.store("kept", [small]).number == 2

    limit(15 * MIB)
    with pytest.raises(NoSpace, match="QuotaExceeded"):
        client.start("other")
    client = join(*remote).client(timeout=120)
    assert client.restore("kept", to=target).number == 2
    with pytest.raises(NoSpace, match="remove other jobs"):
        client.remove("a")
    for job in "ba":
        client.remove(job)
    assert client.store("new", [small]).number == 1
    assert [each.job for each in client.jobs()] == ["alice/kept", "alice/new"]
    assert [each.state for each in client.verify("kept")] == ["good", "good"]


def test_the_manuals_policy_is_enough_and_a_missing_right_is_named(
    engine, own_bucket, join, tree, target, tmp_path
):
    manual = (ROOT / "docs/admin/fleet.md").read_text()
    policy = re.search(r"```json\n(.*?)```", manual, re.S)[1].replace(":::ckpt", f":::{own_bucket}")
    keys = {"AWS_ACCESS_KEY_ID": "limited", "AWS_SECRET_ACCESS_KEY": os.urandom(16).hex()}
    account = "--uid", "ckptserver", "--display-name", "ckptserver", "--access-key", "limited"
    engine.admin("user", "create", *account, "--secret", keys["AWS_SECRET_ACCESS_KEY"])
    remote = "--remote", f"s3://{own_bucket}/site"
    engine.request("PUT", f"{own_bucket}?policy=", policy)
    client = join(*remote, env=keys).client(timeout=120)
    client.store("sim", [tree({"f": "1"})])
    join(*remote, env=keys).client(timeout=120).restore("sim", to=target)
    assert contents(target) == {"f": b"1"}

    [allowed] = json.loads(policy)["Statement"]
    for right in allowed["Action"]:
        # To leave a right out is not enough, since an account may read what it has written.
        less = {"Statement": [allowed, allowed | {"Effect": "Deny", "Action": right}]}
        engine.request("PUT", f"{own_bucket}?policy=", json.dumps(json.loads(policy) | less))
        refused = run_daemon_command("--spool", tmp_path / right, *remote, env=keys)
        assert_fails(refused, 4, "AccessDenied", right)


def test_one_swap_wins_each_race_through_two_gateways(engine, bucket, monkeypatch, stack):
    buckets, start = [], threading.Barrier(6)
    for gateway in (engine, stack.enter_context(engine.another_gateway())):
        monkeypatch.setenv("AWS_ENDPOINT_URL", gateway.env()["AWS_ENDPOINT_URL"])
        buckets.append(Bucket(bucket.url, connect(bucket.url, 60)))

    def race(key, etag, racer):
        content = os.urandom(16)
        start.wait()
        return buckets[racer % 2].swap(key, content, etag) and content

    with ThreadPoolExecutor(6) as racers:
        for key in map(str, range(8)):
            etag = None
            for _ in range(3):
                [winner] = filter(None, racers.map(partial(race, key, etag), range(6)))
                [(content, etag)] = {each.get(key) for each in buckets}
                assert content == winner


class PowerIsOff(Exception):
    pass


def files_of(job, label, rank):
    seed = f"{job} {label} {rank}"
    return {"f": noise(random.Random(seed).choice([1000, MIB, MIB, 9 * MIB]), seed)}


@pytest.mark.timeout(600 * CUTS)
def test_a_power_cut_loses_nothing_that_was_acknowledged(engine, bucket, join, tmp_path):
    servers = [join("--keep", "1000") for _ in range(2)]
    cluster, chance, off = engine.cluster, random.Random(SEED), threading.Event()
    acknowledged, folders = set(), (tmp_path / str(index) for index in itertools.count())
    lock = threading.Lock()

    def give_up(progress):
        if off.is_set() and progress.phase == "retrying":
            raise PowerIsOff

    def store(client, job, label, rank):
        with lock:
            folder = next(folders)
        source, part = make_tree(folder, files_of(job, label, rank)), part_of(rank)
        client.store(job, [source], label=label, part=part, progress=give_up)
        acknowledged.add((job, label, rank))
        shutil.rmtree(folder)

    def part_of(rank):
        return None if rank is None else (rank, RANKS)

    def write(job, ranks):
        clients = itertools.cycle([each.client(timeout=300) for each in servers])
        with suppress(PowerIsOff):
            for step in itertools.count():
                for rank in ranks:
                    store(next(clients), job, f"step-{step}", rank)

    def stop_everything():
        off.set()
        engine.stop()
        cluster.stop()
        for server in servers:
            server.stop()

    def write_until_the_cut(writers):
        enough = len(acknowledged) + chance.randint(8, 20)
        with ThreadPoolExecutor(len(writers)) as threads:
            writing = [threads.submit(write, *each) for each in writers.items()]
            try:
                eventually(
                    lambda: len(acknowledged) >= enough or any(w.done() for w in writing), 300
                )
                time.sleep(chance.uniform(0, 0.1))
            finally:
                engine.volume.cut_power(stop_everything)
            for each in writing:
                each.result()

    def takes_writes():
        with suppress(Transient):
            bucket.store.put("awake", b"")
            return True

    def come_back():
        engine.volume.unmount()
        engine.volume.mount()
        cluster.start()
        engine.start()
        eventually(takes_writes, 300)
        for server in servers:
            shutil.rmtree(server.spool)
            server.start()
            (server.spool / "key").symlink_to(key)
        off.clear()

    def check(stores):
        client = servers[0].client(timeout=300)
        for job, label, rank in stores:
            client.restore(job, to=(to := tmp_path / "back"), label=label, part=part_of(rank))
            assert contents(to) == files_of(job, label, rank), (job, label, rank)
            shutil.rmtree(to)

    key, promised, pending = (servers[0].spool / "key").resolve(), set(), 0
    for cut in range(CUTS):
        writers = {f"whole{cut}-{n}": [None] for n in range(2)}
        writers |= {f"parts{cut}-{n}": range(RANKS) for n in range(2)}
        try:
            write_until_the_cut(writers)
        finally:
            come_back()
        new = {each for each in acknowledged if each[0] in writers}
        promised |= new
        # A part that was acknowledged is not sent again, yet its step must complete.
        for job, label, rank in sorted(each for each in new if each[2] is not None):
            pending += (job, label, RANKS - 1) not in new
            for other in range(rank, RANKS):
                if (job, label, other) not in acknowledged:
                    store(servers[1].client(timeout=300), job, label, other)
        check(new)
        print(f"cut {cut + 1}: {len(new)} acknowledged stores are whole", flush=True)
    servers[0].restart()  # which drops what it has fetched
    check(promised)
    parts = sum(rank is not None for _, _, rank in promised)
    print(
        f"{CUTS} power cuts lost none of {len(promised)} acknowledged stores; "
        f"{parts} were parts, of which {pending} were pending"
    )
