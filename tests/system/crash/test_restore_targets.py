"""Targets that only root can set up: other users' files, and mount points."""

import os

import pytest

from tests.support.crash.volumes import run
from tests.support.restores import MARKER
from tests.support.trees import make_tree, snapshot


@pytest.mark.slow
def test_a_stranger_s_marker_in_a_folder_like_tmp_stops_no_store(client, target):
    make_tree(target, {"job/state": "x", f"{MARKER}/any": "/\0"})
    target.chmod(0o1777)
    os.chown(target / MARKER, 12345, 12345)
    assert client.store("sim", target / "job").files == 1


@pytest.mark.slow
def test_a_restore_fills_a_mount_point_and_exact_spares_a_stray_one(
    client, stored, stack, target, outside
):
    make_tree(target, {"stray/file": "x"})
    for point, source in (("a", ["-t", "tmpfs", "tmpfs"]), ("stray/data", ["--bind", outside])):
        (target / point).mkdir()
        run("mount", *source, target / point)
        stack.callback(run, "umount", target / point)
    client.restore("sim", target, exact=True)
    found = snapshot(target)
    assert {path: found[path] for path in stored} == stored
    left = [b"stray", b"stray/data", b"stray/data/deep", b"stray/data/file"]
    assert sorted(found.keys() - stored.keys()) == left
