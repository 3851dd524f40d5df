"""A block does not travel if the previous checkpoint has it anywhere."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptserver.client.store.held import BlockIndex
from ckptserver.model.blocks import digest_at, digest_of
from tests.support.proxy import UP, Fault, Proxy
from tests.support.stores import restored, store
from tests.support.trees import MIB, contents, flip_bit, noise
from tests.support.wire import HELD, frame, logged_in

A, B, C, NEW = (noise(MIB, seed) for seed in range(4))
END = noise(5000, 4)
FIRST = {"100/model": A + B + END, "100/odd%\udcff": C, "100/tiny": b"tiny"}
ways = pytest.mark.parametrize("stream", [False, True], ids=["paths", "stream"])


@ways
@pytest.mark.parametrize(
    ("second", "travels"),
    [
        ({"200/model": A + NEW + END, "200/odd": C, "200/tiny": b"tiny"}, MIB + 4),
        ({"100/model": NEW + bytes(MIB) + A + B + END}, MIB),
        ({"100/model": A + C + A + B + B, "100/odd%\udcff": C + END}, 0),
    ],
    ids=["renamed", "shifted", "mixed"],
)
def test_only_new_blocks_travel(server, client, tree, target, stream, second, travels):
    store(client, tree, FIRST)
    assert store(client, tree, second, stream).bytes_transferred == travels
    assert server.transfers(2)[1]["bytes"] == travels
    assert restored(client, target) == second


def test_a_part_finds_blocks_in_its_own_predecessor(client, tree, target):
    for step in ("100", "200"):
        sent = [
            client.store("sim", tree({f"{step}/{rank}": block}), part=(rank, 2), label=step)
            for rank, block in enumerate([A, B])
        ]
    assert [each.bytes_transferred for each in sent] == [0, 0]
    client.restore("sim", target, part="all")
    assert contents(target) == {"200/0": A, "200/1": B}


@ways
@pytest.mark.parametrize("delta_is_offered", [True, False])
def test_a_store_that_was_cut_goes_on(server, client, tree, target, stream, delta_is_offered):
    """With no previous checkpoint, the only list is of the upload itself, and nothing may move."""
    if delta_is_offered:
        store(client, tree, FIRST)
    second = {"200/a": B + NEW + A, "200/b": noise(MIB, 5) + C + NEW}
    with Proxy(server, Fault(UP, after=3 * MIB // 2)) as proxy:
        store(server.client(via=proxy), tree, second, stream)
    *_, cut, rest = server.transfers(2 + delta_is_offered)
    assert (cut["kind"], rest["bytes"]) == ("R F", (2 if delta_is_offered else 5) * MIB)
    assert restored(client, target) == second


@ways
def test_a_damaged_origin_is_marked_and_never_copied(server, client, tree, target, stream):
    store(client, tree, FIRST)
    flip_bit(server.job_folder("alice/sim") / "000001/files/100/model", MIB)
    store(client, tree, {"200/model": B}, stream)
    assert [each.state for each in client.list("sim")] == ["damaged", "good"]
    assert restored(client, target) == {"200/model": B}


def test_a_false_origin_neither_commits_nor_marks(server, client, tree):
    store(client, tree, FIRST)
    for path, block, code in [
        ("100/model", 1, "stale-block"),
        ("100/model", 3, "stale-block"),
        ("100/model", 2**43 - 1, "stale-block"),
        ("100/model", 2**63 - 1, "stale-block"),
        ("100/model/below", 0, "stale-block"),
        ("100", 0, "stale-block"),
        ("absent", 0, "stale-block"),
        ("../files/100/model", 0, "invalid"),
        ("100/model", -1, "protocol"),
    ]:
        with logged_in(server) as peer:
            assert peer.begin_store("sim", delta=True)["previous"]
            assert peer.receive()["type"] == "end"
            peer.send("file", path="copy", mode=0o644, mtime_ns=0, size=MIB)
            peer.send("origin", path=path, block=block)
            peer.socket.sendall(frame(HELD, size=MIB, digest=digest_of(A)))
            assert peer.call("commit", files=1, bytes=MIB)["code"] == code, (path, block)
    assert [each.state for each in client.list("sim")] == ["good"]


@settings(max_examples=50)
@given(st.lists(st.lists(st.integers(0, 30), max_size=8), max_size=5))
def test_the_index_finds_exactly_the_blocks_that_it_was_given(numbers):
    digests = [digest_of(bytes([n])) for n in range(31)]
    files = {str(i): bytearray().join(digests[n] for n in own) for i, own in enumerate(numbers)}
    index = BlockIndex(files)
    for n, digest in enumerate(digests):
        found = index.find(digest)
        assert (found is not None) == any(n in own for own in numbers)
        assert found is None or digest_at(files[found[0]], found[1]) == digest
