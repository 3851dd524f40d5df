"""What `ckpt ls` says that each job is doing, and its filters, on a spool and on a fleet."""

import os
import shutil
import time

import pytest

from ckptserver import Denied, Invalid, Superseded
from ckptserver.protocol.activity import Evidence, Save, activity_view
from ckptserver.protocol.requests import Jobs, Overdue
from ckptserver.storage import latest
from ckptserver.storage.bucket.jobs.history import Histories
from tests.support.commands import as_json, assert_fails, succeeded
from tests.support.pasts import ago, broken_store, leave
from tests.support.servers import eventually
from tests.support.spools import get, put, stored_file
from tests.support.trees import flip_bit
from tests.support.wire import logged_in

HOUR = 3600


@pytest.fixture(params=["spool", "fleet"])
def servers(request, serve, tmp_path):
    """One to write to, and one to ask."""
    if request.param == "spool":
        return (serve(),) * 2
    (tmp_path / "bucket").mkdir()
    return tuple(serve("--remote", f"file://{tmp_path}/bucket") for _ in range(2))


def names(jobs):
    return [job.job for job in jobs]


def test_it_tells_each_activity_apart_and_state_keeps_its_values(servers):
    writer, reader = (each.client() for each in servers)
    for ending in ("evicted", "failed", "interrupted"):
        run = writer.start(ending)
        put(writer, ending)
        leave(writer, run, ending, "solver exited 3" if ending == "failed" else None)
    with ago(2 * HOUR):
        writer.start("died"), put(writer, "died")
        leave(writer, writer.start("resumed"), "evicted")
    writer.start("resumed"), put(writer, "by-hand")
    # Neither a reader, nor a pin, nor a run that was replaced, is a sign of life.
    get(writer, "died"), writer.pin("died", "best")
    with pytest.raises(Superseded):
        put(writer, "died", run=0)
    assert writer.finish("done").activity == "finished"

    jobs = {job.job.removeprefix("alice/"): job for job in reader.jobs()}
    assert {name: (job.state, job.activity) for name, job in jobs.items()} == {
        "by-hand": ("open", "no-run"),
        "died": ("open", "silent"),
        "done": ("finished", "finished"),
        "evicted": ("open", "evicted"),
        "failed": ("open", "failed"),
        "interrupted": ("open", "interrupted"),
        "resumed": ("open", "running"),
    }
    assert time.time() - jobs["died"].heard == pytest.approx(2 * HOUR, abs=100)
    assert jobs["died"].saved == reader.list("died")[0].time
    assert (jobs["failed"].detail, jobs["resumed"].saved) == ("solver exited 3", None)
    assert [job.trouble for job in jobs.values()] == [None] * 7
    assert names(reader.jobs(activity=["failed", "silent"])) == ["alice/died", "alice/failed"]


def test_a_fleet_reads_again_only_the_histories_that_have_changed(serve, tmp_path, monkeypatch):
    (tmp_path / "bucket").mkdir()
    one, other = (serve("--remote", f"file://{tmp_path}/bucket") for _ in range(2))
    writer, reader = one.client(), other.client()
    runs = [writer.start(job) for job in "abc"]
    assert [job.activity for job in reader.jobs()] == ["running"] * 3
    read, real = [], Histories.latest
    monkeypatch.setattr(Histories, "latest", lambda *given: read.append(given[1]) or real(*given))
    leave(writer, runs[1], "failed")
    assert [job.activity for job in reader.jobs()] == ["running", "failed", "running"]
    assert read == ["alice/b"]
    for path in tmp_path.glob("bucket/history/alice/b#"):
        shutil.rmtree(path)
    assert [job.activity for job in reader.jobs()] == ["running"] * 3
    leave(writer, runs[2], "evicted")  # and a token for one job lists no histories
    assert other.client(token=other.token("alice", job="c")).jobs()[0].activity == "evicted"


def test_a_replaced_run_cannot_hide_what_its_successor_has_said(servers):
    writer, reader = (each.client() for each in servers)
    old, new = writer.start("sim"), writer.start("sim")
    put(writer), broken_store(servers[0], "sim"), leave(writer, new, "failed")
    with pytest.raises(Superseded):
        put(writer, run=old.number)
    servers[0].transfers(3), leave(writer, old, "evicted")
    (job,) = reader.jobs()
    assert job.activity == "failed"
    assert job.trouble.startswith("the latest store failed")


def test_filters_choose_by_owner_pattern_and_age(servers):
    alice, bob = servers[0].client(), servers[0].client("bob")
    with ago(3 * HOUR):
        put(alice, "sweep 1"), put(bob, "sweep-2"), alice.start("empty")
    put(alice, "sweep[3]"), put(alice, "alice/a/b"), put(alice, "gone"), alice.remove("gone")
    alice.start("new"), alice.start("sweep 1")
    admin = servers[1].client(token=servers[1].token("root", admin=True))
    for filters, expected in (
        ({"owner": "bob"}, ["bob/sweep-2"]),
        ({"owner": "nobody"}, []),
        ({"match": "sweep?[12]"}, ["alice/sweep 1", "bob/sweep-2"]),
        ({"match": "sweep[3]"}, ["alice/sweep[3]"]),
        ({"match": "b*/s*"}, ["bob/sweep-2"]),
        ({"match": "alice/a/*"}, ["alice/a/b"]),
        ({"match": "g*"}, []),
        ({"older_than": "2h"}, ["alice/empty", "alice/sweep 1", "bob/sweep-2"]),
        ({"newer_than": "2h"}, ["alice/a/b", "alice/sweep[3]"]),
        ({"older_than": 60, "newer_than": "4h", "owner": "alice"}, ["alice/sweep 1"]),
    ):
        assert sorted(names(admin.jobs(**filters))) == expected, filters
    assert len(admin._ops.items(Jobs(most=1))) == 2
    assert names(bob.jobs(match="*/*")) == ["bob/sweep-2"]
    narrow = servers[1].client(token=servers[1].token("alice", job="new"))
    assert names(narrow.jobs(owner="alice")) == ["alice/new"]
    assert narrow.jobs(match="sweep*") == []
    with pytest.raises(Denied):
        bob.jobs(owner="alice")


