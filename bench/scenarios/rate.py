"""Tiny checkpoints, as fast as library clients can commit them."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from ..contenders import Ckpt
from ..crowd import Crowd
from ..lab import Lab, settle
from ..processes import Failed
from ..results import Row
from ..sizes import KIB

_BARE, _ONE, _MANY = "bare loop", "ckpt, 1 client", "ckpt, 32 clients"


def rate(lab: Lab) -> Iterator[Row]:
    ckpt, seconds = Ckpt(lab), lab.sizes.rate_seconds
    _store_loop(ckpt, "warm-up", 0.1)
    tasks = {
        _BARE: [partial(_bare_loop, lab.folder("bare"), seconds)],
        _ONE: [partial(_store_loop, ckpt, "alone", seconds)],
        _MANY: [partial(_store_loop, ckpt, f"job{index}", seconds) for index in range(32)],
    }
    row = Row("4 KiB checkpoints", "per second", charted=True)
    for name in lab.turns(tasks):
        ckpt.wait_until_idle()
        settle()
        with Crowd(tasks[name]) as crowd:
            began = crowd.release()
            counts, ends, checks = zip(*crowd.results(), strict=True)
        row.add(name, sum(counts) / (max(ends) - began))
        for path, expected in checks:
            if path.read_bytes() != expected:
                raise Failed(f"{path} is not what was stored last")
    row.expect("1 client against the bare loop", row.ratio(_ONE, _BARE), "at least", 0.2)
    row.expect("32 clients against the bare loop", row.ratio(_MANY, _BARE), "at least", 0.33)
    yield row


def _repeat(save: Callable[[bytes], None], seconds: float) -> tuple[int, float, bytes]:
    count, until = 0, time.monotonic() + seconds
    while True:
        save(state := os.urandom(16) * (4 * KIB // 16))
        count += 1
        if (now := time.monotonic()) >= until:
            return count, now, state


def _store_loop(ckpt: Ckpt, job: str, seconds: float) -> tuple:
    def save(state: bytes) -> None:
        with client.upload(job) as upload, upload.open("state") as file:
            file.write(state)

    with ckpt.client() as client:
        count, ended, last = _repeat(save, seconds)
    return count, ended, (ckpt.stored(job) / "state", last)


def _bare_loop(folder: Path, seconds: float) -> tuple:
    def save(state: bytes) -> None:
        file = os.open("new", os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=parent)
        os.write(file, state)
        os.fsync(file)
        os.close(file)
        os.rename("new", "state", src_dir_fd=parent, dst_dir_fd=parent)
        os.fsync(parent)

    parent = os.open(folder, os.O_RDONLY)
    count, ended, last = _repeat(save, seconds)
    os.close(parent)
    return count, ended, (folder / "state", last)
