"""Thousands of small files, on a quiet file system and on a busy one."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from .. import files
from ..contenders import Ckpt, Nginx, Rsync, RsyncThenSync
from ..lab import Lab
from ..processes import Failed, serving, timed
from ..results import Row
from ..sizes import KIB, MIB, in_words

# It writes a file and says so, and then overwrites it again and again at up to 200 MiB/s.
_NEIGHBOUR = """
import itertools, os, sys, time
file, mibs = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT), int(sys.argv[2])
data = os.urandom(1 << 20)
for _ in range(mibs):
    os.write(file, data)
print("written", flush=True)
for mib in itertools.cycle(range(mibs)):
    os.pwrite(file, data, mib << 20)
    time.sleep(0.005)
"""


def small_files(lab: Lab) -> Iterator[Row]:
    source = lab.source(8 * KIB, lab.sizes.small_files)
    what = f"{lab.sizes.small_files:,} files of 8 KiB"
    pair = [Ckpt(lab), *lab.start(RsyncThenSync)]
    lacking = dict(lab.skipped)
    others = lab.start(Rsync, Nginx)

    stores = Row(f"Store {what}", "s", skipped=lab.skipped, charted=True)
    for contender in lab.turns([*pair, *others]):
        stores.add(contender.name, contender.time_first_store(source))
    _expect_rsyncs_speed(stores)
    stores.note(f"speed against {Rsync.name}", stores.ratio(Rsync.name, Ckpt.name))
    yield stores

    title = (
        f"Store {what} beside {in_words(lab.sizes.unsynced)} that another program has not synced"
    )
    busy = Row(title, "s", skipped=lacking)
    for contender in lab.turns(pair):
        busy.add(contender.name, contender.time_first_store(source, partial(_neighbour, lab)))
    busy.note(f"speed against {RsyncThenSync.name}", busy.ratio(RsyncThenSync.name, Ckpt.name))
    busy.note("time against a quiet disk", busy.median(Ckpt.name) / stores.median(Ckpt.name))
    yield busy

    restores = Row(f"Restore {what}", "s", skipped=lacking, charted=True)
    for contender in pair:
        timed(*contender.store(source, "job"))
    for contender in lab.turns(pair):
        files.cache(contender.stored("job"))
        restores.add(contender.name, contender.time_restore(source, "job"))
    _expect_rsyncs_speed(restores)
    yield restores


def _expect_rsyncs_speed(row: Row) -> None:
    peer = RsyncThenSync.name
    row.expect(f"speed against {peer}", row.ratio(peer, Ckpt.name), "at least", 1)


@contextmanager
def _neighbour(lab: Lab) -> Iterator[None]:
    home = lab.folder("neighbour")
    command = [sys.executable, "-IS", "-c", _NEIGHBOUR, home / "data", lab.sizes.unsynced // MIB]
    log = home / "log"
    with serving(command, log, lambda: "written" in log.read_text()) as process:
        yield
        if process.poll() is not None:
            raise Failed(f"the neighbour stopped writing: {log.read_text()[-500:]}")
    files.delete(home)
