"""A bucket that has lost an object, or cannot give one."""

import pytest

from ckptserver import CheckpointError, Damaged, NotFound, Unavailable
from ckptserver.cli.daemon.check import check
from ckptserver.storage.bucket.backend import Transient
from ckptserver.system.periodic import PeriodicTasks
from tests.support.trees import MIB, contents, noise

JOB_KEY = "alice/sim"
RECORD = f"jobs/{JOB_KEY}"


def visit(server):
    server.daemon.storage.collector.visit(JOB_KEY)


def repair(server, bucket):
    server.stop()
    assert check(["--spool", str(server.spool), "--remote", bucket.url, "--repair"]) == 0
    server.start()
    return server.client()


@pytest.mark.parametrize("also_lost", ["history", "receipts"])
def test_a_missing_record_is_damage_and_costs_no_data(join, bucket, tree, target, also_lost):
    client = (server := join()).client()
    for text in "12":
        client.store("sim", [tree({"f": text})])
    server.restart()  # so that the history is complete
    receipts = [key for key in bucket.names("data") if key.endswith("/committed")]
    bucket.store.delete(
        [RECORD, *(receipts if also_lost == "receipts" else [f"history/{JOB_KEY}"])]
    )
    with pytest.raises(Damaged, match="it is missing"):
        server.client().restore("sim", to=target)
    server.daemon.storage.collector._grace = 0
    visit(server)
    assert len(bucket.data_ids()) == 2
    client = repair(server, bucket)
    if also_lost == "history":
        assert client.restore("sim", to=target).number == 2
    assert client.store("sim", [tree({"f": "3"})]).number > 2


def test_a_job_that_is_made_during_a_read_has_not_lost_its_record(join, bucket, tree):
    a, b = join().client(), join().client()

    def racing(call, method, key, _):
        if key == f"history/{JOB_KEY}":
            bucket.faults.mend()
            b.store("sim", [tree({"f": "1"})])
        return call()

    bucket.faults.around = racing
    assert [each.state for each in a.list("sim")] == ["good"]


@pytest.mark.parametrize("mended_by", ["repeat", "collector", None])
def test_a_commit_without_a_receipt_keeps_its_number(join, bucket, tree, capsys, mended_by):
    server = join()
    for text in "12":
        server.client().store("sim", [tree({"f": text})])
    server.restart()
    bucket.store.delete([bucket.newest("committed"), f"history/{JOB_KEY}"])
    if mended_by == "repeat":
        storage = server.daemon.storage
        storage.update(next(storage.jobs("alice")).job, lambda same: same)
    elif mended_by == "collector":
        visit(server)
    bucket.store.put(RECORD, b"rubbish")
    client = repair(server, bucket)
    assert ("1 upload without a receipt" in capsys.readouterr().out) == (mended_by is None)
    assert [each.number for each in client.list("sim")] == ([1, 2] if mended_by else [1])
    assert client.store("sim", [tree({"f": "3"})]).number == 3


def test_a_repair_brings_back_nothing_that_was_pruned_or_removed(join, bucket, tree, target):
    client = (server := join("--keep", "2")).client()
    for text in "123":
        client.store("sim", [tree({"f": text})])
    client.remove("sim")
    client.start("sim")
    bucket.store.put(RECORD, b"rubbish")
    client = repair(server, bucket)
    with pytest.raises(NotFound):
        client.restore("sim", to=target)
    assert client.store("sim", [tree({"f": "4"})]).number == 4


@pytest.mark.parametrize("name", ["pack-00000000", "manifest-0000"])
def test_an_object_that_cannot_be_read_stops_no_store(
    join, bucket, tree, tmp_path, monkeypatch, name
):
    first = join().client()
    for files in ({"f": b"1"}, {"f": noise(MIB)}):
        first.store("sim", [tree(files)])
    lost, cold = bucket.newest(name), join("--keep", "3")

    def failing(call, method, key, _):
        if (method, key) == ("get", lost):
            raise Transient("it did not answer in time")
        return call()

    monkeypatch.setattr("ckptserver.storage.bucket.bucket._RETRY_SECONDS", 0)
    bucket.faults.around = failing
    with pytest.raises(Unavailable):
        cold.client(timeout=0).restore("sim", to=tmp_path / "none")
    assert cold.client(timeout=20).store("sim", [tree(files)]).number == 3
    join().client().restore("sim", to=tmp_path / "new")
    assert contents(tmp_path / "new") == files
    for number in (3, 2):
        cold.client().reject("sim", number=number)
    assert cold.client().restore("sim", to=tmp_path / "old").number == 1


def test_a_check_starts_no_collector(join, bucket, monkeypatch):
    started = []
    monkeypatch.setattr(PeriodicTasks, "start", lambda _, doing, *__: started.append(doing))
    (server := join()).stop()
    assert started.count("collecting") == 1
    assert check(["--spool", str(server.spool), "--remote", bucket.url]) == 0
    assert started.count("collecting") == 1


def test_only_the_first_server_may_make_the_key_file(serve, bucket, tmp_path):
    for _ in range(2):
        serve("--remote", bucket.url, "--key-file", str(tmp_path / "made"))
    with pytest.raises(CheckpointError, match="mistyped does not exist"):
        serve("--remote", bucket.url, "--key-file", str(tmp_path / "mistyped"))
    assert not (tmp_path / "mistyped").exists()
