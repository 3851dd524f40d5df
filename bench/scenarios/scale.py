"""Ten times the work: bytes, files and jobs."""

import json
import os
import time
from collections.abc import Iterator, Sequence

from .. import files
from ..contenders import Ckpt, Fio
from ..contenders.ckpt import OWNER
from ..files import Source
from ..lab import Lab, settle, timed_turn
from ..processes import Command, Failed, need, run, timed
from ..results import Row
from ..sizes import KIB, in_words

_DAEMON_MIB = 250
# Two medians of the same work differ by a few percent, which is no growth.
_NO_GROWTH = 1.1
_SMALL_ROUNDS = 3
_VERBS = ("Store", "Restore")


def many_bytes(lab: Lab) -> Iterator[Row]:
    size = lab.sizes.big_file
    lab.need_space(30 * size)
    loads = {in_words(times * size): (times * size, 1) for times in (1, 10)}
    # A disk may itself slow down in a long write.
    *times, memory = _tenfold(lab, "one file", loads, lab.start(Fio))
    for name, samples in memory.samples.items():
        memory.expect(name, max(samples), "under", 100, "MiB")
    yield from (*times, memory)


def many_files(lab: Lab) -> Iterator[Row]:
    most = lab.sizes.many_files
    loads = {f"{count:,} files": (KIB, count) for count in (most // 10, most)}
    *times, memory = _tenfold(lab, "files of 1 KiB", loads)
    peak = max(memory.samples[f"daemon, {most:,} files"])
    memory.expect("daemon", peak, "under", _DAEMON_MIB, "MiB")
    yield from (*times, memory)


def _tenfold(
    lab: Lab, what: str, loads: dict[str, tuple[int, int]], disks: Sequence[Fio] = ()
) -> list[Row]:
    need("time")
    stores, restores = (Row(f"{verb} ten times as much: {what}", "s") for verb in _VERBS)
    memory = Row(f"Peak resident memory: {what}", "MiB")
    small, large = loads
    for name, rounds in ((small, max(lab.rounds, _SMALL_ROUNDS)), (large, lab.rounds)):
        ckpt, source = Ckpt(lab), lab.source(*loads[name])
        for _ in range(rounds):
            seconds, store_mib = _watch(ckpt.store(source, "job"), source, lab)
            stores.add(name, seconds)
            target = lab.folder("restored")
            seconds, restore_mib = _watch(ckpt.restore(source, "job", target), source, lab)
            restores.add(name, seconds)
            memory.add(f"client, {name}", max(store_mib, restore_mib))
            source.check_copy(target)
            files.delete(target)
            ckpt.remove("job")
            for disk in disks:
                stores.add(f"{disk.name}, {name}", disk.time_first_store(source))
        memory.add(f"daemon, {name}", ckpt.peak_mib())
        ckpt.stop()
        files.delete(source.folder)
    for row in (stores, restores):
        row.expect("growth of the time", row.ratio(large, small), "at most", 10)
    for name in (disk.name for disk in disks):
        stores.note(f"the same for {name}", stores.ratio(f"{name}, {large}", f"{name}, {small}"))
    return [stores, restores, memory]


def _watch(commands: list[Command], source: Source, lab: Lab) -> tuple[float, float]:
    """Seconds and peak MiB. A direct child would report this process's peak as its own."""
    (command,) = commands
    report = lab.root / "peak"
    seconds = timed_turn([["time", "--format=%M", f"--output={report}", *command]], source.bytes)
    return seconds, int(report.read_text()) / 1024


def many_jobs(lab: Lab) -> Iterator[Row]:
    most, source = lab.sizes.many_jobs, lab.source(KIB)
    spools = {f"{count:,} jobs": _spool_of(lab, source, count) for count in (most // 100, most)}
    few, many = spools
    start_up = Row("The daemon's start-up, by the size of the spool", "ms")
    listing = Row("ckpt ls of one job, by the size of the spool", "ms")
    settle()
    for name in lab.turns(spools):
        ckpt, began = spools[name], time.perf_counter()
        ckpt.start()
        with ckpt.client() as client:
            client.list("job0")
        start_up.add(name, 1000 * (time.perf_counter() - began))
        for _ in range(3):
            listing.add(name, 1000 * timed(ckpt.command("ls", "job1")))
        ckpt.stop()
    for row in (start_up, listing):
        row.expect("growth of the time", row.ratio(many, few), "at most", _NO_GROWTH)
    yield from (start_up, listing)

    ckpt = spools[many]
    ckpt.start()
    if (listed := len(json.loads(run(ckpt.command("ls", "--json"))))) != most:
        raise Failed(f"the daemon lists {listed} jobs of {most}")
    ckpt.time_restore(source, f"job{most - 1}")
    memory = Row(f"Peak resident memory: listing all {many}", "MiB")
    memory.add("daemon", ckpt.peak_mib())
    memory.expect("daemon", ckpt.peak_mib(), "under", _DAEMON_MIB, "MiB")
    yield memory


def _spool_of(lab: Lab, source: Source, count: int) -> Ckpt:
    """A stopped daemon. One job is stored, and copied under new names, which is far quicker."""
    ckpt = Ckpt(lab)
    timed(*ckpt.store(source, "job0"))
    ckpt.stop()
    model = ckpt.job_folder("job0")
    paths = sorted(model.rglob("*"))
    contents = {str(p.relative_to(model)): None if p.is_dir() else p.read_bytes() for p in paths}
    for job in (f"job{index}" for index in range(1, count)):
        os.mkdir(folder := ckpt.job_folder(job))
        for name, content in contents.items():
            if content is None:
                os.mkdir(f"{folder}/{name}")
                continue
            with open(f"{folder}/{name}", "wb", buffering=0) as file:
                names_job = name.endswith(("job.json", "manifest.jsonl"))
                file.write(_renamed(content, job) if names_job else content)
    return ckpt


def _renamed(content: bytes, job: str) -> bytes:
    # A private module, which another installed source may lack.
    from ckptserver.model.summary import checksummed, load_checksummed

    entries = b"".join(content.splitlines(keepends=True)[:-2])
    return entries + checksummed(load_checksummed(content) | {"job": f"{OWNER}/{job}"})
