"""Checkpoints that several ranks fill."""

import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import ckptserver
from ckptserver import CheckpointError, Damaged, Finished, Invalid, NoSpace, NotFound, Superseded
from tests.support import manual
from tests.support.commands import as_json, assert_fails, ended, running, running_ckpt, succeeded
from tests.support.crash.calls import CHANGING, READING, intercepted
from tests.support.proxy import DOWN, UP, Fault
from tests.support.servers import BIN, eventually
from tests.support.spools import get, put, states, stored_file
from tests.support.trees import MIB, contents, flip_bit, noise
from tests.support.wire import logged_in


def step(client, label, ranks=(0, 1), of=2, **options):
    """Stores these parts in turn, and gives their numbers."""
    return [
        put(client, content=f"{label} {rank}".encode(), label=label, part=(rank, of), **options)
        for rank in ranks
    ]


def waiting(server):
    return list(server.job_folder("alice/sim").glob("aside-*"))


def send_part(server, upload, rank, **fields):
    """Stores an empty part of two under a given id, as a retry would."""
    with logged_in(server) as peer:
        answer = peer.begin_store(
            "sim", upload=upload * 16, label="a", part=rank, parts=2, **fields
        )
        return peer.call("commit", files=0, bytes=0) if answer["type"] == "ready" else answer


def test_when_one_of_four_ranks_dies_the_earlier_checkpoint_stays_the_newest_for_all(
    server, client, proxy, tree, target
):
    run = client.start("sim", key="first").number
    assert step(client, "one", range(4), 4, run=run) == [None, None, None, 1]
    assert step(client, "two", range(3), 4, run=run) == [None] * 3
    stall = Fault(UP, "stall", after=MIB)
    arguments = ("store", "sim", tree({"data": noise(3 * MIB)}), "--part", "3/4", "--label", "two")
    with running_ckpt(server, *arguments, via=proxy(server, stall)) as last_rank:
        assert stall.struck.wait(60)
        last_rank.kill()
    assert [get(client, part=rank) for rank in range(4)] == [b"one %d" % r for r in range(4)]

    runs = [client.start("sim", key="second") for _ in range(4)]
    assert {(each.number, each.resume_from) for each in runs} == {(2, 1)}
    assert step(client, "two", [3], 4) == [None]  # it must not join the dead attempt's three
    assert states(client) == {1: "good"}


def test_parts_lie_in_their_own_folders_and_the_checkpoint_shows_the_totals(server, client):
    assert step(client, "a", [2, 0], 3, meta={"k": "v"}) == [None, None]
    with pytest.raises(NotFound):
        get(client, part=0)
    assert step(client, "a", [1], 3, meta={"k": "last"}) == [1]
    (saved,) = client.list("sim")
    assert (saved.parts, saved.files, saved.bytes, saved.meta) == (3, 3, 9, {"k": "v"})
    assert stored_file(server, 1, "parts/2/files/data").read_bytes() == b"a 2"
    assert waiting(server) == []
    with client.checkpoint("sim", part=1) as part:
        assert part.meta == {"k": "last"}
    logged = [(each["part"], each.get("number")) for each in server.transfers(5)]
    assert logged == [("2", None), ("0", None), ("0", None), ("1", "1"), ("1", "1")]


def test_a_key_that_is_used_again_after_a_checkpoint_draws_a_warning(server):
    warnings = []
    client = server.client(on_warning=warnings.append)
    client.start("sim", key="77"), step(client, "a", [0]), client.start("sim", key="77")
    assert warnings == []
    step(client, "a", [1])
    assert client.start("sim", key="77").number == 1
    assert "already stored checkpoint 1" in warnings[0]


def test_parts_join_only_on_the_same_label_and_count(client):
    assert step(client, "a", [0]) + step(client, "b", [1]) + step(client, "a", [1], 3) == [None] * 3
    assert step(client, "a", [1]) + step(client, "b", [0]) == [1, 2]
    assert get(client, part=0, number=1) == b"a 0"


