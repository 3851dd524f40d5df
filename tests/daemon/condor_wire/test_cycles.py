"""A shadow's whole life, with every RENAME sent at once."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.shadow import TMP, UNKNOWN_SIZE, Shadow, reset
from tests.support.trees import MIB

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
