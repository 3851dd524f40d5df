"""A run whose work is not becoming checkpoints says so, and the doctor and the history know."""

import re
import time

import pytest

from ckptserver.daemon.native.handlers import HANDLERS
from ckptserver.service import admission, stores
from ckptserver.service.reporting import diagnosis
from tests.support import wire
from tests.support.commands import as_json, succeeded
from tests.support.programs import Runs, ends_with
from tests.support.proxy import UP, Fault
from tests.support.servers import eventually
from tests.support.spools import put

pytestmark = pytest.mark.slow

SOON = ("--quiet", "--warn-after", "0.2s")
OVERDUE = "alice/sim has had no new checkpoint for "
# Repeats a command until the test allows "on".
REPEAT = 'n=0; until [ -e "$OUTSIDE/on" ]; do n=$((n + 1)); {}; sleep 0.02; done; '


def warning(process, words=""):
    return next(line for line in process.stderr if OVERDUE in line and words in line)


def named(server, since=3600):
    with wire.logged_in(server) as peer:
        answer = peer.call("diagnose", since=since)
        while answer["type"] != "item":
            answer = peer.receive()
    return [(each["job"], each["cause"]) for each in answer["item"]["overdue"]]


@pytest.mark.parametrize(
    ("script", "flags", "cause", "words"),
    [
        ("echo 1 > state", (), "no-save", "such as state, but sh does not say when"),
        ("echo 1 > t; mv t v1.ckpt", ("--watch", "last.ckpt"), "watch", "--watch"),
        ("echo 1 > state", ("--watch", "state"), "watch", "state"),
        (
            'exec 3> "$OUTSIDE/state"; ' + REPEAT.format("echo $n >&3"),
            (),
            "outside",
            r"writes outside \S+ \(it writes \S+/state\)",
        ),
        ("head -c 99000 /dev/urandom > t; mv t s", ("--watch", "s"), "store-fails", "quota"),
    ],
    ids=["no save", "wrong pattern", "in place", "outside", "quota"],
)
def test_a_run_without_checkpoints_says_why_and_the_doctor_names_it(
    serve, tmp_path, script, flags, cause, words
):
    with Runs(server := serve("--quota", "64K"), tmp_path) as runs:
        process = runs.start(script + "\nidle", *SOON, *flags)
        assert any(OVERDUE in line and re.search(words, line) for line in process.stderr)
        eventually(lambda: named(server) == [("alice/sim", cause)])
        assert process.poll() is None


def test_the_warning_repeats_ever_less_often_and_a_checkpoint_ends_it(runs, server):
    process = runs.start("echo 1 > state; await on; ckpt commit; idle", *SOON)
    for _ in range(3):
        warning(process)

    def waits():
        return [e["seconds"] for e in runs.client.history("sim")[0].events if "cause" in e]

    eventually(lambda: len(waits()) >= 3)
    first, second, third, *_ = waits()
    assert 0.2 <= first <= second / 1.99 <= third / 1.99**2
    report = as_json(server.ckpt("doctor", "--json"))
    assert [each["job"] for each in report["overdue"]] == ["alice/sim"]
    [check] = [each for each in report["checks"] if each["check"] == "job"]
    assert check["state"] == "warning"
    assert re.match(r"alice/sim had gone .* `ckpt commit`", check["detail"])
    assert re.search(r"OVERDUE: .* `ckpt commit`", succeeded(server.ckpt("history", "sim")))
    runs.allow("on")
    runs.hear("idle")
    eventually(lambda: named(server) == [])


def test_checkpoints_with_nothing_new_do_not_end_the_warning(runs, server):
    script = REPEAT.format("echo same > t; mv t s; sleep 0.1") + "echo new > t; mv t s; idle"
    warning(runs.start(script, *SOON, "--watch", "s"), "hold nothing new")
    eventually(lambda: named(server) == [("alice/sim", "unchanged")])
    newest = runs.numbers()[-1]
    eventually(lambda: runs.numbers()[-1] > newest)
    assert named(server)
    runs.allow("on")
    eventually(lambda: named(server) == [])