def test_of_ranks_that_store_at_once_exactly_one_gets_the_number(client):
    with ThreadPoolExecutor(24) as ranks:
        numbers = [*ranks.map(lambda rank: step(client, "a", [rank], 24)[0], range(24))]
    assert [number for number in numbers if number] == [1]
    assert client.verify("sim")[0].files == 24


def test_a_late_part_costs_no_more_calls_than_an_early_one(serve):
    server = serve("--quota", "1G")
    client, calls = server.client(), []

    def count(name, call):
        # The upkeep looks at the disk by the clock.
        if "/jobs/" in str(call.args[0]):
            calls.append(name)
        return call()

    def cost(rank):
        calls.clear()
        with intercepted(CHANGING + READING, count):
            step(client, "a", [rank], 100)
        return len(calls)

    costs = [cost(rank) for rank in range(30)]
    assert 0 < min(costs[-5:]) <= min(costs[2:7])


def test_waiting_parts_survive_a_restart_and_still_count_toward_the_quota(serve):
    server = serve("--quota", "1000")
    put(server.client(), content=b"x" * 600, label="a", part=(0, 2))
    server.restart()
    client = server.client()
    with pytest.raises(NoSpace):
        put(client, "other", b"x" * 600)
    assert step(client, "a", [1]) == [1]
    assert get(client, part=0) == b"x" * 600


def test_a_job_in_parts_needs_no_more_quota_than_keep_times_its_size(serve):
    client = serve("--quota", "400").client()
    for label in "abcd":
        for rank in range(2):
            number = put(client, content=b"x" * 100, label=label, part=(rank, 2))
    assert number == 4


@pytest.mark.parametrize(
    ("end", "error"), [("start", Superseded), ("remove", Superseded), ("finish", Finished)]
)
def test_the_end_of_a_run_refuses_its_parts_and_frees_their_room(serve, end, error):
    server = serve("--quota", "1000")
    client = server.client()
    put(client, content=b"x" * 600, label="a", part=(0, 2))
    late = client.upload("sim", label="a", part=(1, 2))
    with pytest.raises(error), late:
        getattr(client, end)("sim")
    assert waiting(server) == []
    assert put(client, "other", b"x" * 900) == 1


def test_parts_that_wait_too_long_expire(serve):
    server = serve("--expire-parts", "200ms")
    client = server.client()
    step(client, "a", [0])
    eventually(lambda: server.metric("ckptserver_expired_total", kind="upload"))
    assert waiting(server) == []
    assert step(client, "a", [1]) == [None]


def test_a_repeated_part_gets_its_first_answer_before_and_after_the_commit(server, client):
    assert [send_part(server, "a", 0)["number"] for _ in range(2)] == [None, None]
    assert send_part(server, "b", 1)["number"] == 1
    server.restart()
    client.start("sim")
    assert send_part(server, "a", 0, run=0)["number"] is None
    assert send_part(server, "b", 1, run=0)["number"] == 1
    assert (len(server.transfers()), waiting(server), states(client)) == (2, [], {1: "good"})


def test_a_lost_reply_stores_nothing_twice(server, proxy):
    client = server.client(via=proxy(server, Fault(DOWN, at="ok"), Fault(DOWN, at="ok")))
    assert step(client, "a") == [None, 1]
    assert (len(server.transfers()), waiting(server)) == (2, [])


def test_storing_a_waiting_part_again_replaces_it_and_stops_an_earlier_writer(server, client):
    step(client, "a", [0])
    with logged_in(server) as zombie:
        assert zombie.begin_store("sim", label="a", part=0, parts=2)["type"] == "ready"
        assert put(client, content=b"newer", label="a", part=(0, 2)) is None
        refusal = zombie.receive()
    assert (refusal["code"], refusal["retry"]) == ("superseded", False)
    assert step(client, "a", [1]) == [1]
    assert (get(client, part=0), client.list("sim")[0].bytes) == (b"newer", 8)


def test_a_part_of_an_earlier_run_does_not_displace_its_successor(server, client):
    old, new = (client.start("sim").number for _ in range(2))
    upload = client.upload("sim", label="a", part=(0, 1), run=new)
    with upload, pytest.raises(Superseded):
        step(server.client(), "a", [0], 1, run=old)
    assert upload.result.number == 1


