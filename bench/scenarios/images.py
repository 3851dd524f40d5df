"""Process images of a large program of which little changes, beside each engine's own dump."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from .. import files
from ..contenders import Ckpt
from ..lab import Lab, settle
from ..processes import Command, Skipped, run, serving, wait_for
from ..proxy import Proxy
from ..results import Row
from ..sizes import GIB, in_words

_OURS, _OWN = "ckpt run --image", "the engine alone"
_SETTLE_SECONDS = 4.0
# It says every 0.1 s how long it has stood still at most, and until when. A file `change` has it
# change 5 %.
_PROGRAM = """
import mmap, os, sys, time
size, change = int(sys.argv[1]), sys.argv[2]
memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
def fill(start, length):
    memory.seek(start)
    for done in range(0, length, 1 << 20):
        memory.write(os.urandom(min(1 << 20, length - done)))
fill(0, size)
last = time.monotonic()
while True:
    longest = 0, 0
    for _ in range(50):
        time.sleep(0.002)
        longest, last = max(longest, ((now := time.monotonic()) - last, now)), now
    os.write(1, b"still %f %f\\n" % longest)
    if os.path.exists(change):
        fill(size // 3, size // 20)
        os.unlink(change)
        last = time.monotonic()
"""


class _Subject:
    """The program, started through `launcher`."""

    def __init__(self, lab: Lab, stack: ExitStack, launcher: Command) -> None:
        self.folder, self._size = lab.folder("subject"), lab.sizes.big_file
        self._log, self._change = self.folder / "log", self.folder / "change"
        command = [*launcher, sys.executable, "-IS", "-c", _PROGRAM, self._size, self._change]
        stack.callback(files.delete, self.folder)
        started = serving(command, self._log, lambda: bool(self.said("still ")))
        self.pid = stack.enter_context(started).pid

    def said(self, start: str) -> list[str]:
        lines = self._log.read_text().split("\n")[:-1]
        return [line.removeprefix(start) for line in lines if line.startswith(start)]

    def wait_for_more(self, start: str, count: int = 1) -> None:
        wanted = len(self.said(start)) + count
        wait_for(lambda: len(self.said(start)) >= wanted, f"{start!r} in {self._log}")

    def longest_pause(self, since: int) -> tuple[float, float]:
        """Its length, and its end by the program's clock."""
        seconds, end = max(tuple(map(float, line.split())) for line in self.said("still ")[since:])
        return seconds, end

    def _settle_until(self, moment: float) -> None:
        """Again and again, since the first time takes long, and freed memory soon goes stale."""
        until = time.monotonic() + moment - self.longest_pause(-1)[1]
        time.sleep(max(until - time.monotonic() - _SETTLE_SECONDS, 0))
        settle(self._size)
        while time.monotonic() < until - _SETTLE_SECONDS / 4:
            settle(self._size)

    def standstill(self, take_image: Callable[[], object], due: float = 0) -> tuple[float, float]:
        """An image that comes by a timer is `due` then, and must find the memory as fresh."""
        self._change.touch()
        wait_for(lambda: not self._change.exists(), "the program to change its memory")
        self.wait_for_more("still ", 2)
        before = len(self.said("still "))
        self._settle_until(due)
        take_image()
        self.wait_for_more("still ", 2)
        return self.longest_pause(before)


def _criu_alone(lab: Lab, stack: ExitStack, images: Path) -> Callable[[], tuple[float, float]]:
    subject = _Subject(lab, stack, [])
    dump = ["criu", "dump", "--tree", subject.pid, "--images-dir", images, "--leave-running"]
    return partial(subject.standstill, partial(run, dump))


def _dmtcp_alone(lab: Lab, stack: ExitStack, images: Path) -> Callable[[], tuple[float, float]]:
    # Its coordinator listens on every address, so it gets a network of its own.
    alone = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    alone += ["sh", "-c", 'ip link set lo up; "$@"; exit', "-"]
    launch = ["dmtcp_launch", "--new-coordinator", "--no-gzip", "--tmpdir", lab.folder("dmtcp")]
    subject = _Subject(lab, stack, [*alone, *launch, "--coord-port", 7779, "--ckptdir", images])

    def dump() -> None:
        run(["nsenter", "--net", "--target", subject.pid, "dmtcp_command", "--checkpoint"])
        wait_for(lambda: list(images.glob("*.dmtcp")), "DMTCP's image")

    return partial(subject.standstill, dump)


_ENGINES = {"criu": ("criu", _criu_alone), "dmtcp": ("dmtcp_launch", _dmtcp_alone)}


def images(lab: Lab) -> Iterator[Row]:
    engines = [name for name, (command, _) in _ENGINES.items() if shutil.which(command)]
    if os.geteuid() or not engines:
        raise Skipped("it needs root, and criu or dmtcp_launch on the PATH")
    lab.need_space(5 * lab.sizes.big_file)
    ckpt = Ckpt(lab)
    for engine in engines:
        title = f"An image of {in_words(lab.sizes.big_file)} with {engine}, 5 % changed"
        still = Row(f"{title}: the program stands still", "s")
        sent = Row(f"{title}: the bytes sent", "%")
        _measure_ours(lab, ckpt, engine, still, sent)
        with ExitStack() as stack:
            standstill = _ENGINES[engine][1](lab, stack, folder := lab.folder("images"))
            for _ in range(lab.rounds):
                still.add(_OWN, standstill()[0])
                for path in folder.iterdir():
                    (shutil.rmtree if path.is_dir() else os.unlink)(path)
        still.expect("against the engine's own dump", still.ratio(_OURS, _OWN), "at most", 1.3)
        sent.expect("share of the image", sent.median(_OURS), "at most", 10, "%")
        yield from (still, sent)


def _measure_ours(lab: Lab, ckpt: Ckpt, engine: str, still: Row, sent: Row) -> None:
    every = 3 + 11 * lab.sizes.big_file // GIB  # long enough for a store, and for `settle`
    with ExitStack() as stack:
        client = stack.enter_context(ckpt.client())
        proxy = stack.enter_context(Proxy(ckpt.host, ckpt.port))
        flags = ["--dir", lab.folder("work"), "--image", engine, "--every", f"{every}s", "--"]
        subject = _Subject(lab, stack, ckpt.command("run", engine, *flags, via=proxy.address))
        next_store = partial(subject.wait_for_more, "ckpt: stored checkpoint")
        next_store()
        while client.list(engine)[-1].bytes < lab.sizes.big_file:  # it was still filling
            next_store()
        _, end = subject.longest_pause(-10 * every)
        for _ in range(lab.rounds):
            before = proxy.carried
            seconds, end = subject.standstill(next_store, due=end + every)
            still.add(_OURS, seconds)
            sent.add(_OURS, 100 * (proxy.carried - before) / client.list(engine)[-1].bytes)
    ckpt.remove(engine)
