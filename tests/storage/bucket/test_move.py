"""`ckptserver move`."""

import pytest

from ckptserver import CheckpointError, Finished, Superseded, Unavailable
from ckptserver.cli.daemon.move import move
from ckptserver.storage.bucket.backend import Fault
from tests.support.trees import MIB, contents, flip_bit, noise


@pytest.fixture
def moved(server, bucket):
    def moved():
        server.stop()
        return move(["--spool", str(server.spool), "--remote", bucket.url])

    return moved


def test_a_spool_moves_with_all_that_it_knows(server, client, moved, join, bucket, tree, tmp_path):
    files = {"big": noise(MIB + 1), "a/b": b"b"}
    old = client.start("sim").number
    client.start("sim")
    for label in "abc":
        client.store("sim", [tree(files)], label=label, meta={"k": label})
    client.reject("sim", number=3)
    for rank in range(2):
        client.store("m p i", [tree({"f": str(rank)})], label="s", part=(rank, 2))
    client.finish("m p i")
    client.store("gone", [tree({"f": "x"})])
    client.remove("gone")
    before = client.jobs(), client.list("sim")
    history = (server.job_folder("alice/sim") / "history").read_bytes()
    assert moved() == 0
    assert bucket.read("history/alice/sim") == history
    other = join().client()
    assert (other.jobs(), other.list("sim")) == before
    assert other.restore("sim", to=tmp_path / "sim").number == 2
    other.restore("m p i", to=tmp_path / "part", part=1)
    assert (contents(tmp_path / "sim"), contents(tmp_path / "part")) == (files, {"f": b"1"})
    with pytest.raises(Superseded):
        other.store("sim", [tree(files)], run=old)
    with pytest.raises(Finished):
        other.start("m p i")
    assert other.store("gone", [tree({"f": "x"})]).number == 2
    with pytest.raises(CheckpointError, match="only a cache"):
        server.start()
    server.flags += ["--remote", bucket.url, "--no-create"]
    server.start()
    assert len(server.client().jobs()) == 3


def test_a_move_that_broke_off_leaves_a_working_spool_and_can_be_repeated(
    server, client, moved, join, bucket, tree, target
):
    for job in "ab":
        client.store(job, [tree({"f": "1"})])

    def refusing(call, method, key, _):
        if method == "put" and key.startswith("data/alice/b/"):
            raise Fault("HTTP 403")
        return call()

    bucket.faults.around = refusing
    with pytest.raises(Unavailable, match="403"):
        moved()
    bucket.faults.mend()
    server.start()
    client.store("a", [tree({"f": "2"})])
    assert moved() == moved() == 0
    assert len({key.split("/")[3] for key in bucket.names("data/alice/a")}) == 2
    assert join().client().restore("a", to=target).number == 2


def test_a_job_of_the_same_name_stops_the_move_before_it_begins(client, moved, join, bucket, tree):
    for each, job in ((client, "a"), (client, "b"), (join().client(), "b")):
        each.store(job, [tree({"f": "1"})])
    before = bucket.names()
    with pytest.raises(CheckpointError, match="has a job alice/b of its own"):
        moved()
    assert bucket.names() == before


def test_a_damaged_checkpoint_moves_as_a_mark(server, client, moved, join, tree, target, capsys):
    for text in "12":
        client.store("sim", [tree({"f": text})])
    flip_bit(server.job_folder("alice/sim") / "000002/files/f")
    assert moved() == 7
    assert "checkpoint 2: f has a bad block" in capsys.readouterr().out
    assert [each.state for each in join().client().list("sim")] == ["good", "damaged"]
    assert join().client().restore("sim", to=target).number == 1
    assert [path.read_text() for path in server.spool.glob("moved-*/*/*/000001/files/f")] == ["1"]


@pytest.mark.parametrize("removed", [False, True])
def test_a_job_that_began_anew_in_the_bucket_gives_way(
    client, moved, join, bucket, tree, target, removed
):
    client.store("sim", [tree({"f": "work"})])
    early = (other := join().client()).start("sim").number
    if removed:
        for text in "123":
            other.store("sim", [tree({"f": text})])
        other.remove("sim")
    assert moved() == 0
    other.restore("sim", to=target)
    assert contents(target) == {"f": b"work"}
    with pytest.raises(Superseded):
        other.store("sim", [tree({"f": "late"})], run=early)
    assert other.store("sim", [tree({"f": "more"})]).number == (4 if removed else 2)
