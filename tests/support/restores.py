"""A checkpoint to restore, and a folder that the restore must leave alone."""

import os

import pytest

from tests.support.trees import make_tree, snapshot

NEW = {"state": b"new 1", "a/deep": b"new 2", "was-file/inner": b"new 3"}
MARKER = ".ckpt-restoring"


@pytest.fixture
def outside(tmp_path):
    """A folder beside the target, which must stay as it is."""
    make_tree(folder := tmp_path / "beside/outside", {"file": "precious", "deep": "precious"})
    before = snapshot(folder.parent)
    yield folder
    assert snapshot(folder.parent) == before


@pytest.fixture
def stored(client, tree):
    source = tree(NEW)
    os.symlink("state", f"{source}/link")
    client.store("sim", source)
    return snapshot(source)
