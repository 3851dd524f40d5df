"""The blocking client: retries, progress, server lists, threads and forks."""

import logging
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptserver import Client, Invalid, Unavailable
from tests.support.commands import succeeded
from tests.support.proxy import DOWN, UP, Fault
from tests.support.servers import ThreadServer
from tests.support.trees import MIB, contents, noise


def test_a_jobs_whole_life_with_a_client_from_the_environment(server, tree, target, monkeypatch):
    for name, value in server.env().items():
        monkeypatch.setenv(name, value)
    with Client() as client:
        run = client.start("alice/sim")
        assert (run.number, run.resume_from) == (1, None)
        saved = client.store("alice/sim", [tree({"a": "12"})], label="step-100", run=run.number)
        assert (saved.number, saved.bytes, saved.files) == (1, 2, 1)
        run = client.start("alice/sim")
        assert (run.number, run.resume_from) == (2, 1)
        client.finish("alice/sim", run=run.number)
        assert client.restore("alice/sim", to=target).finished
        assert [each.label for each in client.list("alice/sim")] == ["step-100"]


def test_progress_rises_to_the_total(client, tree, target):
    size, stores, restores = 3 * MIB + 1, [], []
    client.store("sim", tree({"a": noise(size - 1), "b": "1"}), progress=stores.append)
    client.restore("sim", target, progress=restores.append)
    for reports in (stores, restores):
        done = [each.done for each in reports]
        assert done == sorted(done)
        assert done[0] < done[-1] == size
        assert {(each.phase, each.total) for each in reports} == {("moving", size)}


def test_a_callbacks_error_ends_the_call_unchanged(client, tree, target):
    client.store("sim", tree({"a": "1"}))
    with pytest.raises(ZeroDivisionError):
        client.store("sim", tree({"a": noise(2 * MIB)}), progress=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        client.restore("sim", target, progress=lambda _: 1 / 0)
    assert (len(client.list("sim")), target.exists()) == (1, False)


@pytest.mark.parametrize("action", ["reset", "flip"])
def test_transfers_are_retried_over_a_bad_link(server, proxy, tree, target, action):
    files, reports = {"a": noise(3 * MIB)}, []

    def over(direction):
        return server.client(via=proxy(server, Fault(direction, action, after=MIB + 9)))

    assert over(UP).store("sim", tree(files), progress=reports.append).number == 1
    over(DOWN).restore("sim", target, progress=reports.append)
    assert contents(target) == files
    assert len([each for each in reports if each.phase == "retrying" and each.error]) == 2
    assert all(each.done <= each.total for each in reports)


def test_a_lost_acknowledgement_does_not_store_twice(server, client, proxy, tree):
    lossy = server.client(via=proxy(server, lost := Fault(DOWN, at="ok")))
    assert lossy.store("sim", tree({"a": "1"})).number == 1
    assert lost.struck.is_set()
    assert len(client.list("sim")) == 1


def test_a_call_waits_for_a_server_to_come_back(server, client, tree):
    client.status()
    server.stop()
    retries = []

    def start_at_the_third(progress):
        retries.append(progress)
        if len(retries) == 3:
            server.start()

    assert client.store("sim", tree({"a": "1"}), progress=start_at_the_third).number == 1


def test_a_stalled_server_times_out(server, proxy):
    stalled = server.client(via=proxy(server, Fault(DOWN, "stall", at="hello")), timeout=0.2)
    with pytest.raises(Unavailable, match="no progress"):
        stalled.list("sim")


def test_a_port_that_is_no_ckptserver_is_never_taken_for_none(server):
    wrong = Client(f"127.0.0.1:{server.metrics_port}", token=server.token(), timeout=0)
    with wrong, pytest.raises(Unavailable):
        wrong.list("sim")


def test_a_dead_server_in_a_list_is_passed_over(server, nowhere, tree):
    with Client(f"{nowhere}, ckpt://{server.address}/", token=server.token()) as client:
        assert client.store("sim", tree({"a": "1"})).number == 1
        assert [each.number for each in client.list("sim")] == [1]


def test_a_list_fails_over_to_a_server_of_the_same_store(server, client, tree, tmp_path, target):
    client.store("sim", tree({"a": "1"}))
    server.stop()
    copy = shutil.copytree(server.spool, tmp_path / "copy")
    server.start()
    with ThreadServer(copy) as twin:
        with Client(f"{server.address},{twin.address}", token=server.token()) as both:
            both.list("sim")
            server.stop()
            both.restore("sim", target)
        assert twin.transfers(2)[1]["kind"] == "S S"
    assert contents(target) == {"a": b"1"}


def test_none_is_not_believed_of_servers_with_different_stores(serve, tree, target):
    empty, full = serve(), serve()
    full.client(None).store("sim", tree({"a": "1"}))
    with Client(f"{empty.address},{full.address}") as client:
        for call in (lambda: client.restore("sim", target), lambda: client.start("sim")):
            with pytest.raises(Invalid, match="different checkpoints"):
                call()


def test_threads_share_a_client(client, tree, target):
    sources = [tree({"a": noise(MIB + index, index)}) for index in range(12)]

    def round_trip(index):
        client.store(f"job{index}", sources[index])
        client.restore(f"job{index}", target / str(index))
        return contents(target / str(index))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(round_trip, range(12))) == [*map(contents, sources)]


