"""A shadow's whole life, with every RENAME sent at once, and files past two gibibytes."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from xxhash import xxh3_128

from tests.support.shadow import NAME, TMP, UNKNOWN_SIZE, Shadow, read_all, reset

MIB = 1 << 20
SHADOWS = 4
SIZES = (1, 11, 70_000, MIB, MIB + 1, 3_000_000)
WAYS = ("plain", "compressed", "compressed", "compressed", "reset", "cut short", "evicted")


def live(shadow, seed, cycles):
    chance, good, seen = random.Random(seed), None, Counter()
    for cycle in range(cycles):
        content = chance.randbytes(chance.choice(SIZES))
        way = WAYS[(cycle + seed) % len(WAYS)]
        if way in ("plain", "compressed"):
            (shadow.store if way == "plain" else shadow.store_compressed)(TMP, content)
            assert shadow.rename() == 0
            good = content
        else:
            job = shadow.ask_store(
                TMP, len(content) if way == "cut short" else UNKNOWN_SIZE
            ).connect()
            job.sendall(content[: len(content) // 2])
            reset(job) if way == "reset" else job.close()
            if way == "evicted":
                assert shadow.delete(TMP) == 0
            else:
                assert shadow.rename() is None
        assert shadow.exists() == (0 if good else 91)
        assert good is None or shadow.restore() == good
        seen[way] += 1
    assert [shadow.delete(), shadow.delete(TMP)] == [0, 91]
    return seen


@pytest.mark.parametrize("cycles", [28, pytest.param(1760, marks=pytest.mark.slow)])
@pytest.mark.timeout(900)
def test_a_rename_sent_at_once_never_commits_a_truncated_checkpoint(spawn, host, cycles):
    """Four cycles in seven commit, so the long version has more than 1,000 that do."""
    server = spawn("--condor", host)

    def one_shadow(seed):
        return live(Shadow(host, (32, 64)[seed % 2], f"user{seed}"), seed, cycles // SHADOWS)

    with ThreadPoolExecutor(SHADOWS) as pool:
        seen = sum(pool.map(one_shadow, range(SHADOWS)), Counter())
    print(dict(seen))
    assert seen.total() == cycles
    assert server.client(token=server.token(admin=True)).jobs() == []
    assert server.events("internal-error") == []


def send_mostly_zeros(job, size):
    """Each block that is not zeros tells its place. Gives the digest."""
    digest, zeros = xxh3_128(), bytes(MIB)
    for at in range(0, size, MIB):
        block = at.to_bytes(8) * (MIB // 8) if at % (256 * MIB) == 0 or size - at <= MIB else zeros
        job.sendall(block := block[: size - at])
        digest.update(block)
    return digest.digest()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("bits", "size"), [(32, (2 << 30) + 5), (64, (4 << 30) - 2)])
def test_sizes_between_two_and_four_gibibytes_work(spawn, host, bits, size):
    server, shadow = spawn("--condor", host), Shadow(host, bits)
    job = shadow.ask_store(TMP, size).connect()
    sent = send_mostly_zeros(job, size)
    assert (read_all(job), shadow.rename()) == (size.to_bytes(4), 0)
    grant, digest = shadow.ask_restore(NAME), xxh3_128()
    with grant.connect() as job:
        while block := job.recv(MIB):
            digest.update(block)
    assert (grant.size, digest.digest()) == (size, sent)
    lines = [(line["kind"], line["bytes"]) for line in server.transfers(2)]
    assert lines == [("R S", size), ("S S", size)]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_stream_of_four_gibibytes_is_not_committed(spawn, shadow, host):
    server = spawn("--condor", host)
    shadow.checkpoint(b"good")
    with shadow.ask_store(TMP, UNKNOWN_SIZE).connect() as job:
        send_mostly_zeros(job, 4 << 30)
    assert (shadow.rename(), shadow.restore()) == (None, b"good")
    assert server.transfers()[1]["cause"] == "limit"