def test_a_part_is_a_delta_against_the_same_part(client, tree):
    sources = [tree({"data": noise(MIB, rank)}) for rank in range(3)]

    def moved(label, of):
        stored = (client.store("sim", sources[r], label=label, part=(r, of)) for r in range(of))
        return [each.bytes_transferred for each in stored]

    assert (moved("a", 2), moved("b", 3)) == ([MIB, MIB], [0, 0, MIB])
    assert get(client, part=1) == noise(MIB, 1)
    assert client.store("sim", sources[0]).bytes_transferred == MIB


def test_a_damaged_part_never_falls_back_until_a_new_run_starts(server, client, target):
    client.start("sim")
    step(client, "a"), step(client, "b")
    client.start("sim")
    flip_bit(stored_file(server, 2, "parts/1/files/data"))
    assert get(client, part=0) == b"b 0"
    assert_fails(server.ckpt("cat", "sim", "--part", "1"), 7, "checkpoint 2")
    for rank in range(2):
        with pytest.raises(Damaged, match=r"never falls back .* --number 1"):
            client.restore("sim", target, part=rank)
    assert get(client, part=1, number=1) == get(client, part=1, label="a") == b"a 1"
    assert client.start("sim").resume_from == 1
    assert [get(client, part=rank) for rank in range(2)] == [b"a 0", b"a 1"]


@pytest.mark.parametrize("name", ["files/data", "manifest.jsonl"])
def test_a_restore_that_meets_the_damage_itself_does_not_fall_back(server, client, target, name):
    step(client, "a"), step(client, "b")
    flip_bit(stored_file(server, 2, f"parts/1/{name}"))
    with pytest.raises(Damaged):
        client.restore("sim", target, part=1)
    assert not target.exists()


def test_a_rejected_checkpoint_is_passed_over_by_every_rank(client):
    step(client, "a"), step(client, "b")
    client.reject("sim", number=2)
    assert [get(client, part=rank) for rank in range(2)] == [b"a 0", b"a 1"]


def test_verify_names_the_damaged_part(server, client):
    step(client, "a")
    stored_file(server, 1, "parts/1/files/data").unlink()
    assert client.verify("sim")[0].damage.startswith("in part 1, data")


def test_the_scrub_reads_every_part(serve):
    server = serve("--scrub-interval", "100ms")
    step(client := server.client(), "a")
    flip_bit(stored_file(server, 1, "parts/1/files/data"))
    eventually(lambda: states(client) == {1: "damaged"})


def test_ranks_restore_into_one_folder_at_once(server, client, proxy, tree, target):
    files = [{f"state/{rank}": noise(9000, rank), "state/shared": b"same"} for rank in range(4)]
    for rank, own in enumerate(files):
        client.store("sim", tree(own), label="a", part=(rank, 4))
    stall = Fault(DOWN, "stall", after=100)
    with ThreadPoolExecutor(4) as ranks:
        first = ranks.submit(server.client(via=proxy(server, stall)).restore, "sim", target, part=0)
        assert stall.struck.wait(60)
        list(ranks.map(lambda rank: client.restore("sim", target, part=rank), (1, 2, 3)))
        stall.release.set()
        assert first.result().files == 2
    assert contents(target) == files[0] | files[1] | files[2] | files[3]
    assert os.listdir(target) == ["state"]


@pytest.mark.parametrize(
    ("job", "part", "words"),
    [
        ("sim", None, "has 2 parts; name one with --part 0 to 1, or .* --part all"),
        ("sim", 2, "has 2 parts"),
        ("sim", "0/3", "has 2 parts, not 3"),
        ("whole", 0, "not stored in parts"),
    ],
)
def test_a_restore_of_the_wrong_part_is_never_taken_for_none(client, target, job, part, words):
    step(client, "a"), put(client, "whole")
    with pytest.raises(Invalid, match=words):
        client.restore(job, target, part=part)
    assert states(client, job) == {1: "good"}


@pytest.mark.parametrize(
    "part", ["", "1", "2/2", "0/0", "-1/2", "a/b", "0/2/4", "²/4", (0,), (0.0, 2), (True, 2), 0]
)
def test_a_store_of_no_proper_part_is_refused(client, part):
    with pytest.raises(Invalid, match="part"):
        put(client, label="a", part=part)


