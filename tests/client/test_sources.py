"""Paths that a store refuses, because their data would not arrive whole."""

import mmap
import os
import time

import pytest

from ckptserver import CheckpointError, Invalid
from ckptserver.client.store import sources
from tests.support.servers import eventually


def test_a_link_alone_is_refused_since_its_data_would_be_left_behind(
    server, client, tree, tmp_path
):
    (tmp_path / "state").symlink_to(tree({"data": "real"}))
    with pytest.raises(Invalid, match="only the link would be stored"):
        client.store("sim", tmp_path / "state")
    assert server.ckpt("store", "sim", "/dev/stdin", input="piped").returncode == 2
    assert client.store("sim", f"{tmp_path}/state/").bytes == 4


def test_one_inode_number_on_two_devices_is_two_files(client, tree, monkeypatch):
    describe, devices = sources.describe, iter(range(2))
    monkeypatch.setattr(
        sources, "describe", lambda *where: describe(*where)._replace(inode=(next(devices), 2))
    )
    with pytest.raises(Invalid, match="would both be stored"):
        client.store("sim", [tree({"f": "1"}) + "/f", tree({"f": "2"}) + "/f"])


def test_a_file_with_more_content_than_size_is_not_stored_empty(client):
    with pytest.raises(CheckpointError, match="/proc/version changed"):
        client.store("sim", "/proc/version")


def store_with(client, path, action):
    """`action` happens once the first block has been read."""
    actions = [action]
    return client.store("sim", path, progress=lambda now: now.done and actions and actions.pop()())


@pytest.fixture
def big(tmp_path):
    (path := tmp_path / "big").write_bytes(b"a" * (3 << 20))
    # A coarse clock must have moved on, or no time could show a change.
    eventually(lambda: time.time_ns() > path.stat().st_ctime_ns + 20_000_000)
    return path


def test_a_file_rewritten_through_a_mapping_is_not_stored_torn(client, big):
    with big.open("r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    with mapping:
        mapping[:] = b"b" * len(mapping)
        with pytest.raises(CheckpointError, match="big changed"):
            store_with(client, big, lambda: mapping.write(b"c" * len(mapping)))
        assert client.store("sim", big).number == 1


def test_a_rewritten_file_whose_mtime_is_put_back_is_not_stored_torn(client, big):
    def rewrite():
        before = big.stat()
        big.write_bytes(b"b" * before.st_size)
        os.utime(big, ns=(before.st_atime_ns, before.st_mtime_ns))

    with pytest.raises(CheckpointError, match="big changed"):
        store_with(client, big, rewrite)


@pytest.mark.parametrize("action", ["rename", "link", "unlink", "chmod"])
def test_a_file_whose_content_stays_is_stored_whatever_else_happens_to_it(client, big, action):
    other = {"unlink": [], "chmod": [0o600]}.get(action, [f"{big}.other"])
    assert store_with(client, big, lambda: getattr(os, action)(big, *other)).bytes == 3 << 20


def test_a_file_that_nobody_touches_is_read_once(client, big, monkeypatch):
    monkeypatch.setattr(sources.Source, "_read_again", lambda *_: pytest.fail("read twice"))
    with big.open("ab"):
        assert client.store("sim", big).bytes == 3 << 20
