"""Who gets in, the limits, and the settings."""

import signal
import socket

import pytest

from ckptserver import CheckpointError, Invalid
from ckptserver.daemon.condor_wire import server as door
from tests.support.servers import eventually
from tests.support.shadow import (
    EXECUTE,
    EXISTS,
    FAILED,
    NAME,
    RESTORE,
    SERVICE,
    STORE,
    SUBMIT,
    TMP,
    Shadow,
    connect,
    read_all,
)
from tests.support.spools import get, put

STRANGER = "127.0.3.4"


def test_the_old_wire_is_off_by_default(serve):
    assert serve().daemon.condor is None


def test_only_listed_networks_are_answered_on_any_port(old, shadow, host):
    server = old("--condor-allow", f"{SUBMIT}, 127.0.2.0/24")
    grant = shadow.ask_store(NAME, 5)
    for port in (STORE, RESTORE, SERVICE, grant.address[1]):
        assert read_all(connect((host, port), STRANGER)) == b""
    assert grant.send(b"state") == b"\0\0\0\5"
    grant = shadow.ask_restore(NAME)
    assert read_all(grant.connect(STRANGER)) == b""
    assert read_all(grant.connect(EXECUTE)) == b"state"
    assert server.metric("ckptserver_connections_refused_total", reason="denied") == 5


def test_data_ports_come_from_the_range_and_are_used_again(old, shadow):
    old("--condor-data-ports", "5653-5655")
    grants = [shadow.ask_store(name, 1) for name in "abc"]
    assert [(each.status, each.address[1]) for each in grants] == [(0, 5654), (0, 5655), (29, 0)]
    grants[1].send(b"x")
    assert shadow.restore("b") == shadow.restore("b") == b"x"


def test_the_two_limits_count_unused_grants_and_come_before_other_checks(old, shadow):
    server = old("--condor-max-stores", 1, "--condor-max-transfers", 2)
    shadow.checkpoint(b"good")
    store = shadow.ask_store(TMP, 1)
    assert shadow.ask_store("other", 1).status == shadow.ask_store("..", 1).status == 72
    assert shadow.ask_restore(NAME).status == 0
    assert [shadow.ask_restore(name).status for name in (NAME, "missing")] == [72, 72]
    assert shadow.exists() == 0
    assert server.metric("ckptserver_condor_grants") == 2
    store.send(b"x")
    assert shadow.ask_store("other", 1).status == 0
    assert len(server.transfers()) == 2


def test_an_unused_grant_expires_and_commits_nothing(old, shadow):
    server = old("--condor-grant-timeout", "100ms", "--condor-max-transfers", 1)
    grant = shadow.ask_store(TMP, 1)
    assert shadow.rename() is None
    [line] = server.transfers(1)
    assert (line["kind"], line["bytes"], line["line"].split()[8]) == ("R F", 0, "0.0.0.0")
    assert line["expected"] == "1"
    with pytest.raises(ConnectionRefusedError):
        grant.connect()
    assert shadow.ask_store(TMP, 1).status == 0


def test_unused_grants_hold_neither_a_native_slot_nor_room(old, shadow):
    server = old("--max-stores", 1, "--max-restores", 1, "--condor-grant-timeout", "1h")
    shadow.checkpoint(b"good")
    for _ in range(3):
        assert shadow.ask_store(TMP, 1 << 20).status == shadow.ask_restore(NAME).status == 0
    for gauge in ("spool_reserved_bytes", "transfers_active", "transfers_queued"):
        assert server.metric(f"ckptserver_{gauge}") == 0
    put(client := server.client())
    assert get(client) == b"state"


def test_a_store_with_no_room_is_refused_at_the_request(old, shadow):
    server = old("--quota", "1MiB")
    assert shadow.ask_store(TMP, 2 << 20).status == 212
    assert (server.transfers(), shadow.rename()) == ([], 91)


def test_a_stalled_job_loses_its_slot(old, shadow):
    server = old("--idle-timeout", "200ms")
    assert shadow.ask_store(TMP, 9).send(b"") == FAILED
    assert [line["cause"] for line in server.transfers()] == ["idle-timeout"]
    assert server.metric("ckptserver_condor_grants") == 0


