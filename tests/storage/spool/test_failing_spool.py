"""A spool whose disk is partly failing still gives what it can."""

import errno
import os

import pytest

from ckptserver import CheckpointError
from ckptserver.system.disk import syncfs
from tests.support.servers import eventually
from tests.support.trees import MIB, contents, flip_bit, noise
from tests.support.wire import logged_in


def fail_for(monkeypatch, call, suffix, code):
    real = getattr(os, call)

    def failing(path, *arguments, **options):
        if isinstance(path, str) and path.endswith(suffix):
            raise OSError(code, os.strerror(code))
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, call, failing)


@pytest.mark.parametrize("harmed", ["files/state", "manifest.jsonl"])
def test_a_restore_falls_back_on_a_read_only_disk(
    server, client, tree, target, monkeypatch, harmed
):
    for state in ("older", "newer"):
        client.store("sim", tree({"state": state}))
    flip_bit(server.job_folder("alice/sim") / "000002" / harmed)
    fail_for(monkeypatch, "open", "job.json.new", errno.EROFS)
    assert client.restore("sim", target).number == 1
    assert contents(target) == {"state": b"older"}
    assert server.metric("ckptserver_background_errors_total") == 1


def test_finish_spares_the_fallback_when_the_mark_came_late(
    server, client, tree, target, monkeypatch
):
    for state in ("older", "newer"):
        client.store("sim", tree({"state": state}))
    flip_bit(server.job_folder("alice/sim") / "000002/files/state")
    with monkeypatch.context() as patch:
        fail_for(patch, "open", "job.json.new", errno.EROFS)
        client.restore("sim", target)
    assert [each.state for each in client.list("sim")] == ["good", "damaged"]
    assert client.finish("sim").newest == 1


def test_a_spool_that_has_lost_its_jobs_is_refused(server, client, tree):
    client.store("sim", tree({"state": "1"}))
    server.stop()
    (server.spool / "jobs").rename(server.spool / "away")
    with pytest.raises(CheckpointError, match="has lost its folder jobs/"):
        server.start()


def test_removing_a_job_without_its_record_gives_no_number_or_run_twice(server, client, tree):
    for _ in range(3):
        client.store("sim", tree({"state": "1"}))
    client.remove("sim", number=3)
    flip_bit(server.job_folder("alice/sim") / "job.json")
    client.remove("sim")
    stored = client.store("sim", tree({"state": "1"}))
    assert (stored.number, stored.run > 1000) == (4, True)


def test_damage_does_not_use_up_a_jobs_quota(serve, tree):
    server = serve("--quota", 2000)
    client = server.client()
    for _ in range(2):
        client.store("sim", tree({"state": "x" * 1000}))
    flip_bit(server.job_folder("alice/sim") / "000002/files/state")
    client.verify("sim")
    assert [client.store("sim", tree({"state": "y" * 1000})).number for _ in range(2)] == [3, 4]


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
def test_a_folder_that_cannot_be_listed_harms_no_other_job(server, client, tree, monkeypatch, code):
    for job in ("bad", "sound"):
        client.store(job, tree({"state": job}))
    with monkeypatch.context() as patch:
        fail_for(patch, "listdir", "alice/bad", code)
        assert [job.state for job in client.jobs()] == ["damaged", "open"]
        for call in (client.list, client.remove):
            with pytest.raises(CheckpointError, match=os.strerror(code)):
                call("bad")
    assert [each.number for each in client.list("bad")] == [1]


def test_an_upload_whose_fsync_failed_is_not_kept_for_a_retry(server, monkeypatch):
    real, failed = os.fsync, []

    def fsync(fd):
        if os.readlink(f"/proc/self/fd/{fd}").endswith("/small10"):
            failed.append(fd)
            raise OSError(errno.EIO, "Input/output error")
        real(fd)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(syncfs, "suits", lambda fd: False)
    with logged_in(server) as peer:
        peer.begin_store("sim")
        for index in range(140):
            peer.send_file(f"small{index}", b"data")
        peer.send_file("large", noise(2 * MIB))
        eventually(lambda: failed)
    server.transfers(1)
    assert not os.listdir(server.spool / "uploads")
