"""A job's runs, as `ckpt history` shows them."""

import json
import re

import pytest

from ckptserver import Denied, Invalid, NotFound, Superseded
from ckptserver.service.reporting import diagnosis
from ckptserver.service.reporting.timeline import runs_of
from ckptserver.storage import history
from ckptserver.storage.history import parse, shortened
from tests.support import manual
from tests.support.commands import as_json, succeeded
from tests.support.platforms import elsewhere
from tests.support.spools import get, put, stored_file
from tests.support.trees import flip_bit
from tests.support.wire import logged_in


def test_it_shows_where_each_run_was_what_it_resumed_from_and_how_it_ended(server):
    with elsewhere(server, host="node3") as first:
        first.start("sim")
        put(first, label="step-1")
    with logged_in(server) as peer:
        peer.begin_store("sim", size=4096)
        peer.send_file("data", b"x" * 100)
    server.transfers(2)
    with elsewhere(server, host="node8\x1b[2J") as second:
        second.start("sim")
        with pytest.raises(Superseded):
            put(second, run=1)
        get(second), put(second), second.finish("sim")
    server.restart()

    runs = as_json(server.ckpt("history", "sim", "--json"))
    names = ("run", "host", "resumed_from", "checkpoints", "ending")
    assert [[run[name] for name in names] for run in runs] == [
        [1, "node3", None, [1], "replaced"],
        [2, "node8\x1b[2J", 1, [2], "finished"],
    ]
    assert [e.get("outcome") for e in runs[0]["events"]] == [
        None,
        "ok",
        "peer-closed",
        "superseded",
    ]
    assert runs[0].keys() == set(manual.first_column("jobs/diagnosis", "Field of a run"))

    shown = succeeded(server.ckpt("history", "sim"))
    assert "\x1b" not in shown
    for words in (
        "run 1 on node3",
        "stored checkpoint 1 (step-1): 5 B",
        "store FAILED after 100 B of 4.0 KiB: peer-closed",
        "replaced by a newer run\n  work lost: ",
        "resumed from checkpoint 1",
        "restored checkpoint 1",
        "2 runs, 2 checkpoints",
    ):
        assert words in shown


def test_a_run_that_fell_back_resumed_from_what_it_really_restored(server, client, target):
    put(client), put(client)
    flip_bit(stored_file(server, 2))
    assert client.start("sim").resume_from == 2
    client.restore("sim", target)
    assert [(run.run, run.resumed_from) for run in client.history("sim")] == [(0, None), (1, 1)]
    assert "checkpoint 2 was found damaged" in succeeded(server.ckpt("history", "sim"))


def test_naming_a_run_that_never_started_invents_none(client, monkeypatch):
    client.start("sim"), put(client)
    monkeypatch.setenv("CKPT_RUN", "77")
    get(client)
    with pytest.raises(Invalid):
        put(client)
    assert [run.run for run in client.history("sim")] == [1]


def test_the_parts_of_a_step_share_a_line(server, client):
    for label, rank in zip("abaab", (0, 0, 1, 2, 1), strict=True):
        put(client, label=label, part=(rank, 3))
    lines = succeeded(server.ckpt("history", "sim")).splitlines()
    assert "stored 3 parts of checkpoint 1 (a): 15 B" in lines[1]
    assert "stored 2 parts of b: 10 B" in lines[2]
    assert ["no checkpoint" in line for line in lines[1:3]] == [False, True]


def test_a_removed_job_still_tells_its_owner_and_nobody_else(server, client):
    with pytest.raises(NotFound):
        client.history("sim")
    put(client), client.remove("sim")
    assert [run.ending for run in client.history("sim")] == ["removed"]
    with pytest.raises(Denied):
        server.client("bob").history("alice/sim")


def test_spoilt_lines_of_the_history_are_passed_over(server, client):
    client.start("sim")
    spoilt = [{}, {"event": "store", "time": "x"}, {"event": "store", "time": 1, "number": "x"}]
    with (server.job_folder("alice/sim") / "history").open("a") as file:
        file.write("".join(json.dumps(each) + "\n" for each in spoilt) + '{"eve')
    put(client)
    assert [[e["event"] for e in run.events] for run in client.history("sim")] == [
        ["start", "store"]
    ]


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [("exit 3", 3, "failed: sh exited 3"), ("kill -TERM $PPID; exec sleep 60", 99, "evicted")],
)
def test_ckpt_run_tells_how_and_when_it_ended(server, client, target, script, status, words):
    assert server.ckpt("run", "sim", "--dir", target, "--", "sh", "-c", script).returncode == status
    client.start("sim")
    run, _ = client.history("sim")
    assert run.ending == words.partition(":")[0]
    assert run.lost_at_least == run.lost_at_most == round(run.ended - run.started, 3)
    assert f"  {words}\n  work lost: " in succeeded(server.ckpt("history", "sim"))


