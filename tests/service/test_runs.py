"""Starting, fencing, finishing and removing."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptserver import Finished, Invalid, NotFound, Superseded
from ckptserver.service.stores import Stores
from tests.support.proxy import DOWN, UP, Fault, Proxy
from tests.support.servers import eventually
from tests.support.spools import get, put, states
from tests.support.trees import MIB, contents, noise
from tests.support.wire import logged_in


def test_a_start_names_the_checkpoint_to_resume_from(client):
    first = client.start("sim")
    put(client, run=first.number)
    second = client.start("sim")
    assert (first.number, first.resume_from, second.number, second.resume_from) == (1, None, 2, 1)


def test_only_the_current_run_may_store_or_finish(client):
    client.start("sim")
    client.start("sim")
    for act in (lambda run: put(client, run=run), lambda run: client.finish("sim", run=run)):
        with pytest.raises(Superseded, match="run 2 has replaced it"):
            act(1)
        with pytest.raises(Invalid, match="never started"):
            act(3)
    assert put(client, run=2) == 1


@pytest.mark.parametrize("run", [None, 1])
@pytest.mark.parametrize(
    ("event", "error"), [("start", Superseded), ("remove", Superseded), ("finish", Finished)]
)
def test_an_upload_that_began_first_cannot_commit(server, client, run, event, error):
    client.start("sim")

    def overtaken():
        with client.upload("sim", run=run) as upload, upload.open("data") as file:
            file.write(noise(2 * MIB))
            getattr(client, event)("sim")

    with pytest.raises(error):
        overtaken()
    assert not list(server.job_folder("alice/sim").glob("0*"))
    assert server.transfers(1)[0]["cause"] == error.code
    assert not os.listdir(server.spool / "uploads")


def test_a_store_that_arrived_first_stays_in_its_run_when_a_start_overtakes_it(
    server, client, monkeypatch
):
    client.start("sim")
    admit = Stores._admit

    def overtaken(*arguments):
        server.client().start("sim")
        admit(*arguments)

    monkeypatch.setattr(Stores, "_admit", overtaken)
    with pytest.raises(Superseded):
        put(client)
    assert states(client) == {}


def test_a_retry_does_not_slip_into_the_run_that_replaced_it(server, client, tree):
    def start_meanwhile(progress):
        if progress.phase == "retrying":
            client.start("sim")

    with Proxy(server, Fault(UP, after=MIB)) as proxy, pytest.raises(Superseded):
        server.client(via=proxy).store("sim", tree({"a": noise(2 * MIB)}), progress=start_meanwhile)
    assert states(client) == {}


@pytest.mark.parametrize("size", [10, 2 * MIB])
@pytest.mark.parametrize("meanwhile", ["nothing", "start", "finish", "restart"])
def test_a_commit_whose_reply_was_lost_gives_one_checkpoint(server, client, tree, size, meanwhile):
    def interfere(progress):
        if progress.phase == "retrying" and meanwhile == "restart":
            server.restart()
        elif progress.phase == "retrying" and meanwhile != "nothing":
            getattr(client, meanwhile)("sim")

    with Proxy(server, lost := Fault(DOWN, at="ok")) as proxy:
        stored = server.client(via=proxy).store("sim", tree({"a": noise(size)}), progress=interfere)
    assert lost.struck.is_set()
    assert (stored.number, states(client)) == (1, {1: "good"})
    assert [line["kind"] for line in server.transfers(1)] == ["R S"]


@pytest.mark.parametrize(
    ("request_", "options", "after"),
    [
        ("start", {}, [("open", 1, 2)]),
        ("finish", {}, [("finished", 0, 1)]),
        ("remove", {"number": 2}, [("open", 0, 1)]),
        ("remove", {}, []),
    ],
)
def test_a_request_whose_reply_was_lost_acts_once(server, client, request_, options, after):
    put(client)
    put(client)
    with Proxy(server, lost := Fault(DOWN, at="ok")) as proxy:
        getattr(server.client(via=proxy), request_)("sim", **options)
    assert lost.struck.is_set()
    assert [(job.state, job.run, job.checkpoints) for job in client.jobs()] == after


def test_a_reader_paused_during_a_prune_finishes_with_its_checkpoint(server, client, tree, target):
    files = {"a": noise(MIB), "b": noise(MIB, 1), "c": b"not yet opened"}
    client.store("sim", tree(files))
    with ThreadPoolExecutor() as pool, Proxy(server, pause := Fault(UP, "stall", at="read")) as via:
        restoring = pool.submit(server.client(via=via).restore, "sim", target)
        assert pause.struck.wait(20)
        put(client, content=b"second")
        put(client, content=b"third")
        server.daemon.spool.reclaim()
        assert list(states(client)) == [2, 3]
        pause.release.set()
        assert restoring.result().number == 1
    assert contents(target) == files
    eventually(lambda: not os.listdir(server.spool / "trash"))


def test_clock_steps_change_no_order(server, client, monkeypatch):
    now = time.time()
    for number, days in enumerate([400, 0, -400, 30, -4000], 1):
        monkeypatch.setattr(time, "time", lambda days=days: now + days * 86400)
        run = client.start("sim")
        assert (run.number, run.resume_from) == (number, number - 1 or None)
        assert put(client, content=b"%d" % number, label=f"step-{9 - number}") == number
        server.restart()
        assert get(client) == b"%d" % number
    older, newer = client.list("sim")
    assert (older.number, newer.number) == (4, 5)
    assert older.time > newer.time


def test_ranks_with_one_key_share_a_run_and_a_checkpoint(server, client):
    put(client)
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda _: client.start("sim", key="attempt-1"), range(8)))
    put(client)
    server.restart()
    runs.append(client.start("sim", key="attempt-1"))
    assert {(run.number, run.resume_from) for run in runs} == {(1, 1)}


def test_a_late_rank_of_a_replaced_run_cannot_fence_its_successor(client):
    client.start("sim", key="old")
    client.start("sim", key="new")
    with pytest.raises(Superseded):
        client.start("sim", key="old")
    assert put(client, run=2) == 1


def test_stores_that_race_get_a_number_each(serve):
    client = serve("--keep", 20).client()
    with ThreadPoolExecutor(12) as pool:
        numbers = list(pool.map(lambda n: put(client, content=b"%d" % n), range(12)))
    assert sorted(numbers) == list(range(1, 13))
    assert [int(get(client, number=number)) for number in numbers] == list(range(12))


def test_a_finished_job_keeps_its_results_and_stays_finished(server, client, target):
    put(client)
    put(client, content=b"results")
    client.finish("sim")
    server.restart()
    assert states(client) == {2: "good"}
    for refused in (lambda: client.start("sim"), lambda: put(client)):
        with pytest.raises(Finished):
            refused()
    assert client.restore("sim", target).finished
    assert contents(target) == {"data": b"results"}
    assert client.start("sim", reopen=True).resume_from == 2
    assert put(client) == 3
    assert not client.restore("sim", target).finished


def test_a_removed_job_fences_its_runs_and_gives_no_number_twice(server, client):
    run = client.start("sim").number
    put(client)
    client.remove("sim", number=put(client))
    server.restart()
    assert put(client) == 3
    client.remove("sim")
    server.restart()
    with pytest.raises(Superseded, match="the job was removed"):
        put(client, run=run)
    with pytest.raises(NotFound):
        get(client)
    assert client.jobs() == []
    assert put(client) == 4
    with pytest.raises(Superseded):
        put(client, run=run)


def test_the_run_comes_from_the_argument_and_then_from_ckpt_run(client, monkeypatch):
    client.start("sim")
    client.start("sim")
    monkeypatch.setenv("CKPT_RUN", "1")
    for stale in (lambda: put(client), lambda: client.finish("sim")):
        with pytest.raises(Superseded):
            stale()
    assert put(client, run=2) == 1
    assert get(client) == b"state"


@pytest.mark.lengthy
def test_a_job_runs_its_course_through_the_command(server, tree, target):
    ckpt, source = server.ckpt, tree({"data": "x"})
    assert ckpt("start", "sim").stdout == "1\n"
    assert ckpt("start", "sim", "--key", "k").stdout == "2\n"
    assert ckpt("start", "sim", "--key", "k").stdout == "2\n"
    assert ckpt("store", "sim", source, env={"CKPT_RUN": "1"}).returncode == 8
    assert ckpt("store", "sim", source, "--run", "2").returncode == 0
    assert ckpt("finish", "sim", "--run", "1").returncode == 8
    assert ckpt("finish", "sim", "--run", "2").returncode == 0
    assert ckpt("start", "sim").returncode == 9
    assert "has finished" in ckpt("restore", "sim", "--to", target).stderr
    reopened = json.loads(ckpt("start", "sim", "--reopen", "--json").stdout)
    assert (reopened["number"], reopened["resume_from"]) == (3, 1)
    assert ckpt("rm", "sim").returncode == 0
    assert ckpt("restore", "sim", "--to", target).returncode == 3


def test_a_retry_stays_in_its_run_even_if_it_never_heard_of_it(server, client, tree):
    client.start("sim")

    def replace_the_run(progress):
        if progress.phase == "retrying":
            client.start("sim")

    with Proxy(server, Fault(UP, at="commit")) as proxy, logged_in(server) as peer:
        upload = os.urandom(16).hex()
        peer.send("store", job="sim", upload=upload)
        peer.send_file("state", b"of run 1")
        peer.socket.close()
        server.transfers(1)
        client.start("sim")
        with logged_in(server) as again:
            assert again.begin_store("sim", upload=upload)["code"] == "superseded"
        with pytest.raises(Superseded):
            server.client(via=proxy).store("sim", tree({"a": "a"}), progress=replace_the_run)


@pytest.mark.parametrize(("named", "job"), [("sim", "alice/sim"), ("alice/sim", "sim")])
def test_a_run_holds_however_its_job_is_spelt(client, tree, monkeypatch, named, job):
    client.start("sim")
    client.start("sim")
    monkeypatch.setenv("CKPT_RUN", "1")
    monkeypatch.setenv("CKPT_JOB", named)
    with pytest.raises(Superseded):
        client.store(job, tree({"a": "a"}))


def test_a_commit_repeated_after_its_pruning_does_not_come_back_as_the_newest(server, client, tree):
    upload = os.urandom(16).hex()
    with logged_in(server) as peer:
        peer.begin_store("sim", upload=upload)
        peer.call("commit", files=0, bytes=0)
        for _ in range(2):
            client.store("sim", tree({"a": "newer"}))
        assert peer.begin_store("sim", upload=upload)["number"] == 1
    assert [each.number for each in client.list("sim")] == [2, 3]
