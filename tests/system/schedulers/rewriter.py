"""A job whose every step reads a file and rewrites it in place, so that no step may be repeated.

usage: rewriter.py commit|watch|exit|plain
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import ckptserver

STEPS = 8
PIECE = 1 << 19
how = sys.argv[1]
data, counter = Path("data"), Path("step")


def count(step):
    Path("step.new").write_text(str(step))
    os.rename("step.new", counter)


def rewrite():
    with data.open("r+b", buffering=0) as file:
        seed = hashlib.sha256(file.read()).digest()
        file.seek(0)
        for piece in range(3):
            file.write(hashlib.shake_128(seed + bytes([piece])).digest(PIECE))
            time.sleep(0.005)
    with open("trace", "a") as trace:
        print(seed.hex(), file=trace)


if not counter.exists():
    data.write_bytes(b"input")
    count(0)
if how != "plain" and counter.read_text() == "0":
    ckptserver.commit()
for step in range(int(counter.read_text()) + 1, STEPS + 1):
    rewrite()
    Path(f"frame{step}").touch(exist_ok=False)
    count(step)
    if how == "commit":
        ckptserver.commit()
    elif how == "exit":
        sys.exit(85)
    elif how == "watch":
        time.sleep(0.05 * (step % 2))  # so that some rewrites race with the store
rewrite()
