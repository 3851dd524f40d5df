"""A spool is plain files, and every later release must open one of each format."""

import json
import math
import subprocess
from pathlib import Path

import pytest

from ckptserver import CheckpointError, Finished, NotFound, Superseded
from ckptserver.model.names import Job
from tests.support.make_fixture import ODD_JOB, make_source
from tests.support.servers import BIN, ThreadServer
from tests.support.spools import fill, pins
from tests.support.trees import contents, make_tree, snapshot


def unpack(folder, version):
    fixture = Path(__file__).parents[2] / f"fixtures/spool-format-{version}.tar.gz"
    subprocess.run(["tar", "-xzmf", fixture, "-C", folder], check=True)
    return folder / "spool"


@pytest.fixture
def old_spool(tmp_path):
    return unpack(tmp_path, 1)


def test_a_spool_of_format_1_opens_whole(old_spool, stack, tmp_path, tree):
    server = stack.enter_context(ThreadServer(old_spool, "--expire-tombstones", "36500d"))
    alice = server.client(token=(tmp_path / "token").read_text())
    admin = server.client(token=server.token("admin", admin=True))

    def restored(job):
        admin.restore(job, tmp_path / "target", exact=True)
        return tmp_path / "target"

    assert {job.job: (job.state, job.run, job.checkpoints) for job in admin.jobs()} == {
        "alice/sim": ("open", 2, 2),
        "alice/marked": ("open", 0, 3),
        "alice/done": ("finished", 0, 1),
        ODD_JOB: ("open", 0, 1),
    }
    assert snapshot(restored("alice/sim")) == snapshot(make_source(tmp_path / "expected"))
    newest = alice.list("sim")[-1]
    assert (newest.number, newest.run, newest.label) == (2, 2, "step-2")
    assert newest.meta == {"loss": "0.5"}
    again = alice.start("sim", key="second")
    assert (again.number, again.resume_from) == (2, 1)
    with pytest.raises(Superseded):
        alice.start("sim", key="first")
    events = server.daemon.spool.history(Job("alice", "sim"))
    assert [event["run"] for event in events if event["event"] == "start"] == [1, 2]

    for look in (alice.list, alice.verify):
        assert [each.state for each in look("marked")] == ["good", "rejected", "damaged"]
    assert contents(restored("alice/marked")) == {"step": b"1"}
    assert contents(restored(ODD_JOB)) == {"step": b"hashed"}
    assert contents(restored("alice/done")) == {"step": b"result"}
    with pytest.raises(Finished):
        alice.start("done")

    with pytest.raises(NotFound):
        alice.list("removed")
    with pytest.raises(Superseded):
        alice.store("removed", tree({"step": "late"}), run=1)
    assert alice.store("removed", tree({"step": "anew"})).number == 2
    assert alice.store("sim", f"{tmp_path}/expected/.").number == 3


def test_a_spool_of_format_2_opens_with_its_pins_and_its_count(tmp_path, target):
    with ThreadServer(unpack(tmp_path, 2)) as server:
        fill(alice := server.client(), 5, "pinned")
        assert pins(alice, "pinned") == {1: ["paper"], 2: ["best"], 4: [], 5: [], 6: [], 7: []}
        alice.restore("pinned", target, pin="best")
    assert contents(target) == {"step": b"2"}


def test_check_finds_only_the_one_damaged_checkpoint_in_a_spool_of_format_1(old_spool):
    command = [BIN / "ckptserver", "check", "--spool", old_spool, "--json"]
    report = json.loads(subprocess.run(command, capture_output=True).stdout)
    assert report["checkpoints"] == 7
    assert [(each["job"], each["number"]) for each in report["findings"]] == [("alice/marked", 3)]


def test_cp_r_of_a_stopped_spool_is_a_working_spool(server, client, tmp_path, target):
    source = make_source(tmp_path / "source")
    client.store("7 of 9", source)
    client.store("sim", source)
    token = server.token()
    server.stop()
    subprocess.run(["cp", "-r", server.spool, tmp_path / "copy"], check=True)
    assert contents(tmp_path / "copy/jobs/alice/sim/000001/files") == contents(source)
    with ThreadServer(tmp_path / "copy", "--no-create") as copy:
        client = copy.client(token=token)
        for job in ("sim", "7 of 9"):
            client.restore(job, target, exact=True)
            assert snapshot(target) == snapshot(source)
            assert client.store(job, source).number == 2


def test_a_spool_that_has_gone_is_never_taken_for_an_empty_one(server, client, tree, target):
    client.store("sim", tree({"state": "1"}))
    server.spool.rename(server.spool.with_name("unmounted"))
    server.spool.mkdir()
    for call in (lambda: client.restore("sim", target), lambda: client.start("sim")):
        with pytest.raises(CheckpointError, match="the server's disk failed"):
            call()
    assert not (server.spool / "jobs").exists()


def test_unknown_files_in_a_spool_are_left_alone(server, client, tree, monkeypatch):
    client.store("sim", tree({"state": "0"}))
    server.stop()
    folders = ("", "jobs/", "jobs/alice/", "jobs/alice/sim/", "uploads/", "trash/", "ballast/")
    names = ("README", "lost+found/inner/x", "000001.bak/x", ".hidden", "x~")
    unknown = {folder + name: b"the admin's" for folder in folders for name in names}
    make_tree(server.spool, unknown)
    server.start()
    for step in "123":
        client.store("sim", tree({"state": step}))
    admin = server.client(token=server.token("admin", admin=True))
    assert [(job.job, job.checkpoints) for job in admin.jobs()] == [("alice/sim", 2)]
    with pytest.raises(NotFound):
        client.list("README")
    client.remove("sim")
    with monkeypatch.context() as patch:
        patch.setattr(server.daemon.service.clock, "ago", lambda seconds: math.inf)
        server.daemon.service.expiry.sweep()
    server.daemon.spool.drop_uploads(-math.inf)
    server.daemon.spool.reclaim()
    assert not (server.job_folder("alice/sim") / "job.json").exists()
    assert unknown.items() <= contents(server.spool).items()
