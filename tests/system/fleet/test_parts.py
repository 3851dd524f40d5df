"""Parts that never join, on a spool and on a fleet; and what a part costs a bucket."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptserver import CheckpointError, NoSpace
from ckptserver.storage.bucket.backend import Fault
from ckptserver.storage.spool.pending import SpoolGroups
from tests.support.commands import as_json, succeeded
from tests.support.servers import eventually
from tests.support.spools import get, put
from tests.support.trees import MIB, noise

pytestmark = pytest.mark.slow


@pytest.fixture
def fleet(serve, bucket, shared_key):
    """Servers in this process, whose requests go through the bucket's faults."""

    def fleet(*flags):
        servers = [
            serve("--remote", next(bucket.urls), "--key-file", shared_key, *flags) for _ in range(2)
        ]
        for server in servers:
            (server.spool / "key").symlink_to(shared_key)
        return servers

    return fleet


@pytest.fixture(params=["spool", "fleet"])
def two(request, serve):
    """Two ways to one store."""
    if request.param == "fleet":
        return request.getfixturevalue("fleet")
    return lambda *flags: [serve(*flags)] * 2


class Ranks:
    """Even ranks go through one server, and odd ranks through the other."""

    def __init__(self, servers, of):
        self.warnings, self._of = [], of
        self.clients = [each.client(on_warning=self.warnings.append) for each in servers]

    def store(self, label, ranks=None, size=10):
        """Gives the number, if the step is completed."""
        numbers = [
            put(
                self.clients[r % 2],
                content=f"{label} {r}".encode().ljust(size),
                **self._at(label, r),
            )
            for r in ranks or range(self._of)
        ]
        return max(filter(None, numbers), default=None)

    def _at(self, label, rank):
        return {"label": label, "part": (rank, self._of)}


def test_a_dead_rank_is_named_by_the_stores_and_by_every_command(two):
    a, b = servers = two()
    ranks = Ranks(servers, 6)
    assert ranks.store("s0") == 1
    ranks.store("s1", [0, 2, 5]), ranks.store("s2", [0, 2, 5])
    assert ranks.warnings == []  # one rank may be a step ahead of another
    ranks.store("s3", [0])
    lack = "has 3 of 6 parts and lacks parts 1, 3-4"
    assert [f"s1 of alice/sim is no checkpoint yet: it {lack}" in w for w in ranks.warnings] == [
        True
    ]
    b.restart()
    for command in (["ls"], ["ls", "sim"], ["status"], ["doctor"]):
        assert f"s1 of alice/sim {lack}" in succeeded(b.ckpt(*command)), command
    [job] = as_json(b.ckpt("ls", "--json"))
    assert job["pending_bytes"] == 70
    for facts in (job, *(as_json(a.ckpt(name, "--json")) for name in ("status", "doctor"))):
        steps = [(each["label"], each["missing"], each["bytes"]) for each in facts["pending"]]
        assert steps == [("s1", [1, 3, 4], 30), ("s2", [1, 3, 4], 30), ("s3", [1, 2, 3, 4, 5], 10)]
    assert b.client("bob").status(pending=True)["pending"] == []
    assert [each["number"] for each in as_json(a.ckpt("ls", "sim", "--json"))] == [1]
    finished = a.ckpt("finish", "sim")
    assert finished.returncode == 0
    for text in (finished.stderr, succeeded(b.ckpt("history", "sim"))):
        assert "dropped 3 steps of alice/sim" in text
        assert f"s1 {lack}" in text
    assert a.client().jobs()[0].pending == []


def test_a_rank_with_another_label_is_named(two):
    ranks = Ranks(two(), 3)
    ranks.store("s1", [0, 1]), ranks.store("S1", [2]), ranks.store("s2", [0])
    assert ["s1 of" in each and "lacks part 2" in each for each in ranks.warnings] == [True]


def test_a_step_that_is_being_committed_is_no_cause_for_a_warning(serve, monkeypatch):
    monkeypatch.setattr(SpoolGroups, "is_whole", lambda *_: False)
    ranks = Ranks([serve()] * 2, 2)
    ranks.store("s1"), ranks.store("s2", [0]), ranks.store("s3", [0])
    assert ranks.warnings == []
    monkeypatch.setattr("ckptserver.service.pending._PATIENCE_SECONDS", 0)
    ranks.store("s4", [0])
    assert ["2 of 2 parts but is not committed" in each for each in ranks.warnings] == [True]


def test_a_step_that_has_long_been_quiet_is_named_by_the_next(two, monkeypatch):
    monkeypatch.setattr("ckptserver.service.pending._PATIENCE_SECONDS", 0)
    ranks = Ranks(two(), 2)
    ranks.store("s1", [1]), ranks.store("s2", [1])
    assert ["lacks part 0" in each for each in ranks.warnings] == [True]


