"""Transfers that break off: what is left, and what the record says."""

import pytest

from ckptserver import NotFound, Unavailable
from tests.support import wire
from tests.support.commands import assert_fails, running_ckpt
from tests.support.proxy import DOWN, UP, Fault
from tests.support.trees import contents, make_tree, noise, snapshot

IMAGE, HALF = 20_255_743, 10_127_871


@pytest.fixture
def earlier_stays(client, tree, target):
    client.store("sim", tree({"image": "earlier"}))
    yield
    assert client.restore("sim", target).number == 1
    assert contents(target) == {"image": b"earlier"}


@pytest.mark.usefixtures("earlier_stays")
def test_a_store_cut_by_a_reset_is_logged_with_its_true_count(server, proxy, tree):
    cut = proxy(server, Fault(UP, after=HALF), refuse_later=True)
    result = server.ckpt("store", "sim", tree({"image": noise(IMAGE)}), "--timeout", "1", via=cut)
    assert_fails(result, 4)
    _, line = server.transfers(2)
    assert (line["kind"], line["bytes"], line["cause"]) == ("R F", HALF, "peer-reset")
    assert line["expected"] == str(IMAGE)


@pytest.mark.usefixtures("earlier_stays")
def test_a_store_whose_client_is_killed_is_logged_with_its_true_count(server, proxy, tree):
    slow = proxy(server, hold := Fault(UP, "hold", after=HALF))
    with running_ckpt(server, "store", "sim", tree({"image": noise(IMAGE)}), via=slow):
        assert hold.struck.wait(30)
    _, line = server.transfers(2)
    assert (line["kind"], line["bytes"], line["expected"]) == ("R F", HALF, str(IMAGE))
    assert line["cause"] in ("peer-reset", "peer-closed")


@pytest.mark.usefixtures("earlier_stays")
@pytest.mark.parametrize(
    ("file_size", "total", "digest", "code"),
    [(5, 4, None, "bad-size"), (4, 5, None, "bad-size"), (4, 4, b"x" * 16, "bad-digest")],
)
def test_a_wrong_size_or_digest_is_refused(server, file_size, total, digest, code):
    with wire.logged_in(server) as peer:
        assert peer.begin_store("sim")["type"] == "ready"
        peer.socket.sendall(
            wire.message("file", path="image", mode=0o644, mtime_ns=0, size=file_size)
            + wire.frame(wire.DATA, b"data", digest=digest)
            + wire.message("commit", files=1, bytes=total)
        )
        assert peer.receive()["code"] == code
    _, line = server.transfers(2)
    assert (line["kind"], line["bytes"], line["cause"]) == ("R F", 4, code)


def test_a_cut_restore_is_logged_and_leaves_the_target(server, client, proxy, tree, target):
    client.store("sim", tree({"image": noise(12_911_615)}))
    make_tree(target, {"image": "old", "other/file": "mine"})
    before, cut = snapshot(target), proxy(server, Fault(DOWN, after=983_040), refuse_later=True)
    assert_fails(server.ckpt("restore", "sim", "--to", target, "--timeout", "1", via=cut), 4)
    assert snapshot(target) == before
    _, line = server.transfers(2)
    assert (line["kind"], line["cause"], line["expected"]) == ("S F", "peer-reset", "12911615")
    # The server counts what the proxy's kernel took, which is up to one small window more.
    assert 983_040 <= line["bytes"] <= 983_040 + (256 << 10)


def test_a_restore_that_is_never_confirmed_is_no_success(server, client, proxy, tree, target):
    client.store("sim", tree({"a": "1"}))
    server.client(via=proxy(server, Fault(UP, at="confirm"))).restore("sim", target)
    assert contents(target) == {"a": b"1"}
    assert server.transfers(2)[1]["kind"] == "S F"


def test_a_cut_first_store_leaves_no_checkpoint(server, client, proxy, tree, target):
    cut = proxy(server, Fault(UP, at="commit"), refuse_later=True)
    with pytest.raises(Unavailable):
        server.client(via=cut, timeout=0.5).store("sim", tree({"a": "1"}))
    with pytest.raises(NotFound):
        client.restore("sim", target)
