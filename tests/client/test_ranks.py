"""Many ranks as the client sees them: their servers, their barriers, and each other's parts."""

# ruff: noqa: F811
import socket
import time
from contextlib import ExitStack

import pytest

from ckptserver import AsyncClient, CheckpointError, Client, Damaged, Incompatible, Invalid
from ckptserver.client.net import servers
from ckptserver.daemon.auth.handshake import Greeter
from ckptserver.service import admission
from tests.support import manual
from tests.support.fleet.fixtures import bucket, engine, join, own_cloud, shared_key  # noqa: F401
from tests.support.proxy import DOWN, Fault
from tests.support.servers import eventually
from tests.support.spools import put, states, stored_file
from tests.support.trees import MIB, contents, flip_bit, noise


@pytest.fixture
def older(monkeypatch):
    """The servers in this list announce only the features of the first release."""
    hello, old = Greeter._hello, []

    def greet(greeter, peer):
        is_old = any(greeter.settings.spool == str(each.spool) for each in old)
        return hello(greeter, peer) | ({"features": ["zstd", "retain", "parts"]} if is_old else {})

    monkeypatch.setattr(Greeter, "_hello", greet)
    return old


@pytest.fixture(params=["new", "old"])
def any_server(request, server, older):
    older.extend([server] * (request.param == "old"))
    return server


def ranks(addresses, count, token=None):
    """Each has a client, a list order and a spelling of the job that are its own."""
    for rank in range(count):
        turned = addresses[rank % 3 :] + addresses[: rank % 3]
        with Client(",".join(turned), token=token, timeout=20, on_warning=len) as client:
            yield client, ("train", "alice/train")[rank % 2], (rank, count)


def store_step(addresses, count, token):
    return [put(c, job, label="a", part=part) for c, job, part in ranks(addresses, count, token)]


def served(fleet, kind):
    return sorted([each["kind"] for each in server.transfers()].count(kind) for server in fleet)


def test_ranks_spread_evenly_and_those_of_a_dead_server_too(join, nowhere):
    fleet = [join() for _ in range(3)]
    addresses, token = [nowhere, *(each.address for each in fleet)], fleet[0].token()
    assert store_step(addresses, 12, token) == [None] * 11 + [1]
    for client, job, part in ranks(addresses, 12, token):
        with client.checkpoint(job, part=part):
            pass
    assert served(fleet, "R S") == [4, 4, 4]
    eventually(lambda: served(fleet, "S S") == [4, 4, 4])


def test_a_frozen_server_is_passed_over_by_each_new_client(join, monkeypatch):
    monkeypatch.setattr(servers, "_HURRIED_SECONDS", 0.05)
    server, began = join(), time.monotonic()
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        addresses = [f"127.0.0.1:{frozen.getsockname()[1]}", server.address]
        with monkeypatch.context() as patch:  # so that load cannot make the live one look frozen
            dial = servers.dial
            patch.setattr(
                servers,
                "dial",
                lambda *call: dial(*call[:4], 20 if call[1].port == server.port else call[4]),
            )
            assert store_step(addresses, 2, server.token()) == [None, 1]
    assert time.monotonic() - began < servers.SILENCE_SECONDS


def test_on_separate_spools_all_ranks_meet_on_one(serve, shared_key):
    spools = [serve("--key-file", shared_key) for _ in range(2)]
    (spools[0].spool / "key").symlink_to(shared_key)
    assert store_step([each.address for each in spools], 4, spools[0].token())[-1] == 1
    assert served(spools, "R S") == [0, 4]


@pytest.mark.parametrize("old", [0, 1])
def test_in_a_mixed_list_no_step_is_split_between_old_and_new(join, older, old):
    fleet = [join(), join()]
    older.append(fleet[old])
    assert store_step([each.address for each in fleet], 4, fleet[0].token())[-1] == 1
    assert served(fleet, "R S") == [0, 4]


def test_idle_transfers_hold_no_slot_even_with_no_room_for_slow_ones(serve, monkeypatch):
    monkeypatch.setattr(admission, "_MAX_SLOW", 0)
    monkeypatch.setattr(admission, "_WINDOW_SECONDS", 0.01)
    monkeypatch.setattr("ckptserver.daemon.native.idle._MOST_WITH_OPEN_FILES", 1)
    client, data = serve("--max-stores", 1, "--max-restores", 1).client(), noise(2 * MIB)
    with ExitStack() as stack:
        uploads = [client.upload("sim", part=(rank, 3), label="a") for rank in range(3)]
        files = [stack.enter_context(stack.enter_context(each).open("data")) for each in uploads]
        for piece in (data[: MIB + 1], data[MIB + 1 :]):
            for file in files:
                file.write(piece)
    with ExitStack() as stack:
        opened = [stack.enter_context(client.checkpoint("sim", part=rank)) for rank in range(3)]
        assert [each.open("data").read() for each in opened] == [data] * 3


