"""A program that saves into a new folder each time, and deletes the old one, as Trainer does."""

import sys

import pytest

from tests.support.trees import MIB

pytestmark = pytest.mark.slow

PROGRAM = """
import os, random, shutil, sys, time
import ckptserver

way, model = sys.argv[1], bytearray(random.Random(0).randbytes(8 << 20))
for number in (1, 2, 3):
    model[number << 20] ^= 1
    os.mkdir("tmp")
    with open("tmp/model", "wb") as file:
        file.write(model)
    os.rename("tmp", f"checkpoint-{number}00")
    if way == "commit, then delete":
        ckptserver.commit()
    shutil.rmtree(f"checkpoint-{number - 1}00", ignore_errors=True)
    if way == "delete, then commit":
        ckptserver.commit()
    while ckptserver.Client().jobs()[0].newest != number:
        time.sleep(0.05)
"""


@pytest.mark.parametrize("way", ["commit, then delete", "delete, then commit", "watch"])
def test_only_the_changed_block_of_each_save_travels(server, tmp_path, way):
    flags = ["--watch", "checkpoint-*"] if way == "watch" else []
    command = [sys.executable, "-c", PROGRAM, way]
    done = server.ckpt("run", "train", "--dir", tmp_path / "work", *flags, "--", *command)
    assert done.returncode == 0, done.stderr
    first, second, third, *end = (each["bytes"] for each in server.transfers(3))
    assert (first, second, third, sum(end)) == (8 * MIB, MIB, MIB, 0)
