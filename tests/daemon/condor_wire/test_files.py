"""What the old wire's requests do to its files, and the original's faults that they lack."""

import errno
import os
import select
import socket

import pytest

from ckptserver import Denied
from ckptserver.daemon.condor_wire import images
from ckptserver.storage.local.reader import SpoolReader
from ckptserver.storage.local.upload import SpoolUpload
from ckptserver.storage.spool.storage import Spool
from tests.support.commands import as_json
from tests.support.servers import eventually
from tests.support.shadow import (
    EXECUTE,
    EXISTS,
    FAILED,
    JOB,
    NAME,
    OWNER,
    SERVICE,
    SUBMIT,
    TMP,
    UNKNOWN_SIZE,
    Shadow,
    read_all,
    reset,
)
from tests.support.spools import put

MIB = 1 << 20


def is_held(sock):
    return not select.select([sock], [], [], 0.1)[0]


def fail(*_):
    raise OSError(errno.EIO, "Input/output error")


def images_of(server):
    return sorted(server.spool.glob("jobs/@condor/*/0*/files/image"))


def test_a_file_is_keyed_by_submit_address_owner_and_name(server, shadow, host):
    places = [
        (shadow, NAME),
        (shadow, "n" * 255),
        (shadow, ".tmp"),
        (shadow, "a\n\udcff é"),
        (shadow, "a%0A%FF é"),
        (Shadow(host, owner="o" * 49), NAME),
        (Shadow(host, source="127.0.1.9"), NAME),
    ]
    for index, (who, name) in enumerate(places):
        assert who.exists(name) == 91
        who.store(name, b"%d" % index)
    assert [who.restore(name) for who, name in places] == [b"%d" % i for i in range(len(places))]


def test_files_show_to_admins_and_in_the_record_but_refusals_do_not(server, shadow, root):
    assert shadow.ask_restore(NAME).status == 73
    shadow.checkpoint(b"state")
    assert shadow.restore() == b"state"
    for kind, line in zip(("R S", "S S"), server.transfers(2), strict=True):
        assert (line["kind"], line["bytes"], line["job"]) == (kind, 5, JOB)
        assert line["line"].split()[8:10] == [EXECUTE, f"{OWNER}@{SUBMIT}"]
    assert server.metric("ckptserver_transfers_total") == 2
    assert server.metric("ckptserver_transfer_bytes_total") == 10
    assert server.metric("ckptserver_condor_requests_total", request="restore", status="73") == 1
    assert [(job.job, job.newest) for job in root.jobs()] == [(JOB, 1)]
    with root.checkpoint(JOB) as saved, saved.open("image") as file:
        assert file.read() == b"state"
    [run] = as_json(server.ckpt("history", JOB, "--json", owner=None))
    assert run["host"] == EXECUTE
    with pytest.raises(Denied):
        server.client("condor").list(JOB)


def test_only_the_rename_commits_and_it_may_come_after_a_kill(spawn, shadow, host):
    server = spawn("--condor", host)
    shadow.checkpoint(b"old")
    shadow.store(TMP, b"new")
    server.restart()
    assert (shadow.restore(), shadow.restore(TMP)) == (b"old", b"new")
    assert [shadow.rename(), shadow.rename(), shadow.exists(TMP)] == [0, 91, 91]
    assert shadow.restore() == b"new"


def test_a_rename_is_held_until_its_transfer_has_ended(server, shadow):
    grant = shadow.ask_store(TMP, UNKNOWN_SIZE)
    rename = shadow.begin_rename()
    assert is_held(rename)
    with grant.connect() as job:
        job.sendall(b"first half, ")
        exists = shadow.send(SERVICE, shadow.service_packet(EXISTS, NAME))
        assert is_held(rename)
        assert is_held(exists)
        job.sendall(b"second half")
    assert read_all(rename) == read_all(exists) == bytes(40)
    assert shadow.restore() == b"first half, second half"


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize("size", [100, UNKNOWN_SIZE])
def test_a_rename_after_a_failed_store_gets_no_reply(server, shadow, size, held):
    shadow.checkpoint(b"good")
    shadow.store(TMP, b"left over")
    job = shadow.ask_store(TMP, size).connect()
    job.sendall(b"half")
    rename = shadow.begin_rename() if held else None
    reset(job)
    assert server.transfers(3)[2]["cause"] == "peer-reset"
    assert read_all(rename or shadow.begin_rename()) == b""
    assert (shadow.restore(), shadow.restore(TMP)) == (b"good", b"left over")
    assert not os.listdir(server.spool / "uploads")
    shadow.checkpoint(b"next")


def test_a_store_that_a_restart_cut_off_is_remembered_as_failed(server, shadow):
    shadow.checkpoint(b"good")
    shadow.store_compressed(TMP, b"of a job that was killed midway")
    server.transfers(2)
    with shadow.ask_store(TMP, UNKNOWN_SIZE).connect():
        server.restart()
    assert shadow.rename() is None
    assert shadow.restore() == b"good"


