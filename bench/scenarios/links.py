"""One transfer over a link that is slow, long or broken."""

from collections.abc import Callable, Iterator
from functools import partial

from .. import files
from ..contenders import Ckpt, Rsync
from ..lab import Lab, timed_turn
from ..network import SERVER, Link
from ..processes import Command, Failed, timed
from ..proxy import Proxy
from ..results import Row
from ..sizes import in_words

_TCP = "plain TCP"


def delta(lab: Lab) -> Iterator[Row]:
    link = Link(lab)
    source = lab.source(lab.sizes.big_file)
    with link.server.entered():
        ckpt = Ckpt(lab, SERVER)
        contenders = [ckpt, *lab.start(Rsync, host=SERVER)]
        for contender in contenders:
            timed(*contender.store(source, "job"))
    title = f"Store {in_words(source.bytes)} again, 5 % changed, 1 Gbit/s"
    times = Row(title, "s", skipped=lab.skipped, charted=True)
    traffic = Row("The bytes that this puts on the link", "%")
    for order in lab.each_round(contenders):
        source.change(0.05)
        for contender in order:
            files.cache(contender.stored("job"))
            before = link.bytes_carried()
            with link.client.entered():
                times.add(contender.name, timed_turn(contender.store(source, "job"), source.bytes))
            traffic.add(contender.name, 100 * (link.bytes_carried() - before) / source.bytes)
            contender.check(source, "job")
            ckpt.wait_until_idle()
    times.expect("speed against rsync", times.ratio(Rsync.name, ckpt.name), "at least", 1.5)
    traffic.expect("share of the file", traffic.median(ckpt.name), "at most", 5.5, "%")
    yield from (times, traffic)


def resume(lab: Lab) -> Iterator[Row]:
    ckpt, source = Ckpt(lab), lab.source(lab.sizes.cut_file)
    row = Row(f"The bytes that travel when {in_words(source.bytes)} is cut at 90 %", "%")

    def cut(name: str, commands: Callable[..., list[Command]]) -> None:
        with Proxy(ckpt.host, ckpt.port, cut_after=source.bytes * 9 // 10) as proxy:
            timed(*commands(via=proxy.address))
        if not proxy.has_cut:
            raise Failed(f"the {name} ended before the cut")
        row.add(name, 100 * proxy.carried / source.bytes)

    for _ in range(lab.rounds):
        cut("store", partial(ckpt.store, source, "job"))
        ckpt.check(source, "job")
        target = lab.folder("restored")
        cut("restore", partial(ckpt.restore, source, "job", target))
        source.check_copy(target)
        files.delete(target)
        ckpt.remove("job")
    for name, samples in row.samples.items():
        row.expect(f"the worst {name}", max(samples), "at most", 105, "%")
    yield row


def latency(lab: Lab) -> Iterator[Row]:
    link = Link(lab, round_trip=0.05)
    source = lab.source(lab.sizes.big_file)
    with link.server.entered():
        ckpt = Ckpt(lab, SERVER)

    def store() -> float:
        with link.client.entered():
            return ckpt.time_first_store(source)

    turns = {ckpt.name: store, _TCP: partial(link.time_plain_tcp, source.bytes)}
    row = Row(f"Store {in_words(source.bytes)}, 50 ms round trip, 1 Gbit/s", "s", charted=True)
    for name in lab.turns(turns):
        row.add(name, turns[name]())
    row.expect("speed against plain TCP", 100 * row.ratio(_TCP, ckpt.name), "at least", 90, "%")
    yield row
