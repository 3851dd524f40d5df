"""`ckpt doctor`, against real traffic."""

import json
import socket
import struct
import time

import pytest

from ckptserver import CheckpointError, Invalid, NotFound, Unavailable
from ckptserver.service.reporting.diagnosis import _subnet
from ckptserver.storage.local.transferlog import TransferLog
from tests.support.commands import as_json, assert_fails, succeeded
from tests.support.platforms import elsewhere
from tests.support.proxy import DOWN, UP, Fault
from tests.support.servers import run_ckpt
from tests.support.spools import get, put
from tests.support.wire import Peer, logged_in

SUBNETS, SYSTEMS = ("127.0.4", "127.0.5", "127.0.6"), ("debian-12", "rocky-9", "sles-15")


def reset(receiver, connection, *_):
    connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()
    raise Unavailable("the link was cut")


def traffic(server, is_cut, owner="alice"):
    """Each subnet has nodes of each OS. Every node stores, and then restores."""
    nodes = [(subnet, system) for subnet in SUBNETS for system in SYSTEMS] * 2
    for index, (subnet, system) in enumerate(nodes):
        with elsewhere(server, owner, f"{subnet}.{index + 1}", 0, os=system) as node:
            put(node, f"job{index}")
            if not is_cut(index, subnet, system):
                get(node, f"job{index}")
                continue
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("ckptserver.client.restore.receiver.Receiver._receive", reset)
                with pytest.raises(Unavailable):
                    get(node, f"job{index}")
    server.transfers(2 * len(nodes))


def doctor(server, *flags, **how):
    return as_json(server.ckpt("doctor", "--json", "--timeout=60s", *flags, **how))


def diagnose(server, owner="alice", **claims):
    """The server's half of the doctor's work, which spares the probe."""
    with Peer(server) as peer:
        peer.log_in(server.token(owner, **claims))
        return peer.call("diagnose", since=86400)["item"]


def suspects(report):
    return [(each["kind"], each["value"]) for each in report["suspects"]]


def check(report, name):
    (found,) = (each for each in report["checks"] if each["check"] == name)
    return found["state"], found["detail"]


@pytest.mark.lengthy
def test_it_names_the_subnet_whose_restores_are_cut_after_a_restart_and_a_rotation(server):
    traffic(server, lambda _, subnet, system: subnet == "127.0.5")
    server.restart()
    (server.spool / "TransferLog").rename(server.spool / "TransferLog.1")
    assert suspects(diagnose(server)) == [("subnet", "127.0.5.0/24")]
    for _ in range(3):
        server.client().start("job0")
    shown = succeeded(server.ckpt("doctor", "--timeout=60s"))
    assert "subnet 127.0.5.0/24: 6 of 6 restores failed, most often with peer-reset" in shown
    assert "alice/job0 has started 3 times" in shown
    assert not any(innocent in shown for innocent in ("127.0.4", "127.0.6", *SYSTEMS))


def test_it_names_the_os_whose_restores_are_cut_but_not_to_another_owner(server):
    traffic(server, lambda _, subnet, system: system == "rocky-9")
    for _ in range(3):
        server.client().start("job0")
    report = diagnose(server, "shadow", admin=True)
    assert (suspects(report), len(report["stuck"])) == ([("os", "rocky-9")], 1)
    assert diagnose(server, job="job1")["transfers"] == 2
    report = diagnose(server, "bob")
    assert report["transfers"] == 0
    assert not any(word in json.dumps(report) for word in ("alice", "rocky", "job0"))


def test_it_blames_nobody_for_scattered_failures(server):
    traffic(server, lambda index, *_: index in (0, 4, 8, 10))
    report = doctor(server)
    assert suspects(report) == []
    assert check(report, "transfers") == (
        "ok",
        "4 of 36 transfers failed in the last 1d (4 peer-reset); nothing stands out",
    )


def test_retries_right_answers_old_lines_and_spoilt_lines_are_no_evidence(server, client, proxy):
    with pytest.raises(NotFound):
        get(client)
    put(server.client(via=proxy(server, *(Fault(UP, after=1) for _ in range(2)))))
    get(server.client(via=proxy(server, *(Fault(DOWN, after=1) for _ in range(2)))))
    lines = server.transfers(7)
    assert sum("retry" in each for each in lines) == 4
    old = (
        lines[-1]["line"]
        .replace(f"time={time.gmtime().tm_year}", "time=2001")
        .replace("retry", "x")
    )
    with (server.spool / "TransferLog").open("ab") as log:
        log.write(old.encode() + b"\n\xff spoilt\n" + b"a " * 12 + b"\n")
    assert diagnose(server)["transfers"] == 2


def test_it_names_the_jobs_that_restart_without_progress(server, client):
    for job in ("stuck", "never stored", "healthy", "finished", "begun again"):
        for attempt in range(4):
            client.start(job)
            if job == "healthy" or (job, attempt) == ("stuck", 0):
                put(client, job)
    client.finish("finished"), client.remove("begun again"), client.start("begun again")
    assert diagnose(server)["stuck"] == [
        {"job": "alice/never stored", "starts": 4},
        {"job": "alice/stuck", "starts": 3},
    ]