def test_a_store_is_acknowledged_only_if_it_was_synced(server, shadow, monkeypatch):
    shadow.checkpoint(b"good")
    monkeypatch.setattr(SpoolUpload, "seal", fail)
    assert shadow.ask_store(TMP, 3).send(b"new") == FAILED
    assert shadow.rename() is None
    assert shadow.restore() == b"good"


def test_a_failing_disk_never_reads_as_none_or_as_a_commit(server, shadow, monkeypatch):
    shadow.checkpoint(b"good")
    shadow.store(TMP, b"new")
    with monkeypatch.context() as patch:
        for method in ("load", "_update"):
            patch.setattr(Spool, method, fail)
        assert [shadow.exists(), shadow.rename(), shadow.delete()] == [0, None, 44]
        assert shadow.ask_restore(NAME).status == shadow.ask_store(TMP, 1).status == 212
    assert shadow.restore() == b"good"


def test_damage_is_never_sent_and_never_reads_as_none(server, shadow):
    shadow.checkpoint(b"older")
    shadow.checkpoint(content := os.urandom(MIB + 9))
    older, newer = images_of(server)
    newer.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert read_all(shadow.ask_restore(NAME).connect()) == content[:MIB]
    assert shadow.restore() == b"older"
    older.write_bytes(b"OLDER")
    assert (shadow.ask_restore(NAME).status, shadow.exists()) == (212, 0)
    shadow.checkpoint(b"fresh")
    assert shadow.restore() == b"fresh"


def test_a_damaged_upload_does_not_condemn_the_checkpoint(server, shadow):
    shadow.checkpoint(b"good")
    shadow.store(TMP, b"new")
    [image] = server.spool.glob("jobs/@condor/*/aside-*/files/image")
    image.write_bytes(b"NEW")
    assert shadow.ask_restore(TMP).status == 212
    assert shadow.restore() == b"good"
    assert server.metric("ckptserver_transfers_total", outcome="internal") == 0


@pytest.mark.parametrize("first_has_ended", [True, False])
def test_one_shadows_rename_never_vouches_for_anothers_stream(server, shadow, first_has_ended):
    shadow.checkpoint(b"good")
    first = shadow.ask_store(TMP, 5)
    if first_has_ended:
        first.send(b"whole")
        server.restart()
    shadow.store_compressed(TMP, b"half")
    if not first_has_ended:
        first.send(b"whole")
    assert (shadow.rename(), shadow.rename(), shadow.restore()) == (None, None, b"good")
    shadow.store_compressed(TMP, b"next")
    assert (shadow.rename(), shadow.restore()) == (0, b"next")


@pytest.mark.parametrize("restart", [True, False])
@pytest.mark.parametrize("victim", ["manifest.jsonl", "files/image"])
def test_the_rename_of_a_damaged_upload_gets_no_reply(server, shadow, victim, restart):
    shadow.checkpoint(b"good")
    shadow.store(TMP, b"new")
    [path] = server.spool.glob(f"jobs/@condor/*/aside-*/{victim}")
    path.write_bytes(b"x")
    if restart:
        server.restart()
    assert (shadow.rename(), shadow.rename(), shadow.restore()) == (None, None, b"good")


def test_the_rename_of_an_upload_that_an_admin_removed_gets_no_reply(server, shadow):
    shadow.checkpoint(b"old")
    shadow.store(TMP, b"new")
    assert server.ckpt("rm", JOB, owner=None).returncode == 0
    assert (shadow.exists(TMP), shadow.rename()) == (91, None)


def test_an_empty_stream_is_no_checkpoint(server, shadow):
    shadow.checkpoint(b"good")
    shadow.store_compressed(TMP, b"")
    assert (shadow.rename(), shadow.restore()) == (None, b"good")


def test_a_restore_grants_only_what_it_can_begin_and_end(server, shadow, monkeypatch):
    for content in (b"older", os.urandom(MIB + 9)):
        shadow.checkpoint(content)
    older, newest = images_of(server)

    def deny(*_):
        raise OSError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(SpoolReader, "open_file", deny)
        assert shadow.ask_restore(NAME).status == 212
    os.truncate(newest, MIB + 1)
    assert shadow.restore() == older.read_bytes()


def test_status_82_follows_the_order_of_store_grants(server, shadow):
    first = shadow.ask_store(TMP, 5)
    shadow.store(NAME, b"later")
    assert first.send(b"first") == b"\0\0\0\5"
    server.restart()
    assert shadow.rename() == 82
    assert (shadow.restore(), shadow.restore(TMP)) == (b"later", b"first")
    shadow.store(TMP, b"last")
    assert shadow.restore() == b"later"
    assert shadow.rename() == 0


