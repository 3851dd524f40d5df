"""Many ranks store through three servers that are killed at random, and lose their spools.

RANKS and STEPS set the size, and SEED the kills.
"""

import json
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptserver import Client
from tests.support.servers import eventually
from tests.support.spools import put
from tests.support.trees import noise

RANKS, STEPS = int(os.environ.get("RANKS") or 64), int(os.environ.get("STEPS") or 50)
SEED = int(os.environ.get("SEED") or 1)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600 + RANKS * STEPS)]


def content(step, rank):
    return noise(2000 + rank, step * RANKS + rank)


def start_afresh(server):
    key = (server.spool / "key").resolve()
    server.stop()
    shutil.rmtree(server.spool)
    server.start()
    (server.spool / "key").symlink_to(key)


def read_back(client, step):
    for rank in range(RANKS):
        with client.checkpoint("sim", number=step, part=rank) as saved:
            assert saved.open("data").read() == content(step, rank)


def referenced(bucket):
    """The data ids of the checkpoints, read as the format's page describes them."""

    def load(key):
        return json.loads(bucket.read(key).splitlines()[0])

    tops = [each["data"][0] for each in load("jobs/alice/sim")["job"]["checkpoints"]]
    return set(tops).union(*(load(f"data/alice/sim/{top}/parts")["data"] for top in tops))


def test_every_acknowledged_step_is_one_whole_checkpoint_and_nothing_is_left_over(join, bucket):
    # Nothing is pruned while the ranks run, so that every step can be read back afterwards.
    servers = [join("--collect-after", "3s", "--keep", STEPS + 1) for _ in range(3)]
    addresses, token = ",".join(each.address for each in servers), servers[0].token()
    run, stored = servers[0].client().start("sim").number, threading.Semaphore(0)
    # A round is two steps and one kill, so the test is the same on a fast and on a slow machine.
    rounds = [threading.Event() for _ in range(0, STEPS, 2)]

    def rank(rank):
        """There is no barrier within a round, so two steps wait at once."""
        numbers = []
        with Client(addresses, token=token, timeout=300, on_warning=lambda _: None) as client:
            for step in range(1, STEPS + 1):
                rounds[(step - 1) // 2].wait()
                where = {"label": f"step-{step}", "part": (rank, RANKS), "run": run}
                numbers.append(put(client, content=content(step, rank), **where))
                stored.release()
        return numbers

    def wait_for_parts(count):
        for _ in range(count):
            while not stored.acquire(timeout=1):
                assert not [each.result() for each in ranks if each.done() and each.exception()]

    chance, bugs = random.Random(SEED), []
    with ThreadPoolExecutor(RANKS) as threads:
        ranks = [threads.submit(rank, each) for each in range(RANKS)]
        try:
            for index, begin in enumerate(rounds):
                begin.set()
                parts = RANKS * min(2, STEPS - 2 * index)
                # Half of the kills come as the last parts are joined and committed.
                before = parts - chance.randint(1, chance.choice([parts, 3]))
                wait_for_parts(before)
                bugs += (victim := chance.choice(servers)).events("internal-error")
                start_afresh(victim)
                wait_for_parts(parts - before)
        finally:
            for begin in rounds:
                begin.set()
        answers = [each.result() for each in ranks]

    for step, numbers in enumerate(zip(*answers, strict=True), 1):
        assert [number for number in numbers if number] == [step]
    client = servers[0].client(timeout=300)
    listed = [(each.number, each.parts, each.files) for each in client.list("sim")]
    assert listed == [(step, RANKS, RANKS) for step in range(1, STEPS + 1)]
    assert client.jobs()[0].pending == []

    def nothing_is_left_over():
        wanted = referenced(bucket)
        # Listing them all without a pause would starve the collectors.
        eventually(lambda: bucket.data_ids() <= wanted, 60 + RANKS * STEPS / 4, STEPS / 10)
        assert bucket.data_ids() == wanted

    nothing_is_left_over()
    start_afresh(servers[1])  # so that only the bucket can serve them
    with ThreadPoolExecutor(4) as threads:
        reader = servers[1].client(timeout=300)
        list(threads.map(lambda step: read_back(reader, step), range(1, STEPS + 1)))

    put(client, label="never", part=(0, RANKS + 1))
    assert [each["label"] for each in client.finish("sim").pending] == ["never"]
    nothing_is_left_over()
    assert len(bucket.data_ids()) == RANKS + 1
    client.remove("sim")
    eventually(lambda: not bucket.names("data") and not bucket.names("servers"), 120 + RANKS)
    assert bucket.names() == ["FORMAT", "history/alice/sim", "jobs/alice/sim"]
    assert bugs + [bug for each in servers for bug in each.events("internal-error")] == []