def test_a_server_that_was_away_is_told_when_it_is_back(runs, server):
    process = runs.start("say began; await on; echo 1 > state; idle", *SOON, "--timeout", "0")
    runs.hear("began")
    server.stop()
    runs.allow("on")
    warning(process, "such as state")
    server.start()
    eventually(lambda: named(server) == [("alice/sim", "no-save")])


@pytest.mark.parametrize(("cause", "words"), [("waits", "queue"), ("slow", "a store has run for")])
def test_a_store_that_does_not_end_is_named(
    serve, tmp_path, proxy, stack, monkeypatch, cause, words
):
    monkeypatch.setattr(admission, "_WINDOW_SECONDS", 1e9)
    monkeypatch.setattr(admission, "_QUANTUM_SECONDS", 1e9)
    server, via = serve("--max-stores", 1), None
    if cause == "waits":
        monkeypatch.setattr(stores, "SMALL_BYTES", 0)  # a small store needs no slot
        stack.enter_context(wire.logged_in(server)).begin_store("other")
    else:
        via = proxy(server, *(Fault(UP, "stall", at="commit") for _ in range(4)))
    runs = stack.enter_context(Runs(server, tmp_path))
    script = "echo 1 > t; mv t s; idle"
    warning(runs.start(script, *SOON, "--watch", "s", via=via), words)
    eventually(lambda: named(server) == [("alice/sim", f"store-{cause}")])


def test_a_steady_slow_pace_is_no_cause_for_alarm(runs, server, monkeypatch):
    """An earlier run took an hour for its checkpoint."""
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda real=time.time: real() - 3600)
        runs.client.start("sim")
    put(runs.client)
    assert OVERDUE not in runs.run("echo 1 > state; sleep 0.6; exit 3", *SOON, status=3)


@pytest.mark.parametrize(
    ("script", "limit"), [("sleep 0.6", "0.1s"), ("echo 1 > state; sleep 0.3", "0")]
)
def test_an_idle_program_gets_no_warning_nor_one_that_wants_none(runs, script, limit):
    assert OVERDUE not in runs.run(script + "; exit 3", "--warn-after", limit, status=3)


def test_a_server_that_does_not_know_the_request_does_no_harm(runs, monkeypatch):
    monkeypatch.delitem(HANDLERS, "overdue")
    process = runs.start("echo 1 > state; await on", *SOON)
    warning(process)
    warning(process)
    runs.allow("on")
    assert "upgrade" not in ends_with(process, 0)


def test_the_doctor_names_a_job_across_runs_and_restarts_until_it_is_settled(
    server, client, monkeypatch
):
    def report(job):
        with wire.logged_in(server) as peer:
            fields = {"run": client.start(job).number, "seconds": 1, "cause": "c", "detail": "d"}
            assert peer.call("overdue", job=job, **fields) == {"type": "ok"}

    for job in ("restarted", "stored", "finished", "removed"):
        report(job)
    put(client, job="stored")
    client.finish("finished")
    client.remove("removed")
    for job in ("restarted", "removed"):
        client.start(job)
    server.restart()
    assert named(server, since=0.001) == [("alice/restarted", "c")]
    monkeypatch.setattr(diagnosis, "OVERDUE_REPEAT_SECONDS", 0)
    assert named(server, since=0.001) == []


@pytest.mark.parametrize(
    ("fields", "code"), [({"run": 2}, "invalid"), ({"job": "bob/sim"}, "denied")]
)
def test_only_a_real_run_of_ones_own_can_be_overdue(server, client, fields, code):
    client.start("sim")
    request = {"job": "sim", "run": 1, "seconds": 1, "cause": "c", "detail": "d"} | fields
    with wire.logged_in(server) as peer:
        assert peer.call("overdue", **request)["code"] == code
