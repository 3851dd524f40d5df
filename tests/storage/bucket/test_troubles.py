"""An engine that is throttled, full or partly lost, and a server whose own disk is."""

import errno
import os

import pytest

from ckptserver import CheckpointError, Client, NoSpace, Unavailable
from ckptserver.storage.bucket.backend import (
    Declined,
    Fault,
    Full,
    Throttled,
    Transient,
    Unreadable,
)
from ckptserver.storage.local.upload import SpoolUpload
from tests.support.trees import MIB, contents, noise


def refusing(bucket, fault, when):
    def around(call, method, key, _):
        if when(method, key):
            raise fault
        return call()

    bucket.faults.around = around


def test_throttling_neither_stops_a_start_nor_begins_an_outage(join, bucket):
    turns = iter([True, True, False] * 1000)
    refusing(bucket, Throttled("slow down"), lambda _, key: key == "FORMAT" and next(turns))
    storage = join().daemon.storage
    for _ in range(2):
        storage._bucket.probe()
    assert storage.outage is None


@pytest.mark.parametrize("refused", ["delete", "objects"])
def test_an_account_that_lacks_a_right_is_told_at_the_start(join, bucket, refused):
    join().stop()
    refusing(bucket, Fault("no right"), lambda method, _: method == refused)
    with pytest.raises(CheckpointError, match="no right"):
        join()


def test_no_request_deletes_more_than_a_slow_engine_can_in_time(join, bucket):
    ours, keys = join().daemon.storage._bucket, [f"many/{index}" for index in range(250)]
    for key in keys:
        bucket.store.put(key, b"")
    refusing(bucket, Fault("timed out"), lambda method, key: method == "delete" and len(key) > 100)
    ours.delete(keys)
    assert bucket.names("many") == []


def test_an_engine_that_ignores_deletes_is_refused(join, bucket):
    bucket.faults.around = lambda call, method, *_: None if method == "delete" else call()
    with pytest.raises(CheckpointError, match="keeps objects that are deleted"):
        join()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("ckptserver.storage.bucket.bucket._RETRY_SECONDS", 0)


@pytest.mark.parametrize("name", ["pack-00000000", "manifest-0000"])
def test_a_restore_falls_back_past_an_unreadable_object(
    join, bucket, tree, target, impatient, name
):
    first, cold = join().client(), join().client()
    for text in "12":
        first.store("sim", [tree({"f": text})])
    lost = bucket.newest(name)
    refusing(bucket, Unreadable("HTTP 500"), lambda *call: call == ("get", lost))
    assert cold.restore("sim", to=target).number == 1
    assert contents(target) == {"f": b"1"}
    assert [each.state for each in cold.list("sim")] == ["good", "damaged"]
    bucket.faults.mend()
    assert [each.state for each in cold.verify("sim")] == ["good", "good"]


def test_a_store_does_not_need_its_unreadable_predecessor(join, bucket, tree, impatient):
    join().client().store("sim", [source := tree({"f": noise(MIB)})])
    lost = bucket.newest("pack-00000000")
    refusing(bucket, Unreadable("HTTP 500"), lambda *call: call == ("get", lost))
    assert join().client().store("sim", [source]).number == 2


def test_an_engine_that_fails_midway_marks_nothing(join, bucket, tree, target, impatient):
    join().client().store("sim", [tree({"f": "1"})])
    cold, failing = join(), []

    def from_the_first_pack_on(method, key):
        failing.extend([key] * ("/pack-" in key))
        return failing and method == "get" and key != "FORMAT"

    refusing(bucket, Unreadable("HTTP 500"), from_the_first_pack_on)
    with pytest.raises(Unavailable):
        cold.client(timeout=0).restore("sim", to=target)
    bucket.faults.mend()
    assert [each.state for each in cold.client().list("sim")] == ["good"]