def test_a_missed_step_goes_with_the_next_checkpoint_and_never_follows_it(two):
    ranks = Ranks(two(), 2)
    assert [ranks.store("s1", [0]), ranks.store("s2"), ranks.store("s1", [1])] == [None, 1, None]
    assert ["s1 has 1 of 2 parts and lacks part 1" in each for each in ranks.warnings] == [True]
    assert [each.label for each in ranks.clients[0].list("sim")] == ["s2"]


def test_a_label_may_be_used_again_once_its_step_has_committed(two):
    ranks = Ranks(two(), 2)
    assert [ranks.store("latest", size=size) for size in (10, 20, 30)] == [1, 2, 3]
    assert [len(get(ranks.clients[0], part=rank)) for rank in range(2)] == [30, 30]


def test_missed_steps_never_stop_a_checkpoint_that_fits_and_stay_bounded(two):
    ranks = Ranks(two("--quota", "800"), 4)
    assert ranks.store("s0", size=100) == 1
    for step in range(1, 9):
        ranks.store(f"s{step}", [0, 1, 2], size=100)
        assert ranks.clients[0].jobs()[0].pending_bytes <= 800 + 300
    assert any("other steps need the room (s2 has" in each for each in ranks.warnings)
    with pytest.raises(NoSpace):
        put(ranks.clients[0], "other", b"x" * 100)
    assert ranks.store("s9", size=100) == 2
    assert ranks.clients[1].jobs()[0].pending_bytes == 0
    with pytest.raises(NoSpace):
        ranks.store("too large", size=300)


def test_a_rank_that_runs_ahead_costs_no_step_under_a_tight_quota(two):
    ranks = Ranks(two("--quota", "400"), 2)
    for step in range(4):
        ranks.store(f"s{step}", [0], size=100)
    assert [ranks.store(f"s{step}", [1], size=100) for step in range(4)] == [1, 2, 3, 4]


def test_a_rank_that_is_more_than_a_quota_behind_still_gets_the_last_step(two):
    ranks = Ranks(two("--quota", "400"), 2)
    for rank in (0, 1):
        for step in range(10):
            ranks.store(f"s{step}", [rank], size=100)
    assert ranks.clients[0].list("sim")[-1].label == "s9"


def test_a_rank_that_stays_more_than_a_quota_ahead_does_not_stop_all_checkpoints(two):
    ranks, lead, numbers = Ranks(two("--quota", "400"), 2), 7, []
    for step in range(3 * lead):
        ranks.store(f"s{step}", [0], size=100)
        if step >= lead:
            numbers.append(ranks.store(f"s{step - lead}", [1], size=100))
    assert any(numbers[:lead])
    assert any(numbers[lead:])


def test_one_large_part_is_not_taken_for_the_size_of_those_not_yet_read(fleet, monkeypatch):
    monkeypatch.setattr("ckptserver.storage.bucket.parts.members._READ_FOR_AN_ESTIMATE", 2)
    monkeypatch.setattr("ckptserver.service.pending.SHARED_USAGE_SECONDS", 0)
    ranks = Ranks(fleet("--quota", "2000"), 20)
    ranks.store("s", range(1, 20, 2)), ranks.store("s", [0], size=1000)
    assert ranks.store("s", range(2, 20, 2)) == 1


def test_of_many_steps_the_oldest_are_named_and_all_are_counted(two):
    ranks = Ranks(two(), 2)
    for step in range(12):
        ranks.store(f"s{step}", [0])
    assert len(ranks.clients[1].finish("sim").pending) == 10
    assert "dropped 12 steps" in ranks.warnings[-1]
    assert "s3 has 1 of 2 parts and lacks part 1; and 8 more" in ranks.warnings[-1]


def test_beyond_the_limit_the_oldest_steps_go_with_a_warning(two, monkeypatch):
    monkeypatch.setattr("ckptserver.service.pending.MAX_PENDING_STEPS", 2)
    ranks = Ranks(two(), 2)
    for label in "abc":
        ranks.store(label, [0])
    assert [each["label"] for each in ranks.clients[1].jobs()[0].pending] == ["b", "c"]
    assert "(a has 1 of 2 parts and lacks part 1)" in ranks.warnings[0]


def test_parts_expire_and_the_history_says_so(two):
    a, b = servers = two("--expire-parts", "1s")
    Ranks(servers, 2).store("s1", [0])
    eventually(lambda: "no more parts have come" in succeeded(b.ckpt("history", "sim")), 60)
    assert a.client().jobs()[0].pending == []