@pytest.mark.parametrize(
    "fields",
    [{"part": 0}, {"parts": 2}, {"part": 2, "parts": 2}, {"part": 0, "parts": 1 << 40}],
    ids=str,
)
def test_the_server_checks_a_part_too(server, fields):
    with logged_in(server) as peer:
        assert "part" in peer.begin_store("sim", label="a", **fields)["message"]


def test_a_server_that_knows_no_parts_is_not_sent_any(client, monkeypatch):
    monkeypatch.setattr("ckptserver.daemon.auth.handshake.FEATURES", ("zstd",))
    for call in (lambda: step(client, "a"), lambda: get(client, part=0)):
        with pytest.raises(CheckpointError, match="lacks parts"):
            call()


def test_ckpt_stores_and_restores_parts(server, tree, target):
    store = ("store", "sim", tree({"data": "text"}))
    assert_fails(server.ckpt(*store, "--part", "0/2"), 2, "--label")
    assert as_json(server.ckpt(*store, "--part=0/2", "--label=a", "--json"))["number"] is None
    assert "completes checkpoint 1" in succeeded(server.ckpt(*store, "--part=1/2", "--label=a"))
    assert_fails(server.ckpt("restore", "sim", "--to", target), 2, "--part")
    succeeded(server.ckpt("restore", "sim", "--part", "1", "--to", target))
    assert contents(target) == {"data": b"text"}


def test_the_async_client_stores_and_restores_parts(server, tree, target):
    async def main():
        async with ckptserver.AsyncClient(server.address, token=server.token()) as client:
            await client.store("sim", tree({"data": "zero"}), label="a", part="0/2")
            second = client.upload("sim", label="a", part=(1, 2))
            async with second as upload, upload.open("data") as file:
                await file.write(b"one")
            await client.restore("sim", target, part=0)
            async with client.checkpoint("sim", part=1) as saved, saved.open("data") as file:
                return await file.read()

    assert (trio.run(main), contents(target)) == (b"one", {"data": b"zero"})


@pytest.mark.parametrize(
    ("language", "command", "job", "name"),
    [
        ("sh", ["sh", "-ec"], "fluid", "rank-{}"),
        ("python", [sys.executable, "-c"], "train", "shard"),
    ],
)
def test_the_manuals_ranks_resume_and_go_on(
    server, client, tree, stack, tmp_path, language, command, job, name
):
    for rank in range(2):
        client.store(job, tree({name.format(rank): "2"}), label="step-2", part=(rank, 2))
    env = server.env() | {"PATH": f"{BIN}:{os.environ['PATH']}", "RANKS": "2", "ATTEMPT": "a"}
    command = [*command, *manual.blocks("jobs/parts", language)]
    ranks = [stack.enter_context(running(command, env | {"RANK": r}, cwd=tmp_path)) for r in "01"]
    for rank in ranks:
        succeeded(ended(rank))
    assert [each.label for each in client.list(job)] == ["step-2", "step-3"]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("failing", ["rename", "fsync"])
def test_a_replacement_that_fails_leaves_the_acknowledged_part(server, client, failing, restart):
    def fail_once_the_old_one_has_moved(name, call):
        moved = any(server.job_folder("alice/sim").glob("aside-*/parts/0.replaced"))
        if name == failing and moved:
            raise OSError(errno.EIO, "injected")
        return call()

    step(client, "a", [0])
    with intercepted((failing,), fail_once_the_old_one_has_moved), pytest.raises(CheckpointError):
        put(server.client(timeout=0), content=b"newer", label="a", part=(0, 2))
    if restart:
        server.restart()
    assert (step(client, "a", [1]), get(client, part=0)) == ([1], b"a 0")


def test_finish_names_the_parts_that_never_came(server):
    warnings = []
    step(client := server.client(on_warning=warnings.append), "a", [0, 2, 6], 7)
    assert client.finish("sim").pending[0]["missing"] == [1, 3, 4, 5]
    assert ["a has 3 of 7 parts and lacks parts 1, 3-5" in each for each in warnings] == [True]
