"""Damaged checkpoints are found, marked and passed over; sound ones never are."""

import json
import os
import shutil
import time

import pytest
import trustme

from ckptserver import CheckpointError, Client, Damaged, Finished, NotFound, Superseded
from tests.support.proxy import DOWN, UP, Fault, Proxy
from tests.support.servers import eventually
from tests.support.spools import admin, get, put, states, stored_file
from tests.support.trees import MIB, contents, flip_bit, make_tree, noise

DAMAGED = "ckptserver_damaged_checkpoints_total"
OLD = {"big": b"old " * (MIB // 2), "small": b"old", "only-old": b"1"}
NEW = {"big": b"new " * (MIB // 2), "small": b"new", "only-new": b"2"}
HARM = {
    "bad block": lambda at: flip_bit(at / "files/big", MIB + 5),
    "bad small file": lambda at: flip_bit(at / "files/small"),
    "short file": lambda at: os.truncate(at / "files/big", MIB + 5),
    "empty small file": lambda at: os.truncate(at / "files/small", 0),
    "missing file": lambda at: os.unlink(at / "files/big"),
    "folder for a file": lambda at: (os.unlink(at / "files/big"), os.mkdir(at / "files/big")),
    "missing files": lambda at: shutil.rmtree(at / "files"),
    "bad entry": lambda at: flip_bit(at / "manifest.jsonl", 40),
    "cut manifest": lambda at: os.truncate(at / "manifest.jsonl", 300),
    "missing manifest": lambda at: os.unlink(at / "manifest.jsonl"),
}


def store_both(client, tree):
    client.store("sim", tree(OLD))
    client.store("sim", tree(NEW))


def assert_falls_back(client, warnings, target, **options):
    assert client.restore("sim", target, **options).number == 1
    assert contents(target) == OLD
    assert ["checkpoint 2 is damaged" in text for text in warnings] == [True]
    assert states(client) == {1: "good", 2: "damaged"}


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("harm", HARM)
def test_a_restore_falls_back_from_damage_with_a_warning(server, tree, target, harm, compress):
    client = server.client(on_warning=(warnings := []).append)
    store_both(client, tree)
    HARM[harm](stored_file(server, 2, ""))
    assert_falls_back(client, warnings, target, compress=compress)


@pytest.mark.parametrize("harm", ["bad block", "short file"])
def test_a_restore_falls_back_over_tls(serve, tree, tmp_path, target, harm):
    authority, warnings = trustme.CA(), []
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert.pem")
    server = serve("--tls-cert", tmp_path / "cert.pem")
    address, token = f"ckpts://{server.address}", server.token()
    with Client(address, token=token, ca_file=ca, on_warning=warnings.append) as client:
        store_both(client, tree)
        HARM[harm](stored_file(server, 2, ""))
        assert_falls_back(client, warnings, target)


@pytest.mark.parametrize("harm", HARM)
def test_verify_finds_and_marks_damage(server, client, tree, harm):
    store_both(client, tree)
    HARM[harm](stored_file(server, 2, ""))
    assert [each.state for each in client.verify("sim")] == ["good", "damaged"]
    assert server.metric(DAMAGED) == 1


def test_with_nothing_usable_the_answer_is_damaged_and_the_folder_stays(server, client, target):
    make_tree(target, {"data": "mine"})
    for _ in range(2):
        flip_bit(stored_file(server, put(client, delta=False)))
    for refused in (lambda: client.restore("sim", target), lambda: client.start("sim")):
        with pytest.raises(Damaged, match="no usable checkpoint"):
            refused()
    assert contents(target) == {"data": b"mine"}
    assert server.metric(DAMAGED) == 2
    assert server.ckpt("restore", "sim", "--to", target).returncode == 7


def test_a_checkpoint_asked_for_by_number_or_label_has_no_stand_in(server, client, target):
    put(client)
    os.unlink(stored_file(server, put(client, label="two"), "manifest.jsonl"))
    for choice in ({"number": 2}, {"label": "two"}):
        with pytest.raises(Damaged):
            client.restore("sim", target, **choice)


def test_unusable_checkpoints_do_not_count_toward_keep(server, client):
    put(client)
    client.reject("sim", number=put(client))
    flip_bit(stored_file(server, put(client)))
    client.verify("sim")
    put(client)
    assert states(client) == {1: "good", 2: "rejected", 3: "damaged", 4: "good"}
    put(client)
    assert states(client) == {4: "good", 5: "good"}


def test_a_store_does_not_inherit_a_bad_block(server, client, tree):
    source = tree({"data": (data := noise(2 * MIB))})
    client.store("sim", source)
    flip_bit(stored_file(server, 1), MIB)
    client.store("sim", source)
    assert get(client) == data
    assert states(client) == {1: "damaged", 2: "good"}


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_bit_flipped_on_the_wire_is_retried_and_marks_nothing(server, tree, target, direction):
    files, flip = {"data": noise(2 * MIB)}, Fault(direction, "flip", after=MIB + 9)
    with Proxy(server, flip) as proxy:
        client = server.client(via=proxy)
        client.store("sim", tree(files))
        client.restore("sim", target)
    assert contents(target) == files
    assert server.metric(DAMAGED) == 0
    assert [line["cause"] for line in server.transfers(3) if "cause" in line] == ["bad-digest"]


def test_a_link_that_always_corrupts_is_not_called_damage(server, client, target):
    put(client)
    put(client)
    with (
        Proxy(server, *(Fault(DOWN, "flip", after=1) for _ in range(9))) as proxy,
        pytest.raises(CheckpointError, match="altered on its way"),
    ):
        server.client(via=proxy).restore("sim", target)
    assert states(client) == {1: "good", 2: "good"}


def test_the_commands_verify_reject_and_undo(server, client):
    put(client, content=b"old")
    put(client, content=b"new")
    assert server.ckpt("reject", "sim", "--number", "2").returncode == 0
    fallback = server.ckpt("cat", "sim")
    assert fallback.stdout == "old"
    assert "checkpoint 2 is rejected" in fallback.stderr
    assert server.ckpt("reject", "sim", "--number", "2", "--undo").returncode == 0
    assert get(client) == b"new"
    flip_bit(stored_file(server, 2))
    found = server.ckpt("verify", "sim")
    assert found.returncode == 7
    assert "checkpoint 2: damaged: data has a bad block at byte 0" in found.stdout
    flip_bit(stored_file(server, 2))
    assert server.ckpt("verify", "sim", "--number", "2").returncode == 0
    assert get(client) == b"new"


@pytest.mark.parametrize("harm", [flip_bit, os.unlink, lambda path: os.truncate(path, 0)])
@pytest.mark.parametrize("job", ["alice/sim", "alice/odd name/1"])
def test_an_unreadable_record_is_damaged_and_never_none(server, client, harm, job):
    put(client, job)
    harm(next(server.spool.glob("jobs/*/*/job.json")))
    for act in (get, put, states, Client.start, Client.finish):
        with pytest.raises(Damaged, match="check --repair"):
            act(client, job)
    assert [(each.job, each.state) for each in client.jobs()] == [(job, "damaged")]
    client.remove(job)
    assert put(client, job) == 2


@pytest.mark.lengthy
def test_check_reports_without_changing_and_repair_only_marks(server, client):
    put(client)
    put(client)
    assert "in use by another ckptserver" in admin(server, "check").stderr
    server.stop()
    assert admin(server, "check").returncode == 0
    flip_bit(stored_file(server, 2))
    before = contents(server.spool)
    found = admin(server, "check", "--json")
    assert found.returncode == 7
    assert [(f["job"], f["number"]) for f in json.loads(found.stdout)["findings"]] == [
        ("alice/sim", 2)
    ]
    assert contents(server.spool) == before
    assert admin(server, "check", "--repair").returncode == 7
    assert contents(server.spool).keys() == before.keys()
    server.start()
    assert states(client) == {1: "good", 2: "damaged"}


def test_a_repaired_record_keeps_what_the_job_had_been_through(serve):
    server = serve("--keep", 5)
    client = server.client()
    for job in ("sim", "done", "gone", "reopened"):
        client.start(job)
        put(client, job)
    client.reject("sim", number=put(client))
    client.reject("sim", number=put(client))
    client.reject("sim", number=3, undo=True)
    client.remove("sim", number=put(client))
    with pytest.raises(CheckpointError, match="never started"):
        put(client, run=2**63 - 1)
    client.finish("done")
    client.finish("reopened")
    client.start("reopened", reopen=True)
    client.remove("gone")
    server.stop()
    for record in server.spool.glob("jobs/*/*/job.json"):
        flip_bit(record)
    assert admin(server, "check", "--repair").returncode == 0
    server.start()
    assert states(client) == {1: "good", 2: "rejected", 3: "good"}
    with pytest.raises(Superseded):
        put(client, run=1)
    with pytest.raises(Finished):
        client.start("done")
    with pytest.raises(NotFound):
        client.list("gone")
    assert [put(client, job) for job in ("sim", "gone", "reopened")] == [5, 2, 2]


def test_the_scrub_marks_damage_before_any_job_meets_it(server, client):
    put(client, "broken")
    put(client)
    flip_bit(stored_file(server, put(client)))
    flip_bit(server.job_folder("alice/broken") / "job.json")
    server.flags += ["--scrub-interval", "100ms"]
    server.restart()
    eventually(lambda: server.metric("ckptserver_scrub_completed_timestamp_seconds"))
    assert states(client) == {1: "good", 2: "damaged"}
    assert server.metric(DAMAGED) == 1
    assert server.metric("ckptserver_scrub_checkpoints_total") >= 2
    assert server.metric("ckptserver_background_errors_total") >= 1


def test_the_scrub_reads_no_faster_than_its_rate(server, client):
    put(client, content=noise(4 * MIB))
    server.flags += ["--scrub-interval", "10ms", "--scrub-rate", "8MiB"]
    began = time.time()
    server.restart()
    ended = eventually(lambda: server.metric("ckptserver_scrub_completed_timestamp_seconds"))
    assert server.metric("ckptserver_scrub_bytes_total") >= 4 * MIB
    assert ended - began >= 0.5


def test_the_scrub_lets_go_of_a_checkpoint_that_is_removed(server, client):
    put(client, content=bytes(64 * MIB))
    server.flags += ["--scrub-interval", "10ms", "--scrub-rate", "1MiB"]
    server.restart()
    eventually(lambda: server.metric("ckptserver_scrub_bytes_total"))
    client.remove("sim")
    eventually(lambda: not os.listdir(server.spool / "trash"))
    assert server.metric("ckptserver_scrub_bytes_total") < 64 * MIB


def test_a_scrub_goes_on_after_a_restart_where_it_had_been(server, client):
    for job in ("a", "b"):
        flip_bit(stored_file(server, put(client, job), job=f"alice/{job}"))
    server.stop()
    (server.spool / "scrub.json").write_text('{"reached": "alice/a"}')
    server.flags += ["--scrub-interval", "10ms"]
    server.start()
    eventually(lambda: server.metric(DAMAGED) == 2)

    def marked(job):
        history = server.job_folder(f"alice/{job}") / "history"
        events = map(json.loads, history.read_text().splitlines())
        return next((event["time"] for event in events if event["event"] == "damage"), None)

    assert eventually(lambda: marked("b")) < eventually(lambda: marked("a"))
