"""Listing a checkpoint's files, and restoring only some of them."""

import asyncio
import os
from pathlib import Path

import pytest

from ckptserver import AsyncClient, CheckpointError, Invalid, NotFound
from tests.support.commands import as_json, assert_fails, succeeded
from tests.support.crash.calls import intercepted
from tests.support.restores import MARKER
from tests.support.trees import MIB, contents, flip_bit, make_tree, noise, snapshot

FILES = {"a/b/one": b"1", "a/b/two": b"22", "a/other": b"333", "ab": b"4", "top": b"5"}


@pytest.fixture
def source(client, tree):
    source = tree(FILES)
    os.symlink("a", f"{source}/link")
    client.store("sim", source)
    return source


def test_files_describes_every_entry(client, source):
    found = client.files("sim")
    assert [(each.path, each.type, each.size, each.target) for each in found] == [
        ("a", "folder", 0, None),
        ("a/b", "folder", 0, None),
        ("a/b/one", "file", 1, None),
        ("a/b/two", "file", 2, None),
        ("a/other", "file", 3, None),
        ("ab", "file", 1, None),
        ("link", "link", 0, "a"),
        ("top", "file", 1, None),
    ]
    status = os.stat(f"{source}/top")
    assert (found[-1].mode, found[-1].mtime) == (status.st_mode & 0o7777, status.st_mtime_ns / 1e9)
    assert client.files("sim", paths="./a/b/") == found[1:4]
    with pytest.raises(NotFound):
        client.files("other")


def test_paths_work_as_people_type_them(client, source, tmp_path):
    whole = snapshot(source)
    wanted = {path: whole[path] for path in (b"a", b"a/b", b"a/b/one", b"a/b/two")}
    typed = ["a/b", "./a/b", "a/b/", "a//b/.", b"a/b", Path("a/b"), ["a/b/one", "a/b", "a/b"]]
    for index, paths in enumerate(typed):
        restored = client.restore("sim", tmp_path / f"to{index}", paths=paths)
        assert snapshot(tmp_path / f"to{index}") == wanted
        assert (restored.files, restored.bytes) == (2, 3)
    client.restore("sim", tmp_path / "all", paths=["top", "./"])
    assert snapshot(tmp_path / "all") == whole


@pytest.mark.parametrize(
    ("paths", "code", "words"),
    [
        (["top", "a/b/three"], "no-such-file", "has no a/b/three; it has a/b/one, a/b/two"),
        ("top/x", "no-such-file", "has no top/x; it has top"),
        ("link/other", "no-such-file", "has no link/other; it has link"),
        ("t*", "no-such-file", "it has a, ab, link, top"),
        ("/top", "invalid", "not a path inside"),
        ("a/../../top", "invalid", "not a path inside"),
        ("", "invalid", "empty text"),
        ([], "invalid", "is empty"),
    ],
)
def test_a_wrong_path_is_an_error_that_touches_nothing(client, source, target, paths, code, words):
    with pytest.raises(CheckpointError, match=words) as caught:
        client.restore("sim", target, paths=paths, exact=True)
    assert caught.value.code == code
    assert not target.exists()


def test_exact_acts_only_below_the_paths_and_folders_above_keep_their_own(client, source, target):
    kept = {"mine": b"x", "a/mine": b"x", "a/other": b"old", "ab": b"old"}
    make_tree(target, kept | {"a/b/stray/deep": "x", "a/b/one": "old", "top/in-the-way": "x"})
    (target / "a").chmod(0o500)
    before = snapshot(target)[b"a"]
    client.restore("sim", target, paths=["a/b", "top"], exact=True)
    assert contents(target) == kept | {"a/b/one": b"1", "a/b/two": b"22", "top": b"5"}
    assert snapshot(target)[b"a"] == before


def test_a_link_on_the_way_is_neither_followed_nor_replaced(client, source, target, outside):
    target.mkdir()
    (target / "a").symlink_to(outside)
    with pytest.raises(CheckpointError, match="/a is a file or a link"):
        client.restore("sim", target, paths="a/other", exact=True)
    assert (target / "a").is_symlink()


def test_only_a_restore_that_covers_a_broken_one_takes_its_marker_away(client, source, target):
    def break_off(paths):
        def refuse(name, call):
            if call.args[1] == b"top":
                raise OSError(5, "broken")
            return call()

        with intercepted(["rename"], refuse), pytest.raises(CheckpointError, match="broken"):
            client.restore("sim", target, paths=paths)

    for broken, mending in ((None, None), ("top", "top"), ("top", None)):
        make_tree(target, {"top": "old"})
        break_off(broken)
        client.restore("sim", target, paths="ab")
        assert (target / MARKER).exists()
        client.restore("sim", target, paths=mending)
        assert not (target / MARKER).exists()