def test_a_clock_that_steps_back_blocks_no_commit(server, shadow, monkeypatch):
    shadow.checkpoint(b"old")
    monkeypatch.setattr("time.time_ns", lambda: 1)
    shadow.checkpoint(b"new")
    assert shadow.restore() == b"new"


@pytest.mark.parametrize("name", [NAME, TMP])
def test_an_open_store_is_unseen_and_its_late_end_harms_no_successor(server, shadow, name):
    failing, late = (shadow.ask_store(name, 4).connect() for _ in range(2))
    failing.sendall(b"ha")
    assert (shadow.exists(name), shadow.ask_restore(name).status) == (91, 73)
    shadow.store(name, b"successor")
    failing.shutdown(socket.SHUT_WR)
    late.sendall(b"late")
    assert read_all(failing) == read_all(late) == FAILED
    assert shadow.rename(name, "moved") == 0
    assert shadow.restore("moved") == b"successor"


def test_a_delete_ends_an_open_store(server, shadow):
    shadow.checkpoint(b"good")
    job = shadow.ask_store(TMP, 4).connect()
    eventually(lambda: server.metric("ckptserver_transfers_active"))
    assert shadow.delete(TMP) == 0
    assert read_all(job) == FAILED
    assert (shadow.exists(TMP), shadow.rename(), shadow.restore()) == (91, None, b"good")
    assert server.transfers()[1]["cause"] == "aborted"


@pytest.mark.parametrize("names", [(NAME, TMP), (TMP, NAME)])
def test_each_delete_takes_its_own_file_and_the_last_takes_the_job(server, shadow, root, names):
    shadow.checkpoint(b"one")
    shadow.checkpoint(b"two")
    shadow.store(TMP, b"three")
    assert [shadow.delete(names[0]), *map(shadow.exists, names)] == [0, 91, 0]
    assert [shadow.delete(names[1]), *map(shadow.delete, names)] == [0, 91, 91]
    assert root.jobs() == []
    shadow.checkpoint(b"again")
    assert shadow.restore() == b"again"


def test_a_pinned_checkpoint_is_neither_pruned_nor_deleted_nor_renamed_away(shadow, root):
    shadow.checkpoint(b"one")
    root.pin(JOB, "best")
    for content in (b"two", b"three", b"four"):
        shadow.checkpoint(content)
    assert shadow.delete() == 44
    assert shadow.rename(NAME, "other") != 0
    assert (shadow.restore(), shadow.exists("other")) == (b"four", 91)
    assert [each.number for each in root.list(JOB)] == [1, 3, 4]


def test_deleting_the_checkpoint_spares_a_store_of_its_successor(server, shadow):
    shadow.checkpoint(b"old")
    grant = shadow.ask_store(TMP, 3)
    assert shadow.delete() == 0
    assert grant.send(b"new") == b"\0\0\0\3"
    assert (shadow.rename(), shadow.restore()) == (0, b"new")


def test_a_rename_works_between_any_two_names(server, shadow, root):
    name, content = TMP, os.urandom(MIB) + bytes(MIB) + b"end"
    shadow.store(name, content)
    for new_name in (TMP, "b.tmp", "a", "a", "a.tmp", "b", NAME):
        assert shadow.rename(name, new_name) == 0
        assert shadow.exists(name) == (0 if name == new_name else 91)
        assert shadow.exists(new_name) == 0
        name = new_name
    assert len(server.transfers()) == 1
    assert [job.job for job in root.jobs()] == [JOB]
    assert shadow.restore() == content


def test_a_granted_restore_survives_a_commit_and_a_delete(server, shadow):
    shadow.checkpoint(b"old")
    grant = shadow.ask_restore(NAME)
    shadow.checkpoint(b"new")
    assert shadow.delete() == 0
    assert read_all(grant.connect()) == b"old"


def test_a_restore_that_the_job_drops_is_a_failure(server, shadow):
    shadow.checkpoint(bytes(16 * MIB))
    with shadow.ask_restore(NAME).connect() as job:
        job.recv(1)
    line = server.transfers(2)[1]
    assert (line["kind"], line["cause"]) == ("S F", "peer-reset")
    assert line["bytes"] < 16 * MIB


def test_what_the_wire_cannot_express_is_refused(server, shadow, root, tree, monkeypatch):
    monkeypatch.setattr(images, "MAX_SIZE", 10)
    shadow.checkpoint(b"good")
    shadow.store_compressed(TMP, b"more than ten")
    assert (shadow.rename(), shadow.restore()) == (None, b"good")
    put(root, JOB, b"more than ten")
    assert (shadow.exists(), shadow.ask_restore(NAME).status) == (0, 212)
    root.store(JOB, [tree({"a": b"1", "b": b"2"})])
    assert (shadow.exists(), shadow.ask_restore(NAME).status) == (0, 212)
