"""Real files of real size, through the real commands."""

import os
import shutil
import sysconfig

import pytest

from tests.support.commands import as_json
from tests.support.trees import MIB, noise, snapshot

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def round_trip(server, source, target):
    stored = as_json(server.ckpt("store", "sim", source, "--json", timeout=400))
    restored = as_json(server.ckpt("restore", "sim", "--to", target, "--json", timeout=400))
    assert snapshot(target) == snapshot(source)
    return stored, restored


def test_the_standard_library_comes_back(spawn, target, tmp_path):
    source = tmp_path / "stdlib"
    # A copy, since any Python that runs meanwhile may write bytecode into the original.
    leave_out = shutil.ignore_patterns("site-packages", "dist-packages")
    shutil.copytree(sysconfig.get_path("stdlib"), source, symlinks=True, ignore=leave_out)
    stored, restored = round_trip(spawn(), f"{source}/.", target)
    count = sum(path.is_symlink() or not path.is_dir() for path in source.rglob("*"))
    assert stored["files"] == restored["files"] == count > 500


def test_a_file_of_over_a_gigabyte_comes_back(spawn, target, tree):
    size, source, block = 1_136_918_528, tree({}), noise(MIB - 7)
    with open(os.path.join(source, "image"), "wb") as file:
        while file.tell() < size:  # the odd length makes every block of the store different
            file.write(block[: size - file.tell()])
    stored, restored = round_trip(server := spawn(), source, target)
    assert stored["bytes"] == stored["bytes_transferred"] == restored["bytes_transferred"] == size
    logged = [(each["kind"], each["bytes"]) for each in server.transfers(2)]
    assert logged == [("R S", size), ("S S", size)]