FORKING = """
import os, sys, ckptserver
with ckptserver.Client() as client:
    with client.upload("parent") as upload, upload.open("a") as file:
        client.status()  # leaves an idle connection
        file.write(b"before ")
        if not os.fork():
            sys.exit(any(client.start("child").job != "alice/child" for _ in range(20)))
        assert all(client.start("other").job == "alice/other" for _ in range(20))
        assert os.wait()[1] == 0
        file.write(b"after")
    with client.checkpoint("parent") as saved:
        if not os.fork():
            try:
                saved.open("a").read()
            except ckptserver.Invalid as error:
                sys.exit("fork" not in str(error))
            sys.exit("the child used its parent's connection")
        assert os.wait()[1] == 0
        print(saved.open("a").read().decode())
"""


def test_a_forked_child_leaves_its_parents_connections_alone(server):
    how = {"env": os.environ | server.env(), "capture_output": True, "text": True}
    assert succeeded(subprocess.run([sys.executable, "-c", FORKING], **how)) == "before after\n"
    assert [each["kind"] for each in server.transfers(2)] == ["R S", "S S"]


def test_warnings_go_to_the_logger_by_default(client, tree, caplog):
    os.mkfifo((source := tree({})) + "/pi\npe")
    client.store("sim", source)
    skipped, empty = caplog.record_tuples
    assert skipped[:2] == ("ckptserver", logging.WARNING)
    assert r"pi\npe" in skipped[2]
    assert "the checkpoint is empty" in empty[2]


@pytest.mark.parametrize(
    "wrong",
    [
        {"job": None},
        {"job": ""},
        {"paths": []},
        {"label": 100},
        {"meta": {"step": 100}},
        {"run": "1"},
        {"run": True},
        {"deadline": -1},
        {"require": ["colour"]},
    ],
)
def test_a_wrong_argument_is_invalid_before_anything_is_sent(nowhere, tree, wrong):
    with Client(nowhere, timeout=0) as client, pytest.raises(Invalid):
        client.store(**{"job": "sim", "paths": tree({"a": "1"})} | wrong)


def test_results_and_errors_can_cross_to_another_process(client, tree):
    stored = client.store("sim", tree({"a": "1"}))
    assert pickle.loads(pickle.dumps(stored)) == stored
    error = pickle.loads(pickle.dumps(Unavailable("why", "busy", retry=False)))
    assert (type(error), str(error), error.code, error.retry) == (Unavailable, "why", "busy", False)
