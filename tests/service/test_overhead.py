"""All that takes disk is counted and shown, and what takes none has a limit."""

import json
import os
import subprocess

import pytest
from structlog.testing import capture_logs

from ckptserver import CheckpointError, NoSpace
from ckptserver.model import limits
from ckptserver.model.blocks import zero_digest
from ckptserver.model.summary import decode_summary, encode_summary
from ckptserver.service import space
from ckptserver.service.transfer import incoming, reservations
from ckptserver.storage import usage
from ckptserver.storage.interface import Space
from tests.support.servers import eventually
from tests.support.spools import get, put, stored_file
from tests.support.trees import MIB, noise
from tests.support.wire import ZEROS, frame, logged_in

QUOTA = 32 << 10
ALLOWANCE = 96 << 10
ZERO_BLOCK = frame(ZEROS, size=MIB, digest=zero_digest(MIB))


@pytest.fixture
def small_allowance(monkeypatch):
    for module in (usage, space):
        monkeypatch.setattr(module, "FREE_OVERHEAD", ALLOWANCE)


def on_disk(folder):
    return int(subprocess.check_output(["du", "-sB1", folder]).split()[0])


def owners(server, owner=None):
    return {each["owner"]: each for each in server.client(owner).status(owners=True)["owners"]}


def make_many(folder, count, make):
    folder.mkdir()
    for index in range(count):
        make(folder / f"{index:0200}")
    return folder


@pytest.mark.parametrize(
    ("count", "make"),
    [
        (50, lambda path: path.symlink_to("t" * 4000)),
        (50, lambda path: path.mkdir()),
        (50, lambda path: path.write_bytes(b"x")),
        (200, lambda path: path.touch()),
    ],
    ids=["links", "folders", "tiny files", "empty files"],
)
def test_entries_with_next_to_no_data_pass_the_quota(small_allowance, serve, tmp_path, count, make):
    server = serve("--quota", QUOTA)
    with pytest.raises(NoSpace, match="files, folders, links and jobs count for"):
        server.client().store("sim", make_many(tmp_path / "many", count, make))
    assert put(server.client(), content=noise(QUOTA)) == 1


@pytest.mark.parametrize(
    "add",
    [
        lambda client, n: client.start(f"job{n}"),
        lambda client, n: client.finish(f"job{n}"),
        lambda client, n: put(client, f"job{n}", b""),
        lambda client, n: put(client, content=b"%d" % n, meta={"k": "\0" * 5000}),
        lambda client, n: put(client, f"job{n}", b"", label="step", part=(0, 2)),
    ],
    ids=["started jobs", "finished jobs", "empty checkpoints", "metadata", "pending parts"],
)
def test_many_small_things_fill_the_quota_and_a_removal_frees_it(small_allowance, serve, add):
    server = serve("--quota", 1000, "--keep", 1000)
    client = server.client()

    def fill():
        for index in range(100):
            add(client, index)

    with pytest.raises(NoSpace, match="quota"):
        fill()
    assert on_disk(server.spool / "jobs/alice") < 1.1 * ALLOWANCE
    for job in client.jobs():
        client.remove(job.job)
    add(client, 100)


@pytest.mark.lengthy
def test_steps_that_never_complete_give_way_and_take_bounded_room(small_allowance, serve):
    server = serve("--quota", 1000, "--keep", 1000)
    client = server.client()
    for index in range(100):
        put(client, content=b"", label=f"step{index}", part=(0, 2))
    # Waiting steps may take a whole quota beside the job's own.
    assert on_disk(server.spool / "jobs/alice") < 2.2 * ALLOWANCE
    assert put(client, content=b"", label="step99", part=(1, 2)) == 1


def test_overhead_never_stops_a_job_that_only_replaces_its_checkpoint(
    small_allowance, server, tmp_path
):
    many = make_many(tmp_path / "many", 30, lambda path: path.write_bytes(b"x"))
    server.client().store("sim", many)
    server.flags += ["--quota", "1000", "--keep", "1"]
    server.restart()
    client = server.client()
    assert client.start("sim").resume_from == 1
    assert client.store("sim", many).number == 2
    with pytest.raises(NoSpace):
        put(client, "other")


@pytest.mark.parametrize("from_the_release", [False, True])
def test_status_ls_and_doctor_show_the_overhead_as_a_refusal_does(
    serve, tmp_path, from_the_release
):
    server = serve("--quota", "2MiB")
    server.client().store("sim", make_many(tmp_path / "many", 150, lambda p: p.write_bytes(b"x")))
    if from_the_release:
        summary = decode_summary(lines := stored_file(server, 1, "manifest.jsonl").read_bytes())
        lines = lines[: summary.entries_bytes] + encode_summary(summary._replace(overhead=None))
        stored_file(server, 1, "manifest.jsonl").write_bytes(lines)
        server.restart()
    alice = owners(server)["alice"]
    assert alice["bytes"] == 150 + alice["overhead_bytes"] - limits.FREE_OVERHEAD
    assert alice["overhead_bytes"] == pytest.approx(150 * 5000, rel=0.1)
    assert server.client().jobs()[0].overhead_bytes == alice["overhead_bytes"]
    with pytest.raises(NoSpace) as refusal:
        put(server.client(), "other", noise(2 * MIB))
    used = str(refusal.value).partition("(")[2].partition(" in use")[0]
    if not from_the_release:
        assert used in server.ckpt("status", "--owners").stdout
        assert f"you use {used}" in server.ckpt("doctor").stdout
        assert "OVERHEAD" in server.ckpt("ls").stdout


