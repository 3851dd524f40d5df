"""The bytes and status codes of the original, in both word sizes."""

import socket

import pytest

from tests.support.shadow import (
    DELETE,
    EXISTS,
    FAILED,
    NAME,
    RENAME,
    RESTORE,
    SERVICE,
    STATUS,
    STORE,
    TMP,
    UNKNOWN_SIZE,
    Shadow,
    read_all,
)


@pytest.fixture(params=[32, 64])
def shadow(request, host):
    return Shadow(host, request.param)


def by_size(shadow, narrow, wide):
    return narrow if shadow.bits == 32 else wide


def service_reply(shadow, status):
    return status.to_bytes(2) + bytes(by_size(shadow, 30, 38))


def restore_refusal(shadow, status):
    return bytes(by_size(shadow, 13, 17)) + bytes([status]) + bytes(by_size(shadow, 2, 6))


def test_a_checkpoint_and_a_restart_get_the_originals_bytes(server, shadow, host):
    store, restore = shadow.store_packet(TMP, 5), shadow.restore_packet(NAME)
    rename = shadow.service_packet(RENAME, TMP, NAME)
    lengths = by_size(shadow, [328, 320, 576], [352, 336, 592])
    assert [len(store), len(restore), len(rename)] == lengths
    assert shadow.ask(RESTORE, restore) == restore_refusal(shadow, 73)
    assert shadow.ask(SERVICE, rename) == service_reply(shadow, 91)

    reply = shadow.ask(STORE, store)
    assert (reply[:4], reply[6:]) == (socket.inet_aton(host), bytes(2))
    job = shadow.send(int.from_bytes(reply[4:6]), b"state")
    assert read_all(job) == b"\0\0\0\5"
    assert shadow.ask(SERVICE, rename) == service_reply(shadow, 0)

    reply = shadow.ask(RESTORE, restore)
    assert reply[:4] == socket.inet_aton(host)
    assert reply[6:] == bytes(2) + shadow.word(5) + bytes(shadow.bits // 8)
    assert shadow.ask(int.from_bytes(reply[4:6]), b"") == b"state"
    for code, status in ((EXISTS, 0), (DELETE, 0), (EXISTS, 91), (DELETE, 91)):
        reply = shadow.ask(SERVICE, shadow.service_packet(code, NAME))
        assert reply == service_reply(shadow, status)


def test_status_counts_both_kinds_of_file_and_logs_no_transfer(server, shadow):
    def expected(files):
        return bytes(by_size(shadow, 12, 16)) + shadow.word(files) + b"0" + bytes(15)

    status = shadow.service_packet(STATUS, NAME)
    assert shadow.ask(SERVICE, status) == expected(0)
    for name in (NAME, NAME, TMP, "other"):
        shadow.store(name, b"x")
    assert shadow.ask(SERVICE, status) == expected(3)
    assert len(server.transfers()) == 4


def test_a_name_that_is_empty_a_path_or_cut_off_gets_18(server, shadow, host):
    shadow.store(TMP, b"kept")
    for bad in ("", ".", "..", "a/b", "../b", None):
        stranger = Shadow(host, shadow.bits, owner="o" * 50 if bad is None else bad)
        for who, name in ((stranger, NAME), (shadow, "n" * 256 if bad is None else bad)):
            assert who.ask(STORE, who.store_packet(name, 1)) == bytes(7) + b"\x12"
            if bad != "":
                assert who.ask(RESTORE, who.restore_packet(name)) == restore_refusal(who, 18)
            for code in (STATUS, RENAME, DELETE, EXISTS):
                reply = who.ask(SERVICE, who.service_packet(code, name, "new"))
                assert reply == service_reply(who, 18)
        assert shadow.rename(TMP, "n" * 252 if bad is None else bad) == 18
    assert shadow.restore(TMP) == b"kept"


def test_what_is_no_request_gets_no_reply(server, shadow, host):
    shadow.store(NAME, b"x")
    for port, packet in (
        (STORE, shadow.store_packet(TMP, 1, ticket=7)),
        (STORE, shadow.store_packet(TMP, 1)[:-1]),
        (RESTORE, shadow.restore_packet(NAME, ticket=7)),
        (RESTORE, shadow.restore_packet(NAME, priority=1)),
        (RESTORE, shadow.restore_packet("")),
        (RESTORE, Shadow(host, shadow.bits, owner="").restore_packet(NAME)),
        (SERVICE, shadow.service_packet(EXISTS, NAME, ticket=7)),
        *((SERVICE, shadow.service_packet(code, NAME)) for code in (0, 189, 194, 195, 196)),
    ):
        sock = shadow.send(port, packet)
        sock.shutdown(socket.SHUT_WR)
        assert read_all(sock) == b""
    assert len(server.transfers()) == 1


def test_a_request_may_come_in_pieces(server, shadow):
    packet = shadow.service_packet(EXISTS, NAME)
    sock = shadow.send(SERVICE, packet[:-9])
    assert shadow.exists() == 91
    sock.sendall(packet[-9:])
    assert read_all(sock) == service_reply(shadow, 91)


def test_the_acknowledgement_is_the_count_or_minus_one(server, shadow):
    for size, sent, answer, kept in (
        (3, b"abcdef", b"\0\0\0\3", b"abc"),
        (9, b"short", FAILED, b"abc"),
        (UNKNOWN_SIZE, b"stream", b"\0\0\0\6", b"stream"),
        (0, b"", bytes(4), b""),
    ):
        job = shadow.ask_store(NAME, size).connect()
        job.sendall(sent)
        job.shutdown(socket.SHUT_WR)
        assert read_all(job) == answer
        assert shadow.restore() == kept


def test_a_size_past_four_gibibytes_is_refused(server, host):
    shadow = Shadow(host, 64)
    packet = bytearray(shadow.store_packet(TMP, 5))
    packet[4] = 1
    assert shadow.ask(STORE, packet) == bytes(7) + b"\x12"