@pytest.mark.parametrize(
    ("refused", "part"), [("manifest", None), ("jobs/", None), ("jobs/", (0, 2)), ("part-", (0, 2))]
)
def test_a_store_that_fills_the_bucket_takes_back_what_it_sent(join, bucket, tree, refused, part):
    client = join().client()
    refusing(bucket, Declined("quota"), lambda method, key: method == "put" and refused in key)
    with pytest.raises(NoSpace, match="is full"):
        client.store("sim", [tree({"f": "1"})], label="step", part=part)
    assert bucket.names("data") == []


@pytest.mark.parametrize("answers", [[Full], [Transient, Declined]])
def test_data_stays_if_a_full_bucket_may_have_taken_its_commit(join, bucket, tree, answers):
    client, faults, unanswered = join().client(), iter(answers), []

    def around(call, method, key, _):
        if method == "put" and key.startswith("jobs/") and (fault := next(faults, None)):
            unanswered.append(call)
            raise fault("quota")
        return call()

    bucket.faults.around = around
    with pytest.raises(NoSpace, match="is full"):
        client.store("sim", [tree({"f": "1"})])
    unanswered[0]()
    assert [each.state for each in client.verify("sim")] == ["good"]


def test_only_a_bucket_with_a_store_may_be_full_at_the_start(join, bucket, tree, target):
    refusing(bucket, Full("quota"), lambda method, _: method == "put")
    full = bucket.faults.around
    with pytest.raises(NoSpace):
        join()
    bucket.faults.mend()
    join().client().store("sim", [tree({"f": "1"})])
    bucket.faults.around = full
    assert join().client().restore("sim", to=target).number == 1


def test_a_full_bucket_is_emptied_by_removing_jobs(join, bucket, tree):
    client = join().client()
    for rank in range(2):
        client.store("parts", [tree({"f": "1"})], label="step", part=(rank, 2))
    for job in ("plain", "kept"):
        client.store(job, [tree({"f": "1"})])

    def packs():
        return [key.split("/")[2] for key in bucket.names("data") if "/pack-" in key]

    refusing(bucket, Full("quota"), lambda method, _: method == "put" and len(packs()) > 1)
    with pytest.raises(NoSpace, match="is full"):
        client.store("kept", [tree({"f": "2"})])
    with pytest.raises(NoSpace, match="remove other jobs"):
        client.remove("parts")
    for job in ("plain", "parts"):
        client.remove(job)
    assert packs() == ["kept"]
    assert [each.job for each in client.jobs()] == ["alice/kept"]
    assert [each.state for each in client.verify("kept")] == ["good"]


def fleet_client(*servers):
    return Client(",".join(each.address for each in servers), token=servers[0].token(), timeout=20)


@pytest.mark.parametrize("fault", ["min-free", errno.ENOSPC, errno.EIO])
def test_a_server_with_a_bad_disk_leaves_a_store_to_the_others(join, tree, monkeypatch, fault):
    bad = [join(*["--min-free", "1000TiB"] * (fault == "min-free")) for _ in range(2)]
    good, write = join(), SpoolUpload.write

    def failing(upload, *block):
        if not upload.folder.startswith(f"{good.spool}/"):
            raise OSError(fault, os.strerror(fault))
        write(upload, *block)

    monkeypatch.setattr(SpoolUpload, "write", failing)
    source = tree({"f": noise(MIB)})
    with fleet_client(*bad) as client, pytest.raises(CheckpointError, match="the server's disk"):
        client.store("sim", [source])
    with fleet_client(*bad, good) as client:
        assert client.store("sim", [source]).number == 1
    assert [len(each.transfers(2)) for each in bad] == [2, 2]


def test_a_quota_is_not_tried_on_every_server(join, tree):
    servers = join("--quota", "1KiB"), join()
    with fleet_client(*servers) as client, pytest.raises(NoSpace, match="quota"):
        client.store("sim", [tree({"f": noise(MIB)})])