def test_uploads_show_by_owner_to_those_who_may_see_them(server):
    put(server.client(), content=b"x" * 8)
    put(server.client(), content=b"x" * 5, label="step", part=(0, 2))
    with logged_in(server, "carol") as carol:
        carol.begin_store("broken")
        carol.send_file("data", noise(MIB))
    with logged_in(server, "bob") as bob:
        bob.begin_store("new", size=90 * MIB)
        bob.send_file("data", noise(2 * MIB))
        eventually(lambda: owners(server)["bob"]["under_way_bytes"] == 2 * MIB)
        eventually(lambda: owners(server).get("carol", {}).get("broken_bytes"))
        seen = owners(server)
        assert [each["bytes"] for each in seen.values()] == [13, 90 * MIB, MIB]
        assert (seen["alice"]["stored_bytes"], seen["alice"]["pending_bytes"]) == (8, 5)
        assert seen["bob"]["reserved_bytes"] == 88 * MIB
        assert list(owners(server, "alice")) == ["alice"]
        assert server.client().jobs()[0].pending_bytes == 5
        checks = json.loads(server.ckpt("doctor", "--json", owner=None).stdout)["checks"]
        assert "bob has 2.0 MiB under way, and 88.0 MiB reserved" in [c["detail"] for c in checks]


@pytest.mark.parametrize("flags", [("--min-free", 0), ("--min-free", 0, "--quota", "9MiB")])
def test_an_idle_upload_is_named_and_then_gives_way_and_still_ends_well(serve, monkeypatch, flags):
    server, of_disk = serve(*flags), "--quota" not in flags
    if of_disk:
        monkeypatch.setattr(server.daemon.spool, "space", lambda: Space(10 * MIB, 10 * MIB))
    monkeypatch.setattr(reservations, "IDLE_SECONDS", 1e6)
    client, content = server.client(), noise(8 * MIB)
    with client.upload("idle", size=len(content)) as upload:
        with capture_logs() as events, pytest.raises(NoSpace) as refusal:
            put(client, content=noise(3 * MIB))
        if of_disk:
            assert "under way have reserved 8.0 MiB" in str(refusal.value)
            assert {"alice/idle": 8 * MIB} in [each.get("holders") for each in events]
        monkeypatch.setattr(reservations, "IDLE_SECONDS", 0)
        assert put(client, content=noise(3 * MIB)) == 1
        client.remove("sim")
        with upload.open("data") as file:
            file.write(content)
    assert get(client, "idle") == content
    assert server.metric("ckptserver_spool_reserved_bytes") == 0


def test_a_huge_sparse_file_is_refused_before_anyone_walks_it(server, tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(2 * limits.MAX_ZERO_BYTES)
    with pytest.raises(CheckpointError, match=r"holes and zeros, and the limit is .*4 TiB"):
        server.client().store("sim", tmp_path / "sparse")
    assert not server.transfers()
    with logged_in(server) as peer:
        assert peer.begin_store("sim", size=1 << 50, stored_size=0)["code"] == "limit"
    with logged_in(server) as peer:
        peer.begin_store("sim")
        peer.send_file("sparse", b"", size=1 << 50)
        assert peer.receive()["code"] == "no-space"


@pytest.mark.parametrize(("limit", "size"), [("MAX_ZERO_RUN", None), ("MAX_ZERO_BYTES", 5 * MIB)])
def test_endless_zeros_are_ended_by_the_server(server, monkeypatch, limit, size):
    monkeypatch.setattr(limits, limit, 3 * MIB)
    with logged_in(server) as peer:
        peer.begin_store("sim")
        peer.send_file("zeros", b"", size=size)
        peer.socket.sendall(4 * ZERO_BLOCK)
        assert peer.receive()["code"] == "limit"


def test_the_client_ends_them_too_unless_they_have_a_size_or_pauses(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ZERO_RUN", 3 * MIB)
    put(client, content=bytes(4 * MIB))
    put(client, content=2 * (bytes(3 * MIB) + noise(MIB)), size=None)
    monkeypatch.setattr(incoming.Incoming, "add_zeros", lambda *_: None)
    with pytest.raises(CheckpointError, match="zeros in a row"):
        put(client, content=bytes(4 * MIB), size=None)


def test_a_long_files_manifest_goes_to_the_disk_while_the_file_arrives(server, monkeypatch):
    monkeypatch.setattr(incoming, "_MANIFEST_CHUNK", 1000)
    with logged_in(server) as peer:
        peer.begin_store("sim")
        peer.send_file("zeros", b"", size=None)
        peer.socket.sendall(1100 * ZERO_BLOCK)
        uploads = server.spool / "uploads"
        eventually(lambda: sum(map(os.path.getsize, uploads.glob("*/manifest.jsonl"))))


def test_checkpoints_of_links_are_not_credited_with_data_that_they_leave(
    serve, small_allowance, tmp_path
):
    client = serve("--quota", 100_000).client()
    for content in (noise(90_000), b"x"):
        put(client, content=content)
    (links := tmp_path / "links").mkdir()
    for index in range(20):
        (links / str(index)).symlink_to("t" * 4000)
    with pytest.raises(NoSpace):
        client.store("sim", links)
    assert put(client, content=b"") == 3