def test_silent_connections_stall_nobody_and_give_way(server, shadow, stack, monkeypatch):
    monkeypatch.setattr(door, "_MAX_SILENT", 3)
    monkeypatch.setattr(door, "_SILENT_SECONDS", 0.2)
    monkeypatch.setattr(door, "_REQUEST_SECONDS", 1000)
    silent = [stack.enter_context(shadow.send(STORE, b"")) for _ in range(8)]
    assert read_all(silent[0]) == b""
    shadow.checkpoint(b"state")


@pytest.mark.parametrize("limit", ["_MAX_SILENT", "_MAX_WAITING"])
def test_a_burst_past_a_limit_waits_and_is_answered(old, shadow, monkeypatch, limit):
    monkeypatch.setattr(door, limit, 2)
    monkeypatch.setattr(door, "_SILENT_SECONDS", 1000)
    monkeypatch.setattr(door, "_REQUEST_SECONDS", 1000)
    server = old("--condor-max-transfers", 1)
    burst = [shadow.send(SERVICE, b"") for _ in range(20)]
    eventually(lambda: server.daemon.condor._open >= 2)
    for sock in burst:
        sock.sendall(shadow.service_packet(EXISTS, NAME))
    assert [read_all(sock)[:2] for sock in burst] == [b"\0\x5b"] * 20


def test_the_address_with_most_silent_connections_gives_way(
    server, shadow, host, stack, monkeypatch
):
    monkeypatch.setattr(door, "_MAX_SILENT", 3)
    monkeypatch.setattr(door, "_SILENT_SECONDS", 0)
    monkeypatch.setattr(door, "_REQUEST_SECONDS", 1000)
    slow = shadow.send(SERVICE, b"")
    crowd = [stack.enter_context(connect((host, SERVICE), STRANGER)) for _ in range(8)]
    assert read_all(crowd[0]) == b""
    slow.sendall(shadow.service_packet(EXISTS, NAME))
    assert read_all(slow)[:2] == b"\0\x5b"


def test_a_request_that_never_ends_is_dropped(server, host, monkeypatch):
    monkeypatch.setattr(door, "_REQUEST_SECONDS", 0.05)
    shadow = Shadow(host, 32)
    assert shadow.ask(STORE, shadow.store_packet(TMP, 1, ticket=7)) == b""


@pytest.mark.lengthy
def test_sigterm_lets_a_store_and_its_held_rename_finish(spawn, shadow, host):
    server = spawn("--condor", host, "--condor-grant-timeout", "1h", "--drain-timeout", "1h")
    assert server.events("ready")[0]["condor"] == [f"{host}:{port}" for port in (5651, 5652, 5653)]
    job, rename = shadow.ask_store(TMP, 5).connect(), shadow.begin_rename()
    assert (shadow.exists(TMP), shadow.ask_store("unused", 1).status) == (91, 0)
    server.process.send_signal(signal.SIGTERM)
    eventually(lambda: server.events("stopping"))
    job.sendall(b"state")
    assert (read_all(job), read_all(rename)) == (b"\0\0\0\5", bytes(40))
    assert server.process.wait(60) == 0
    server.start()
    assert shadow.restore() == b"state"


def test_a_taken_port_is_named(old, host):
    with (
        socket.create_server((host, RESTORE)),
        pytest.raises(CheckpointError, match=r"5652.*--condor"),
    ):
        old()


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        *(("--condor", text) for text in ("", "127.0.0.1:5651", "::1", "5651")),
        *(("--condor-allow", text) for text in ("", "10.*", "10.1.2.3/8", "::1", "10.0.0.0/33")),
        *(("--condor-data-ports", text) for text in ("", "0-9", "9-8", "1-65536", "1,2")),
        ("--condor-max-stores", "0"),
    ],
)
def test_a_wrong_setting_is_named(old, flag, text):
    with pytest.raises(Invalid, match=f"^{flag}: "):
        old(flag, text)