def test_parts_are_all_listed_and_need_agree_only_where_they_are_asked_for(client, tree, target):
    for rank in range(2):
        files = {"seed": f"{rank}", f"shards/{rank}": f"shard {rank}"}
        client.store("sim", tree(files), part=(rank, 2), label="step", pin="best")
    found = [(each.path, each.part) for each in client.files("sim") if each.type == "file"]
    assert found == [("seed", 0), ("seed", 1), ("shards/0", 0), ("shards/1", 1)]
    assert client.files("sim", part="all") == client.files("sim")
    assert [each.path for each in client.files("sim", part=1)] == ["seed", "shards", "shards/1"]
    client.restore("sim", target, paths="shards", part="all", pin="best")
    client.restore("sim", target, paths="seed", part=1)
    assert contents(target) == {"shards/0": b"shard 0", "shards/1": b"shard 1", "seed": b"1"}
    with pytest.raises(Invalid, match="differ at seed"):
        client.restore("sim", target, paths="seed", part="all")
    with pytest.raises(
        CheckpointError, match="part 1 of checkpoint 1 of alice/sim has no shards/0"
    ):
        client.restore("sim", target, paths="shards/0", part=1)


def test_damage_in_a_wanted_file_falls_back(server, client, source, tree, target):
    client.store("sim", tree(FILES | {"top": b"new"}))
    flip_bit(server.job_folder("alice/sim") / "000002/files/top")
    assert client.restore("sim", target, paths="ab").number == 2
    assert client.restore("sim", target, paths="top").number == 1
    assert contents(target) == {"ab": b"4", "top": b"5"}


def test_a_look_is_no_resume_and_leaves_the_run_alone(server, client, source, tree, target):
    client.store("sim", tree({"top": "second"}))
    run = client.start("sim")
    client.files("sim", number=1)
    client.restore("sim", target, paths="top", number=1)
    assert client.store("sim", tree({"top": "third"}), run=run.number).number == 3
    assert client.history("sim")[-1].resumed_from == 2


@pytest.mark.parametrize("fleet", [False, True])
def test_one_file_of_a_large_checkpoint_travels_alone(serve, proxy, tree, target, tmp_path, fleet):
    (tmp_path / "bucket").mkdir()
    flags = ("--remote", f"file://{tmp_path}/bucket") * fleet
    files = {"before": noise(9 * MIB, 1), "one": noise(MIB, 2), "rest": noise(4 * MIB, 3)}
    (server := serve(*flags)).client().store("sim", tree(files))
    reader = serve(*flags) if fleet else server
    via = proxy(reader)
    reader.client(via=via).restore("sim", target, paths=["one"])
    assert contents(target) == {"one": files["one"]}
    assert MIB < sum(via.passed.values()) < MIB + 20_000


@pytest.mark.parametrize("part", [None, (0, 1)])
def test_only_the_wanted_lines_of_the_manifest_travel(server, client, proxy, tree, target, part):
    odd = os.fsdecode(b'a/%41 "\xff\n')
    files = {f"a/{index:0200}": b"" for index in range(100)} | {odd: b"1", "a/b/c": b"2", "ab": b""}
    client.store("sim", tree(files), part=part, label="step")
    reader = server.client(via=(via := proxy(server)))
    reader.restore("sim", target, paths=[odd, "a/b"], part=part and "all")
    assert contents(target) == {odd: b"1", "a/b/c": b"2"}
    assert [each.path for each in reader.files("sim", paths="a/b")] == ["a/b", "a/b/c"]
    assert sum(via.passed.values()) < 100 * 200


def test_the_async_client_has_both(server, source, target):
    async def look():
        async with AsyncClient(server.address, token=server.token()) as client:
            await client.restore("sim", target, paths=["top"])
            return await client.files("sim", paths=["top"])

    assert [each.path for each in asyncio.run(look())] == os.listdir(target) == ["top"]


@pytest.mark.lengthy
def test_at_the_shell(server, client, tree, target):
    source = tree({"logs/loss": "0.3", "odd\x1b[2J\n": "x", os.fsdecode(b"\xff"): "y"})
    os.symlink("logs/loss", f"{source}/link")
    client.store("sim", source, pin="best")
    client.store("sim", tree({"later": "x"}))
    lines = succeeded(server.ckpt("files", "sim", "--pin", "best")).splitlines()
    assert lines[0].split() == ["MODE", "SIZE", "MODIFIED", "PATH"]
    names = [line[lines[0].index("PATH") :] for line in lines[1:5]]
    assert names == ["link -> logs/loss", "logs/", "logs/loss", r"odd\x1b[2J\n"]
    last = as_json(server.ckpt("files", "sim", "--number", "1", "--json"))[-1]
    assert (os.fsencode(last["path"]), last["size"]) == (b"\xff", 1)
    done = server.ckpt("restore", "sim", "logs/", "--to", target, last["path"], "--pin", "best")
    assert "2 files, 4 B" in succeeded(done)
    assert contents(target) == {"logs/loss": b"0.3", last["path"]: b"y"}
    assert_fails(server.ckpt("restore", "sim", "logs", "--to", target), 1, "has no logs", "later")
    assert_fails(server.ckpt("files", "none"), 3)