def test_an_upload_with_unsent_frames_still_pings(server, proxy, monkeypatch):
    hello = Greeter._hello
    monkeypatch.setattr(Greeter, "_hello", lambda *call: hello(*call) | {"idle_timeout": 0.03})
    tap = proxy(server, record=True)
    with server.client(via=tap).upload("sim") as upload, upload.open("unsent"):
        eventually(
            lambda: any(b"ping" in way.partition(b"unsent")[2] for way in tap.recorded.values())
        )


def store_parts(client, tree, *parts, label="a"):
    for rank, files in enumerate(parts):
        client.store("train", tree(files), label=label, part=(rank, len(parts)))


@pytest.mark.parametrize("where", ["spool", "fleet"])
def test_an_open_checkpoint_reads_any_part_at_any_offset_after_its_removal(
    where, serve, join, tree
):
    server, data = serve() if where == "spool" else join(), noise(2 * MIB + 9)
    store_parts(client := server.client(), tree, *({"shard": data[rank:]} for rank in range(3)))
    with client.checkpoint("train", part=1) as saved:
        client.remove("train")
        files = [saved.open("shard", part=rank) for rank in range(saved.parts)]
        for offset in (2 * MIB, 5, MIB - 3):
            for rank, file in enumerate(files):
                file.seek(offset)
                assert file.read(6) == data[rank + offset :][:6]
        with pytest.raises(Invalid, match="has 3 parts, and no part 3"):
            saved.open("shard", part=3)
        with pytest.raises(CheckpointError, match=r"part 2 of .* no file other; it has shard"):
            saved.open("other", part=2)


async def test_the_async_client_reads_any_part(server, client, tree, capsys, monkeypatch):
    store_parts(client, tree, {"shard": "zero"}, {"shard": "one"})
    async with (
        AsyncClient(server.address, token=server.token()) as theirs,
        theirs.checkpoint("train", part=0) as saved,
        saved.open("shard", part=saved.parts - 1) as file,
    ):
        assert await file.read() == b"one"
    for name, value in server.env().items():
        monkeypatch.setenv(name, value)
    exec(manual.blocks("jobs/parts", "python")[1], {})
    assert "b'zero'\nb'one'\n" in capsys.readouterr().out


def test_all_parts_make_one_tree_also_across_a_reset(any_server, proxy, tree, target):
    parts = [{"same": b"s", f"ranks/{rank}": noise(1000 + rank)} for rank in range(3)]
    store_parts(any_server.client(), tree, *parts)
    cut = Fault(DOWN, after=1500)
    restored = any_server.client(via=proxy(any_server, cut)).restore("train", target, part="all")
    assert contents(target) == parts[0] | parts[1] | parts[2]
    assert (restored.files, restored.bytes, cut.struck.is_set()) == (4, 3004, True)


@pytest.mark.parametrize("third", [{"a/b": "2"}, {"a/b/c": "1"}])
def test_parts_that_differ_at_a_path_are_named_and_change_nothing(client, tree, target, third):
    store_parts(client, tree, {"x": "1"}, {"a/b": "1"}, third)
    with pytest.raises(Invalid, match=r"parts 1 and 2 of checkpoint 1 .* differ at a/b,"):
        client.restore("train", target, part="all")
    assert not target.exists()


def test_all_of_a_checkpoint_without_parts_is_itself(server, client, tree, target):
    client.store("train", tree({"a": b"1"}))
    assert server.ckpt("restore", "train", "--part", "all", "--to", target).returncode == 0
    assert contents(target) == {"a": b"1"}


def test_all_parts_requirements_hold(client, tree, target):
    client.store("train", tree({"a": "1"}), label="a", part=(0, 2))
    client.store("train", tree({"b": "1"}), label="a", part=(1, 2), require=["mpi=5"])
    with pytest.raises(Incompatible, match="mpi 5"):
        client.restore("train", target, part="all")


@pytest.mark.parametrize("name", ["files/b", "manifest.jsonl"])
def test_damage_in_another_part_marks_the_checkpoint(server, client, tree, target, name):
    store_parts(client, tree, {"a": "1"}, {"b": "2"})
    flip_bit(stored_file(server, 1, f"parts/1/{name}", "alice/train"))
    with pytest.raises(Damaged):
        client.restore("train", target, part="all")
    assert (states(client, "train"), target.exists()) == ({1: "damaged"}, False)
