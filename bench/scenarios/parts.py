"""One checkpoint of many ranks: through more servers, and in more parts."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from ckptserver import Client

from .. import files
from ..contenders import Ckpt
from ..crowd import Crowd
from ..files import Source
from ..lab import Lab, settle
from ..network import Star
from ..processes import Failed
from ..results import Row
from ..sizes import KIB, in_words

_RANKS, _SERVERS, _MBITS = 16, 4, 80
_WORKERS = 8
_DAEMON_MIB = 250
# Two measurements of the same work differ by a few percent, which is no growth.
_NO_GROWTH = 1.1
_SMALL_ROUNDS = 3
_VERBS = ("Store", "Restore")


def _fleet(lab: Lab) -> dict[str, object]:
    """The options of a server whose bucket is a folder, which it reaches over no link."""
    flags = ("--remote", f"file://{lab.folder('bucket')}")
    return {"flags": flags, "key_file": lab.folder("key") / "key"}


def _together(tasks: list[Callable[[], object]]) -> tuple[float, list]:
    """The seconds until the last has finished, and their results."""
    settle()
    with Crowd(tasks) as crowd:
        began = crowd.release()
        results = crowd.results()
        return time.monotonic() - began, results


def _check_committed(numbers: list[int | None]) -> None:
    if set(numbers) - {None} != {1}:
        raise Failed("the parts did not become a checkpoint")


def _memory(title: str, servers: dict[str, Ckpt]) -> Row:
    row = Row(f"Peak resident memory: {title}", "MiB")
    for name, server in servers.items():
        row.add(name, server.peak_mib())
    row.expect("the largest", max(map(row.median, servers)), "under", _DAEMON_MIB, "MiB")
    return row


def spread(lab: Lab) -> Iterator[Row]:
    star, options, fleet = Star(lab, _SERVERS, _MBITS), _fleet(lab), []
    for address, host in star.servers.items():
        with host.entered():
            fleet.append(Ckpt(lab, address, **options))
    sources = [lab.source(lab.sizes.part_file) for _ in range(_RANKS)]
    lists = {
        "1 server": fleet[0].address,
        f"{_SERVERS} servers": ",".join(s.address for s in fleet),
    }
    work = f"{_RANKS} parts of {in_words(lab.sizes.part_file)}, {_MBITS} Mbit/s to each server"
    stores, restores = (Row(f"{verb} {work}", "s") for verb in _VERBS)
    for turn, name in enumerate(lab.turns(lists)):
        job, targets = f"job{turn}", [lab.folder("restored") for _ in sources]
        clients = [fleet[0].client(via=lists[name]) for _ in sources]
        ranks = [(client, job, (rank, _RANKS)) for rank, client in enumerate(clients)]
        with star.client.entered():
            seconds, numbers = _together(
                [partial(_store, *rank, each) for rank, each in zip(ranks, sources, strict=True)]
            )
            stores.add(name, seconds)
            _check_committed(numbers)
            seconds, _ = _together(
                [partial(_restore, *rank, each) for rank, each in zip(ranks, targets, strict=True)]
            )
            restores.add(name, seconds)
        for source, target in zip(sources, targets, strict=True):
            source.check_copy(target)
        files.delete(*targets)
    for row in (stores, restores):
        row.expect("speed against one server", row.ratio(*lists), "at least", 3.5)
    yield from (stores, restores)
    yield _memory("those servers", {f"server {i + 1}": each for i, each in enumerate(fleet)})


def _store(client: Client, job: str, part: tuple[int, int], source: Source) -> int | None:
    return client.store(job, f"{source.folder}/.", part=part, label="step").number


def _restore(client: Client, job: str, part: tuple[int, int], target: Path) -> None:
    client.restore(job, target, part=part)


def many(lab: Lab) -> Iterator[Row]:
    few, most, noise = lab.sizes.many_parts // 16, lab.sizes.many_parts, os.urandom(KIB)
    servers = {"a spool": Ckpt(lab), "a shared folder": Ckpt(lab, **_fleet(lab))}
    counts = [few] * (_SMALL_ROUNDS // 2) + [most] + [few] * (_SMALL_ROUNDS - _SMALL_ROUNDS // 2)
    for where, server in servers.items():
        rows = [Row(f"{verb} one part of 1 KiB on {where}", "ms") for verb in ("Store", "Read")]
        for turn, count in enumerate(counts * lab.rounds):
            for row, work in zip(rows, (_store_each, _read_each), strict=True):
                shares = [range(first, count, _WORKERS) for first in range(_WORKERS)]
                seconds, _ = _together(
                    [partial(work, server, f"job{turn}", each, count, noise) for each in shares]
                )
                row.add(f"of {count:,}", 1000 * seconds / count)
        for row in rows:
            growth = row.ratio(f"of {most:,}", f"of {few:,}")
            row.expect("growth of the time", growth, "at most", _NO_GROWTH)
        yield from rows
    yield _memory(f"{most:,} parts", {f"daemon on {where}": s for where, s in servers.items()})


def _store_each(server: Ckpt, job: str, ranks: range, count: int, noise: bytes) -> None:
    for rank in ranks:
        with (
            server.client() as client,
            client.upload(job, part=(rank, count), label="step") as upload,
            upload.open("shard") as file,
        ):
            file.write(b"%d" % rank + noise)


def _read_each(server: Ckpt, job: str, ranks: range, count: int, noise: bytes) -> None:
    for rank in ranks:
        with server.client() as client, client.checkpoint(job, part=(rank, count)) as saved:
            if saved.open("shard").read() != b"%d" % rank + noise:
                raise Failed(f"part {rank} differs from what was stored")
