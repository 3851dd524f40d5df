"""Starting, logging and stopping."""

import json
import os
import re
import signal
import socket
from contextlib import suppress

import pytest

from ckptserver import (
    Client,
    Unavailable,
)
from tests.support.commands import Terminal, assert_fails, run_daemon_command, running
from tests.support.servers import BIN, LOOPBACK, eventually
from tests.support.trees import MIB, contents, noise
from tests.support.wire import logged_in


def test_ipv6_works_and_is_on_record(serve, tree):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    server = serve("--listen", "[::1]:0")
    for token in (server.token(), None):
        with Client(f"ckpt://[::1]:{server.port}", token=token, timeout=20) as client:
            assert client.store("sim", tree({"a": "1"})).number == 1
    assert " ::1 alice@::1 " in server.transfers(1)[0]["line"]


def test_a_second_daemon_leaves_the_first_ones_spool_alone(server, client):
    with client.upload("sim") as upload, upload.open("a") as file:
        file.write(noise(2 * MIB))
        assert_fails(run_daemon_command("--spool", server.spool), 1, "in use by another")
    assert upload.result.number == 1


@pytest.mark.lengthy
def test_a_port_in_use_is_named(server, tmp_path):
    for flag in ("--listen", "--metrics"):
        result = run_daemon_command("--spool", tmp_path / "second", flag, server.address)
        assert_fails(result, 1, server.address, "in use", flag)


def test_a_newer_format_is_refused_untouched(server, client, tree):
    client.store("sim", tree({"a": "1"}))
    server.stop()
    (server.spool / "FORMAT").write_text('{"format": 999}\n')
    before = contents(server.spool)
    assert_fails(run_daemon_command("--spool", server.spool), 1, "format 999", "upgrade")
    assert contents(server.spool) == before


@pytest.mark.lengthy
def test_a_place_that_cannot_be_a_spool_is_refused(tmp_path):
    assert_fails(run_daemon_command("--spool", tmp_path, "--no-create"), 1, "not a spool")
    assert os.listdir(tmp_path) == []
    (tmp_path / "file").touch()
    assert_fails(run_daemon_command("--spool", tmp_path / "file"), 1, tmp_path / "file")


@pytest.mark.parametrize(("flags", "kept"), [((), [3, 4]), (("--keep", 1), [4])])
def test_only_the_newest_are_kept(serve, tree, flags, kept):
    server = serve(*flags)
    client = server.client()
    for step in "1234":
        client.store("sim", tree({"a": step}))
    eventually(lambda: [each.number for each in client.list("sim")] == kept)
    eventually(lambda: not os.listdir(server.spool / "trash"))
    assert sorted(int(path.name) for path in server.job_folder("alice/sim").glob("0*")) == kept


@pytest.mark.lengthy
def test_a_killed_daemon_comes_back_with_its_checkpoints_and_no_litter(spawn, tree, target):
    server = spawn("--expire-uploads", "1s")
    client = server.client(timeout=1)
    server.client().store("sim", tree({"a": "1"}))

    def die_midway():
        with client.upload("sim") as upload, upload.open("a") as file:
            file.write(noise(8 * MIB))
            eventually(lambda: os.listdir(server.spool / "uploads"))
            server.stop()

    with pytest.raises(Unavailable):
        die_midway()
    server.start()
    server.client().restore("sim", target)
    assert contents(target) == {"a": b"1"}
    eventually(lambda: not [*server.spool.glob("uploads/*"), *server.spool.glob("trash/*")])
    assert server.client().store("sim", tree({"a": "2"})).number == 2


def test_sigterm_stops_accepting_and_lets_a_store_finish(spawn):
    server = spawn("--drain-timeout", "10m")
    server.client().status()  # an idle connection must not hold the daemon up
    assert server.health() == (200, "ok\n")
    with server.client().upload("sim") as upload, upload.open("a") as file:
        server.process.terminate()
        eventually(lambda: server.events("stopping"))
        assert server.health() == (503, "stopping\n")
        for owner in ("alice", None):
            with pytest.raises(Unavailable, match="refused"):
                server.client(owner, timeout=0).status()
        file.write(noise(2 * MIB))
    assert upload.result.number == 1
    assert server.process.wait(30) == 0


@pytest.mark.parametrize(("drain", "second"), [("0.2s", None), ("10m", signal.SIGINT)])
@pytest.mark.lengthy
def test_the_drain_timeout_or_a_second_signal_cuts_transfers_off(spawn, drain, second):
    server = spawn("--drain-timeout", drain)

    def outstay():
        with server.client(timeout=1).upload("sim"):
            server.process.terminate()
            if second:
                server.process.send_signal(second)
            assert server.process.wait(30) == 0

    with pytest.raises(Unavailable):
        outstay()
    assert [(each["kind"], each["cause"]) for each in server.transfers(1)] == [("R F", "shutdown")]


def test_the_log_is_json_when_not_on_a_terminal(spawn, tree):
    server, job = spawn("--no-auth", "--metrics", "off"), 'alice/a"\u202e b'
    server.client().store(job, tree({"a": "123"}))
    assert server.stop(signal.SIGTERM) == 0
    events = [json.loads(line) for line in server.log_file.read_text().splitlines()]
    assert [each["event"] for each in events] == [
        "no-auth",
        "ready",
        "store",
        "stopping",
        "stopped",
    ]
    assert events[1]["metrics"] == []
    assert events[2].items() >= {"job": job, "bytes": 3, "outcome": "ok", "level": "info"}.items()
    assert events[2]["timestamp"].endswith("Z")


def test_the_log_is_readable_text_on_a_terminal(tmp_path):
    command = [BIN / "ckptserver", "--spool", tmp_path / "spool", *LOOPBACK]
    with Terminal() as terminal, running(command, stderr=terminal.device) as daemon:
        address = re.search(r"127\.0\.0\.1:\d+", terminal.read(until="max_connections"))[0]
        with Client(address) as client, suppress(ValueError), client.upload("alice/sim"):
            raise ValueError("\x1b[2J\nforged")
        daemon.terminate()
        shown = terminal.read()
    assert re.search(r"\d\d:\d\d:\d\d.*warning.*store.*alice/sim.*2J.*forged", shown)
    assert "\x1b[2J" not in shown


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_log_that_cannot_be_written_stops_nothing(server, tree, redirection):
    server.stop()
    command = [BIN / "ckptserver", "--spool", server.spool, *LOOPBACK, "--listen", server.address]
    with running(["sh", "-c", f'exec "$@" {redirection}', "sh", *command]) as daemon:
        assert server.client().store("sim", tree({"a": "1"})).number == 1
        daemon.terminate()
        assert daemon.wait(30) == 0


def test_health_fails_when_the_spool_has_gone(server):
    server.spool.rename(server.spool.with_name("moved"))
    eventually(lambda: server.health() == (503, "the spool has gone\n"))


def test_a_restore_cut_by_a_shutdown_counts_only_what_arrived(server, client, tree):
    client.store("sim", tree({"image": noise(16 * MIB)}))
    with logged_in(server) as peer:
        peer.call("restore", job="sim")
        peer.receive()
        peer.send("read", ranges=[["image", 0, 16 * MIB]])
        eventually(lambda: server.metric("ckptserver_transfers_slow"))
        server.stop()
    line = server.transfers(2)[1]
    assert (line["cause"], line["bytes"] < MIB) == ("shutdown", True)
