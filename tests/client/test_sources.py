"""Paths that a store refuses, because their data would not arrive whole."""

import pytest

from ckptserver import CheckpointError, Invalid
from ckptserver.client.store import sources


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