def test_the_history_counts_more_parts_than_it_has_lines_for(two, monkeypatch):
    monkeypatch.setattr("ckptserver.storage.history.MAX_BYTES", 8 << 10)
    ranks = Ranks(servers := two(), 40)
    ranks.store("s1")
    assert "stored 40 parts of checkpoint 1 (s1): 400 B" in servers[0].ckpt("history", "sim").stdout


def test_a_stuck_commit_holds_few_threads_and_no_other_job(server, client, monkeypatch):
    entered, release, commit = threading.Event(), threading.Event(), SpoolGroups._drop
    lanes = server.daemon.service._lanes

    def stuck(*arguments):
        entered.set()
        release.wait(100)
        return commit(*arguments)

    monkeypatch.setattr(SpoolGroups, "_drop", stuck)
    with ThreadPoolExecutor(41) as threads:
        try:
            first = threads.submit(put, client, label="a", part=(0, 1))
            assert entered.wait(60)
            rest = [threads.submit(put, client, label="b", part=(r, 40)) for r in range(40)]
            eventually(lambda: len(server.daemon.service.transfers) == 41, 60)
            assert (client.start("other").number, put(client, "other")) == (1, 1)
            assert [job.job for job in client.jobs()] == ["alice/other", "alice/sim"]
            # A part that has just come reads its job for a moment, on a thread of its own.
            eventually(lambda: lanes.control.busy <= 8)
        finally:
            release.set()
        assert (first.result(), max(each.result() or 0 for each in rest)) == (1, 2)


def test_a_retry_elsewhere_commits_for_a_server_that_died_and_sends_nothing(
    fleet, bucket, tree, monkeypatch
):
    def store(server, rank, **how):
        monkeypatch.setattr("ckptserver.client.operations._new_id", lambda: f"{rank}" * 32)
        files = tree({"data": noise(MIB, rank)})
        return server.client(**how).store("sim", files, label="a", part=(rank, 2))

    def refuse_the_commit(call, method, key, _):
        if method == "put" and key.startswith("jobs/"):
            raise Fault("HTTP 403")
        return call()

    a, b = fleet()
    store(a, 0)
    bucket.faults.around = refuse_the_commit
    with pytest.raises(CheckpointError):
        store(a, 1, timeout=0)
    a.stop()
    bucket.faults.mend()
    assert "but is not committed" in b.client().jobs()[0].pending[0]["detail"]
    retried = store(b, 1)
    assert (retried.number, retried.bytes_transferred, store(b, 0).number) == (1, 0, None)
    assert get(b.client(), part=0) == noise(MIB, 0)


def test_a_part_is_a_delta_through_a_server_that_never_saw_the_last(fleet, tree):
    a, b = fleet()

    def moved(server, label, end):
        sources = [tree({"data": noise(MIB, rank) + end}) for rank in range(2)]
        stored = [
            server.client().store("sim", sources[r], label=label, part=(r, 2)) for r in (0, 1)
        ]
        return [each.bytes_transferred for each in stored]

    assert (moved(a, "a", b"1"), moved(b, "b", b"2")) == ([MIB + 1] * 2, [1, 1])
    assert get(a.client(), part=1) == noise(MIB, 1) + b"2"


def test_the_cache_lets_go_of_parts_that_another_server_has_pruned(fleet):
    ranks = Ranks(servers := fleet(), 2)
    for step in range(8):
        ranks.store(f"s{step}")
    eventually(lambda: len([*(servers[0].spool / "cache").iterdir()]) <= 3)


def test_a_part_costs_the_same_however_many_there_are_and_leaves_the_jobs_objects_alone(
    fleet, bucket
):
    servers = fleet()

    def cost(job, parts):
        requests, read = Counter(), Counter()

        def count(call, method, key, _):
            found = call()
            if f"/{job}" in key:
                requests[method, key.partition("/")[0]] += 1
                read["bytes"] += len(found.content) if method == "get" and found else 0
            return found

        clients = [each.client(timeout=120) for each in servers]
        for label in "ab":  # the second step has a checkpoint in its record
            bucket.faults.around = count if label == "b" else bucket.faults.around
            with ThreadPoolExecutor(8) as ranks:
                where = [{"label": label, "part": (rank, parts)} for rank in range(parts)]
                list(ranks.map(lambda at: put(clients[at["part"][0] % 2], job, **at), where))
        bucket.faults.mend()
        # Both servers may try to begin the group, and to commit it.
        assert requests["put", "jobs"] <= 4
        assert requests["put", "history"] == 1
        return requests.total() / parts, read["bytes"] / parts

    few, many = cost("few", 16), cost("many", 160)
    assert many[0] <= 1.25 * few[0]
    assert many[1] <= 1.25 * few[1]
    assert len(bucket.read("jobs/alice/many")) < len(bucket.read("jobs/alice/few")) + 200
