"""Blocks that the other side already has do not travel."""

import os
import shutil

import pytest

from tests.support.proxy import DOWN, UP, Proxy
from tests.support.trees import MIB, contents, flip_bit, make_tree, noise
from tests.support.wire import HELD, frame, logged_in

FIRST = noise(8 * MIB + 100)


def changed(data, *blocks):
    data = bytearray(data)
    for block in blocks:
        data[block * MIB] ^= 1
    return bytes(data)


@pytest.mark.parametrize(
    ("second", "travels"),
    [
        (FIRST, 0),
        (changed(FIRST, 0, 5), 2 * MIB),
        (changed(FIRST, 8), 100),
        (FIRST + b"more", 104),
        (FIRST[: 3 * MIB + 5], 5),
        (FIRST[:MIB] + bytes(MIB) + FIRST[2 * MIB :], 0),
        (noise(len(FIRST), 1), len(FIRST)),
    ],
    ids=["same", "two blocks", "last block", "grown", "shrunk", "zeroed", "all"],
)
def test_a_store_sends_only_the_changed_blocks(server, client, tree, target, second, travels):
    client.store("sim", tree({"sub/image": FIRST}))
    with Proxy(server) as proxy:
        stored = server.client(via=proxy).store("sim", tree({"sub/image": second}))
        assert travels <= proxy.passed[UP] < travels + 4096
    assert stored.bytes_transferred == server.transfers(2)[1]["bytes"] == travels
    client.restore("sim", target)
    assert contents(target) == {"sub/image": second}


def test_a_stream_is_a_delta_too(client, tree, target):
    client.store("sim", tree({"image": FIRST}))
    with client.upload("sim") as upload, upload.open("image") as file:
        file.write(changed(FIRST, 3))
    assert upload.result.bytes_transferred == MIB
    client.restore("sim", target)
    assert contents(target) == {"image": changed(FIRST, 3)}


def test_deltas_can_be_switched_off(server, client, tree):
    source = tree({"image": FIRST})
    client.store("sim", source)
    assert client.store("sim", source, delta=False).bytes_transferred == len(FIRST)
    assert '"bytes_transferred": 0' in server.ckpt("store", "sim", source, "--json").stdout
    whole = server.ckpt("store", "sim", source, "--json", "--no-delta").stdout
    assert f'"bytes_transferred": {len(FIRST)}' in whole


def test_a_delta_is_an_independent_set_of_plain_files(server, client, tree):
    source = tree({"image": FIRST})
    client.store("sim", source)
    client.store("sim", source)
    older, newer = (server.job_folder("alice/sim") / n for n in ("000001", "000002"))
    flip_bit(older / "files/image")
    shutil.rmtree(older)
    assert (newer / "files/image").read_bytes() == FIRST


def test_another_job_is_never_a_base(server, client, tree):
    source = tree({"image": FIRST})
    client.store("sim", source)
    assert client.store("other", source).bytes_transferred == len(FIRST)
    assert server.client("bob").store("sim", source).bytes_transferred == len(FIRST)


@pytest.mark.parametrize("stream", [False, True], ids=["file", "stream"])
@pytest.mark.parametrize("harm", ["flip", "delete", "manifest"])
def test_a_damaged_base_is_marked_and_never_copied(server, client, tree, target, harm, stream):
    source = tree({"image": FIRST})
    client.store("sim", source)
    base = server.job_folder("alice/sim") / "000001"
    if harm == "delete":
        (base / "files/image").unlink()
    else:
        flip_bit(
            *((base / "files/image", 5 * MIB) if harm == "flip" else (base / "manifest.jsonl",))
        )
    if stream:
        with client.upload("sim") as upload, upload.open("image") as file:
            file.write(FIRST)
    else:
        client.store("sim", source)
    assert [each.state for each in client.list("sim")] == ["damaged", "good"]
    client.restore("sim", target)
    assert contents(target) == {"image": FIRST}


def test_a_false_claim_of_a_held_block_neither_commits_nor_marks(server, client, tree):
    client.store("sim", tree({"image": FIRST}))
    with logged_in(server) as peer:
        assert peer.begin_store("sim", delta=True)["held"] == 1
        assert peer.receive()["type"] == "end"
        peer.send("file", path="image", mode=0o644, mtime_ns=0, size=MIB)
        peer.socket.sendall(frame(HELD, size=MIB, digest=os.urandom(16)))
        assert peer.call("commit", files=1, bytes=MIB)["code"] == "stale-block"
    assert [each.state for each in client.list("sim")] == ["good"]


def test_a_base_that_is_pruned_meanwhile_still_serves(serve, tree, target):
    server = serve("--keep", 1)
    client = server.client()
    client.store("sim", tree({"image": FIRST}))
    with client.upload("sim") as upload, upload.open("image") as file:
        client.store("sim", tree({"other": "x"}))
        server.daemon.spool.reclaim()
        file.write(FIRST)
    assert upload.result.bytes_transferred == 0
    client.restore("sim", target)
    assert contents(target) == {"image": FIRST}


@pytest.mark.parametrize(
    ("there", "travels"),
    [
        (FIRST, 0),
        (changed(FIRST, 1, 2, 7), 3 * MIB),
        (FIRST[: 2 * MIB + 9], 6 * MIB + 100),
        (FIRST + b"longer", 0),
    ],
    ids=["same", "changed", "shorter", "longer"],
)
def test_a_restore_skips_what_the_target_has(server, client, tree, target, there, travels):
    client.store("sim", tree({"image": FIRST}))
    make_tree(target, {"image": there})
    with Proxy(server) as proxy:
        assert server.client(via=proxy).restore("sim", target).bytes_transferred == travels
        assert travels <= proxy.passed[DOWN] < travels + 4096
    assert contents(target) == {"image": FIRST}
    assert (server.transfers(2)[1]["kind"], server.transfers()[1]["bytes"]) == ("S S", travels)


def test_a_damaged_base_is_marked_before_another_store_can_prune_its_fallback(server, client, tree):
    for seed in (1, 2):
        client.store("sim", tree({"image": noise(MIB, seed)}))
    flip_bit(server.job_folder("alice/sim") / "000002/manifest.jsonl", 100)
    with client.upload("sim") as upload, upload.open("image") as file:
        client.store("sim", tree({"image": b"third"}), delta=False)
        assert [each.state for each in client.list("sim")] == ["good", "damaged", "good"]
        file.write(b"fourth")