@pytest.mark.lengthy
def test_storing_the_same_content_again_under_ckpt_run_is_no_progress(server, target):
    def stuck_after(text):
        command = ("sh", "-c", f"echo {text} > state")
        run = server.ckpt("run", "sim", "--dir", target, "--done-if", "done", "--", *command)
        assert run.returncode == 99
        return len(diagnose(server)["stuck"])

    assert [stuck_after(text) for text in "aaaab"] == [0, 0, 0, 1, 0]


def test_a_healthy_server_passes_and_the_probe_leaves_no_trace(server):
    report = doctor(server)
    names = ["reach", "token", "clock", "throughput", "space", "transfers"]
    assert [each["check"] for each in report["checks"]] == names
    assert {check(report, name)[0] for name in names if name != "space"} == {"ok"}
    assert server.transfers() == []
    assert [*(server.spool / "jobs").iterdir(), *(server.spool / "uploads").iterdir()] == []


def test_it_warns_of_a_wrong_clock_a_token_about_to_expire_and_a_full_quota(serve, monkeypatch):
    server, now = serve("--quota", "100"), time.time
    put(server.client(), content=b"x" * 95)
    monkeypatch.setattr(time, "time", lambda: now() + 3600)  # in the daemon, and not in `ckpt`
    report = doctor(server, env={"CKPT_TOKEN": server.token(expires=time.time() + 600)})
    assert {check(report, name)[0] for name in ("clock", "token", "space")} == {"warning"}
    assert "behind" in check(report, "clock")[1]
    assert "95 B of your quota of 100 B" in check(report, "space")[1]


def test_what_stops_this_host_gives_its_exit_status(serve, nowhere, proxy):
    full = serve("--min-free", "100P")
    damaging = proxy(full, Fault(DOWN, "flip", after=5))
    cutting = proxy(full, Fault(UP, after=2 << 20))
    for result, status, name in (
        (run_ckpt("doctor", "--server", nowhere, "--timeout=0"), 4, "reach"),
        (full.ckpt("doctor", env={"CKPT_TOKEN": serve().token()}), 5, "token"),
        (full.ckpt("doctor", "--timeout=60s"), 6, "space"),
        (full.ckpt("doctor", "--timeout=60s", via=damaging), 1, "throughput"),
        (full.ckpt("doctor", "--timeout=60s", via=cutting), 4, "throughput"),
    ):
        assert_fails(result, status)
        assert f"failed   {name}" in result.stdout


def test_a_probe_is_bounded(server):
    with logged_in(server) as peer:
        assert peer.call("probe", down=65)["code"] == "limit"


@pytest.mark.parametrize(
    ("peer", "subnet"),
    [
        ("172.18.4.55", "172.18.4.0/24"),
        ("::ffff:172.18.4.55", "172.18.4.0/24"),
        ("2001:db8:1:2:3::4", "2001:db8:1:2::/64"),
        ("fe80::1%eth0", "fe80::/64"),
    ],
)
def test_an_address_belongs_to_its_subnet(peer, subnet):
    assert _subnet(peer) == subnet


def test_the_log_is_read_backwards_in_whole_lines_up_to_its_bound(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptserver.storage.local.transferlog._CHUNK_BYTES", 7)
    monkeypatch.setattr("ckptserver.storage.local.transferlog._RECENT_BYTES", 27)
    (tmp_path / "log.1").write_text("first line\nsecond\n")
    (tmp_path / "log").write_text("third\nfourth line\n")
    lines = TransferLog(str(tmp_path / "log"), None).recent()
    assert [*filter(None, lines)] == ["fourth line", "third", "second"]


def test_two_separate_spools_are_no_sound_list(serve):
    both = f"{serve().address},{serve().address}"
    result = run_ckpt("doctor", "--server", both)
    assert_fails(result, 2, "hold different checkpoints")
    assert "failed   servers" in result.stdout


def test_a_users_slips_are_no_failed_transfers(server, client, tree, tmp_path):
    client.store("sim", tree({"a": "1", "b": "2"}))
    assert_fails(server.ckpt("cat", "sim", "typo"), 1, "no file typo")
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError):
        client.restore("sim", tmp_path / "file")
    with pytest.raises(Invalid), client.upload("sim") as upload:
        upload.open("../a")
    for ending in (BrokenPipeError, KeyboardInterrupt, ZeroDivisionError):
        with pytest.raises(ending), client.checkpoint("sim"):
            raise ending
    causes = [each.get("cause") for each in server.transfers(7)]
    assert causes == [None, *["invalid"] * 3, *["cancelled"] * 2, "aborted"]
    assert "1 of 2 transfers failed in the last 1d (1 aborted)" in server.ckpt("doctor").stdout