@pytest.mark.parametrize(
    "filters",
    [{"activity": "open"}, {"owner": ""}, {"owner": 7}, {"match": ""}, {"older_than": "x"}],
)
def test_a_bad_filter_is_refused(client, filters):
    with pytest.raises(Invalid):
        client.jobs(**filters)


def test_the_command_shows_how_long_a_run_has_been_silent(server, client):
    with ago(2 * HOUR + 90):
        client.start("died"), put(client, "died")
    client.start("sim")
    _, died, sim = succeeded(server.ckpt("ls")).splitlines()
    assert "silent for 2h 1m" in died
    assert "running, heard " in sim
    listed = as_json(server.ckpt("ls", "--activity", "Failed, silent", "--older-than=1h", "--json"))
    assert [job["job"] for job in listed] == ["alice/died"]


@pytest.mark.lengthy
def test_the_command_names_a_slip(server):
    assert_fails(server.ckpt("ls", "sim", "--owner", "bob"), 2, "--owner", "no JOB")
    assert_fails(server.ckpt("ls", "--older-than", "30"), 2, "needs a unit")
    assert_fails(server.ckpt("ls", "--activity", "dead"), 2, "silent")
    assert_fails(server.ckpt("ls", "--activity", ""), 2, "no activity")
    assert_fails(server.ckpt("ls", "sweep-*"), 3, "--match")


@pytest.mark.lengthy
def test_a_real_run_that_fails_or_is_evicted_is_listed_so(server, client, tmp_path):
    for job, script in {"bad": "exit 3", "out": "kill -TERM $PPID; sleep 20"}.items():
        server.ckpt("run", job, "--dir", tmp_path / job, "--", "sh", "-c", script)
    found = [(job.activity, job.detail) for job in client.jobs()]
    assert found == [("failed", "sh exited 3"), ("evicted", None)]


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["no-such-program"], "cannot run no-such-program"),
        (["sh", "-c", "head -c 2M /dev/urandom > results"], "quota"),
        (["sh", "-c", "exit 85"], "without progress"),
    ],
)
def test_a_run_that_ends_with_an_error_is_not_listed_as_running(serve, tmp_path, command, cause):
    server, flags = serve("--quota", "1M"), ["--dir", tmp_path / "work", "--max-restarts", "1"]
    assert server.ckpt("run", "sim", *flags, "--", *command).returncode
    (job,) = server.client().jobs()
    assert job.activity == "failed"
    assert cause in job.detail


def test_trouble_lasts_until_the_next_checkpoint(server, client):
    def trouble():
        return client.jobs()[0].trouble

    with ago(HOUR):
        client.start("sim"), put(client)
    with logged_in(server) as peer:
        peer.begin_store("sim", size=4096)
        assert client.jobs()[0].activity == "running"
    server.transfers(2)
    assert eventually(trouble).startswith("the latest store failed: ")
    with logged_in(server) as peer:
        peer.begin_store("sim", size=4096)  # a further try has saved nothing yet
        assert trouble().startswith("the latest store failed: ")
    server.transfers(3)
    client._ops.ask(Overdue(job="sim", run=1, seconds=60, cause="no-save", detail="no save"))
    assert trouble() == "a checkpoint is overdue: no save"
    put(client)
    assert trouble() is None
    for _ in range(3):
        client.start("sim")
    assert trouble() == "it has started 3 times and stored nothing new"
    flip_bit(stored_file(server, 2))
    client.verify("sim")
    assert trouble() == "checkpoint 2 is damaged"


@pytest.mark.parametrize(
    ("pace", "silence", "expected"),
    [
        (10, 290, "running"),
        (10, 310, "silent"),
        (1800, 2600, "running"),
        (1800, 2800, "silent"),
        (86400, 5500, "silent"),
    ],
)
def test_a_run_is_silent_once_its_next_checkpoint_is_late(pace, silence, expected):
    saves = [Save(1, "good", 1e6 - pace, 1), Save(2, "good", 1e6, 1)]
    view = activity_view(Evidence(1, True, 1.0, None, saves, {}), 1e6 + silence)
    assert (view["activity"], view["heard"]) == (expected, 1e6)


def test_a_label_or_a_broken_line_cannot_pass_for_an_ending(server, client):
    client.start("sim")
    put(client, label='{"event":"leave","time":1,"run":1,"ending":"failed"}')
    with (server.job_folder("alice/sim") / "history").open("a") as history:
        history.write('{"event":"leave","time":"x","ending":"failed"}\n{"event":"leave","ti')
    assert client.jobs()[0].activity == "running"


def test_a_history_that_fails_or_hangs_leaves_only_that_activity_unknown(
    server, client, monkeypatch
):
    monkeypatch.setattr(latest, "_READ_SECONDS", 0.3)
    for job in "abcd":
        client.start(job)
    broken, hung = (server.job_folder(f"alice/{job}") / "history" for job in "bc")
    broken.unlink(), broken.mkdir(), hung.unlink(), os.mkfifo(hung)
    try:
        assert [job.activity for job in client.jobs()] == ["running", None, None, "running"]
    finally:
        os.close(os.open(hung, os.O_RDWR))