@pytest.mark.parametrize(
    ("fields", "code"),
    [({"run": 2}, "invalid"), ({"ending": "finished"}, "invalid"), ({"job": "bob/x"}, "denied")],
)
def test_only_a_real_run_of_ones_own_can_leave(server, client, fields, code):
    client.start("sim")
    with logged_in(server) as peer:
        request = {"job": "sim", "run": 1, "ending": "evicted"} | fields
        assert peer.call("leave", **request)["code"] == code
    assert client.history("sim")[0].ending is None


def test_thousands_of_parts_do_not_crowd_out_the_checkpoints():
    whole = stored(1, number=1) | {"part": 7}
    parts = [stored(2) | {"outcome": "ok", "part": rank} for rank in range(4000)]
    assert parse(shortened([whole, *parts]))[0] == whole


def stored(time, number=None):
    outcome = "ok" if number else "peer-reset"
    return {"event": "store", "time": time, "seconds": 10, "number": number, "outcome": outcome}


@pytest.mark.parametrize(
    ("stores", "resume_from", "lost"),
    [
        ([], None, (0, 900)),
        ([stored(510, 1)], 1, (0, 500)),
        ([stored(510, 1), stored(800)], 1, (300, 500)),
        ([stored(510, 1), stored(810, 2)], 1, (310, 500)),
        ([stored(510, 1), stored(1500)], 1, (1000, 1000)),
    ],
    ids=["nothing stored", "silent", "cut short", "newest rejected", "went on when fenced"],
)
def test_lost_work_counts_from_the_checkpoint_that_the_next_run_used(stores, resume_from, lost):
    starts = [
        {"event": "start", "time": 100, "run": 1},
        {"event": "start", "time": 1000, "run": 2, "resume_from": resume_from},
    ]
    events = sorted([*starts, *(each | {"run": 1} for each in stores)], key=lambda e: e["time"])
    bounds = [(run["lost_at_least"], run["lost_at_most"]) for run in runs_of(events, 2)]
    assert bounds == [lost, (None, None)]


def test_a_shortened_history_still_gives_the_true_totals(server, client, monkeypatch):
    monkeypatch.setattr(history, "MAX_BYTES", 4096)
    for run in range(20):
        client.start("sim"), put(client, content=b"%d" % run)
    runs = client.history("sim")
    assert len(runs) < 20
    totals = succeeded(server.ckpt("history", "sim")).splitlines()[-1]
    assert totals.startswith(f"20 runs, 20 checkpoints; the history shows {len(runs)} and ")


def test_a_removal_adds_no_run_and_lost_lines_hide_no_parts(server, client):
    put(client), client.remove("sim"), client.start("sim")
    for rank in range(3):
        put(client, label="a", part=(rank, 3))
    log = server.job_folder("alice/sim") / "history"
    log.write_text(
        "".join(each for each in log.read_text().splitlines(True) if '"part":0' not in each)
    )
    shown = succeeded(server.ckpt("history", "sim"))
    assert "stored 3 parts of checkpoint 2 (a): 15 B" in shown
    assert shown.endswith("2 runs, 2 checkpoints\n")


def test_doctor_counts_past_its_own_limits(server, client, monkeypatch):
    monkeypatch.setattr(diagnosis, "_MOST_STUCK_JOBS", 1)
    monkeypatch.setattr(diagnosis, "_MOST_TRIALS", 1)
    put(client), client.remove("sim")
    for job in ["sim"] * 18 + ["other"] * 3:
        client.start(job)
    shown = server.ckpt("doctor", "--since", "7d").stdout
    assert "alice/sim has started 18 times" in shown
    assert "the same goes for 1 other job" in shown
    assert re.search(r"transfer failed in the last [\d.]+ ?s", shown)
