"""1,024 ranks that each hold a transfer open until all the others have one too."""

import multiprocessing
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.crowds import figures, usage
from tests.support.spools import get, put
from tests.support.trees import MIB, noise

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

RANKS, HOSTS = int(os.environ.get("SOAK_RANKS", 1024)), 32
NOISE = memoryview(noise(3 * MIB + RANKS))
# The small files that a rank has closed at the barrier, what it has written of its shard, and
# the shard's size.
WRITTEN = {
    "nothing": (0, 0, 900_000),
    "little": (4, 100, 1000),
    "blocks": (0, 2 * MIB + 100, 3 * MIB),
}
SMALL = 100_000


@pytest.fixture(params=["spool", "fleet"])
def start(request, spawn, tmp_path):
    """Starts a server with the kernel's default limits, which are the lowest that sites have."""
    (bucket := tmp_path / "bucket").mkdir()
    remote = ["--remote", f"file://{bucket}"] if request.param == "fleet" else []
    servers = []

    def start(*flags, descriptors="1024:4096"):
        servers.append(spawn(*remote, *flags, prefix=["prlimit", f"--nofile={descriptors}"]))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
        assert not server.events("internal-error")
    shutil.rmtree(tmp_path)


def at_a_barrier(server, work, meanwhile=lambda: None, ranks=RANKS):
    """Gives each rank's result or error. `work` gets a client, its rank and the barrier.

    The ranks are threads of many processes, since one interpreter would starve them.
    """
    fork, token = multiprocessing.get_context("fork"), server.token()
    arrived, results, over = fork.Semaphore(0), fork.SimpleQueue(), fork.Event()

    def rank(index):
        waited = []

        def wait():
            waited.append(arrived.release())
            over.wait()

        try:
            with server.client(token=token, timeout=300, on_warning=lambda _: None) as client:
                return work(client, index, wait)
        except Exception as error:
            return getattr(error, "code", "bug"), str(error)
        finally:
            if not waited:
                arrived.release()

    def host(indexes):
        with ThreadPoolExecutor(len(indexes)) as pool:
            results.put([*pool.map(rank, indexes)])

    hosts = [fork.Process(target=host, args=[range(i, ranks, HOSTS)]) for i in range(HOSTS)]
    with ExitStack() as stack:
        for each in hosts:
            each.start()
            stack.callback(each.join)
            stack.callback(each.kill)
        assert all(arrived.acquire(timeout=120) for _ in range(ranks)), "the ranks are stuck"
        meanwhile()
        over.set()
        return [result for _ in hosts for result in results.get()]


def shard(rank, size):
    return NOISE[rank : rank + size]


def storing(label, closed, written, size, ranks=RANKS):
    def store(client, rank, wait):
        with client.upload("train", part=(rank, ranks), label=label) as upload:
            for index in range(closed):
                with upload.open(f"small{index}") as file:
                    file.write(NOISE[:SMALL])
            if not written:
                wait()
            with upload.open("shard") as file:
                file.write(shard(rank, size)[:written])
                if written:
                    wait()
                file.write(shard(rank, size)[written:])
        return upload.result.number or 0

    return store


def reading(closed, written, size):
    def read(client, rank, wait):
        other = RANKS - 1 - rank
        with client.checkpoint("train", part=rank) as saved, saved.open("shard") as file:
            first = file.read(min(written, 100))
            wait()
            own = first + file.read() == shard(rank, size)
            return own and saved.open("shard", part=other).read() == shard(other, size)

    return read


def serving_another_job(server):
    def serve():
        began, content = time.monotonic(), os.urandom(4 * MIB)
        with server.client() as client:
            put(client, "other", content)
            assert get(client, "other") == content
        print(f"  at the barrier: {figures(server)}; other job {time.monotonic() - began:.1f} s")

    return serve


def failures(server):
    return [line["line"] for line in server.transfers() if "cause" in line]


@pytest.mark.parametrize("amount", WRITTEN)
def test_all_ranks_pass_a_barrier_inside_their_uploads_and_then_inside_their_reads(start, amount):
    server, amounts = start(), WRITTEN[amount]
    another_job, began = serving_another_job(server), time.monotonic()
    print()
    numbers = at_a_barrier(server, storing("step-1", *amounts), another_job)
    assert set(numbers) == {0, 1}
    print(f"  stored in {time.monotonic() - began:.0f} s")
    assert set(at_a_barrier(server, reading(*amounts), another_job)) == {True}
    peak = usage(server, "VmHWM") / 1024
    print(f"  stored and read in {time.monotonic() - began:.0f} s, peak {peak:.0f} MiB")
    assert failures(server) == []
    assert peak < 250


def test_a_barrier_outlasts_the_idle_timeout_with_each_rank_holding_the_previous_step(start):
    server, amounts = start("--idle-timeout", "9s"), WRITTEN["little"]
    assert set(at_a_barrier(server, storing("step-1", *amounts))) == {0, 1}

    def linger():
        time.sleep(12)

    assert set(at_a_barrier(server, storing("step-2", *amounts), linger)) == {0, 2}
    assert set(at_a_barrier(server, reading(*amounts), linger)) == {True}
    assert failures(server) == []


def test_past_the_limit_ranks_are_refused_and_the_job_beside_them_is_not(start):
    server, ranks = start(descriptors="512:512"), 230
    outcomes = at_a_barrier(
        server, storing("step-1", 0, 0, 1, ranks), serving_another_job(server), ranks
    )
    refusals = [outcome for outcome in outcomes if outcome != 0]
    assert 0 < len(refusals) <= ranks - 192
    assert {(code, "at its limit of 192 " in text) for code, text in refusals} == {("limit", True)}
