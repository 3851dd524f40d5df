"""Whole commands over loopback, beside the peers."""

from collections.abc import Iterator

from .. import files
from ..contenders import Ckpt, Contender, Fio, Minio, Nginx, Rsync
from ..contenders.base import LOOPBACK
from ..contenders.tls import self_signed
from ..lab import Lab
from ..processes import timed
from ..results import Row
from ..sizes import KIB, in_words

_PEERS = (Nginx, Rsync, Minio)


def store(lab: Lab) -> Iterator[Row]:
    source = lab.source(lab.sizes.big_file)
    contenders = [Ckpt(lab), *lab.start(Fio, *_PEERS)]
    row = _first_stores(lab, f"Store {in_words(source.bytes)}", source, contenders)
    row.expect("time against fio", row.ratio(Ckpt.name, Fio.name), "at most", 1.5)
    _expect_to_beat_peers(row, 2)
    yield row


def restore(lab: Lab) -> Iterator[Row]:
    source = lab.source(lab.sizes.big_file)
    contenders = [Ckpt(lab), *lab.start(*_PEERS)]
    for contender in contenders:
        timed(*contender.store(source, "job"))
    for state, prepare in (("cold", files.uncache), ("warm", files.cache)):
        title = f"Restore {in_words(source.bytes)}, {state}"
        row = Row(title, "s", skipped=lab.skipped, charted=True)
        for contender in lab.turns(contenders):
            prepare(contender.stored("job"))
            row.add(contender.name, contender.time_restore(source, "job"))
        _expect_to_beat_peers(row, 1.25)
        yield row


def tls(lab: Lab) -> Iterator[Row]:
    certificate = self_signed(lab.folder("tls"), LOOPBACK)
    source = lab.source(lab.sizes.big_file)
    contenders = [Ckpt(lab, tls=certificate), *lab.start(Nginx, tls=certificate)]
    row = _first_stores(lab, f"Store {in_words(source.bytes)} over TLS", source, contenders)
    row.expect("speed against nginx", row.ratio(Nginx.name, Ckpt.name), "over", 1)
    yield row


def ls(lab: Lab) -> Iterator[Row]:
    ckpt = Ckpt(lab)
    timed(*ckpt.store(lab.source(KIB), "job"))
    row = Row("ckpt ls of one job", "ms")
    for _ in range(lab.rounds):
        row.add(ckpt.name, 1000 * timed(ckpt.command("ls", "job")))
    row.expect("time", row.median(ckpt.name), "under", 200, "ms")
    yield row


def _first_stores(
    lab: Lab, title: str, source: files.Source, contenders: list[Contender | Fio]
) -> Row:
    row = Row(title, "s", skipped=lab.skipped, charted=True)
    for contender in lab.turns(contenders):
        row.add(contender.name, contender.time_first_store(source))
    return row


def _expect_to_beat_peers(row: Row, factor: float) -> None:
    ran = [peer.name for peer in _PEERS if peer.name in row.samples]
    fastest = min(ran, key=row.median, default="none ran")
    what = f"speed against the fastest peer ({fastest})"
    row.expect(what, row.ratio(fastest, Ckpt.name), "at least", factor)
    if ran:
        # The peers' times vary far more than ckpt's, and a median alone would flatter it.
        best = {name: min(samples) for name, samples in row.samples.items()}
        row.note("the same by best rounds", min(map(best.get, ran)) / best[Ckpt.name])
