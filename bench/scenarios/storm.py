"""A whole cluster's jobs evicted at once, behind one link."""

import http.client
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from ..contenders import Ckpt, Contender, Nginx
from ..crowd import Crowd
from ..files import Source
from ..lab import Lab, settle
from ..network import SERVER, Link
from ..processes import Failed, timed, wait_for
from ..proxy import Proxy
from ..results import Row
from ..sizes import KIB, MIB, in_words

_TRICKLERS, _TRICKLE_RATE = 8, 100_000
_PROBE_PAUSE = 1.0
_SCRAPE, _LS = "scrape", "ckpt ls"


class _Cluster:
    def __init__(self, lab: Lab) -> None:
        self.link = Link(lab)
        jobs, size = lab.sizes.storm_jobs, lab.sizes.storm_file
        self.title = f"{jobs} jobs of {in_words(size)} at once, 1 Gbit/s"
        self._sources = {f"job{index}": lab.source(size) for index in range(jobs)}
        self._bytes = jobs * size
        sample = min(self._bytes, 256 * MIB)
        self._link_rate = sample / self.link.time_plain_tcp(sample)
        with self.link.server.entered():
            self.ckpt = Ckpt(lab, SERVER)
            # This also loads all that a store needs before the clients are forked.
            with self.ckpt.client() as client:
                client.store("bystander", lab.source(KIB).folder)

    def evict(
        self,
        contender: Contender,
        meanwhile: Callable[[], None] = lambda: None,
        beside: Callable[[], AbstractContextManager] = nullcontext,
    ) -> tuple[float, float]:
        """The percentage of the link that was used, and of the jobs safe at half time."""
        save = _save_to_ckpt if contender is self.ckpt else _save_to_nginx
        tasks = [partial(save, contender, job, source) for job, source in self._sources.items()]
        with self.link.client.entered(), Crowd(tasks) as crowd, self.link.server.entered():
            settle(self._bytes)
            with beside():
                began = crowd.release()
                time.sleep(_PROBE_PAUSE / 10)
                while crowd.finished() < len(tasks):
                    meanwhile()
                    time.sleep(_PROBE_PAUSE)
                took = [ended - began for ended in crowd.results()]
        for job, source in self._sources.items():
            contender.check(source, job)
        with self.link.server.entered():
            contender.remove(*self._sources)
        used = self._bytes / max(took) / self._link_rate
        safe = sum(seconds <= max(took) / 2 for seconds in took) / len(took)
        return 100 * used, 100 * safe

    def probe(self, row: Row, state: str) -> None:
        began = time.perf_counter()
        self.ckpt.scrape()
        row.add(f"{_SCRAPE}, {state}", 1000 * (time.perf_counter() - began))
        row.add(f"{_LS}, {state}", 1000 * timed(self.ckpt.command("ls", "bystander")))


def _save_to_ckpt(ckpt: Ckpt, job: str, source: Source) -> float:
    with ckpt.client() as client:
        client.store(job, source.first_file)
        return time.monotonic()


def _save_to_nginx(nginx: Nginx, job: str, source: Source) -> float:
    connection = http.client.HTTPConnection(nginx.host, nginx.port)
    connection.putrequest("PUT", f"/{job}/{source.first_file.name}")
    connection.putheader("Content-Length", source.bytes)
    connection.endheaders()
    with source.first_file.open("rb") as file:
        connection.sock.sendfile(file)
    if (status := connection.getresponse().status) != http.HTTPStatus.CREATED:
        raise Failed(f"nginx answered {status}")
    for path in (nginx.stored(job) / source.first_file.name, nginx.stored(job), nginx.data):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    return time.monotonic()


def storm(lab: Lab) -> Iterator[Row]:
    cluster = _Cluster(lab)
    used = Row(cluster.title, "% of the link", skipped=lab.skipped, charted=True)
    safe = Row("Of those jobs, safe at half time", "%", skipped=lab.skipped, charted=True)
    answers = Row("Answers during that storm, not over the link", "ms")
    with cluster.link.server.entered():
        contenders = [cluster.ckpt, *lab.start(Nginx, host=SERVER)]
        for _ in range(10):
            time.sleep(_PROBE_PAUSE / 10)
            cluster.probe(answers, "idle")
    probes = {cluster.ckpt: [partial(cluster.probe, answers, "storm")]}
    for contender in lab.turns(contenders):
        shares = cluster.evict(contender, *probes.get(contender, []))
        for row, share in zip((used, safe), shares, strict=True):
            row.add(contender.name, share)
    used.expect("link used", used.median(Ckpt.name), "at least", 95, "%")
    safe.expect("jobs safe", safe.median(Ckpt.name), "at least", 45, "%")
    for name in (_SCRAPE, _LS):
        slowing = answers.ratio(f"{name}, storm", f"{name}, idle")
        answers.expect(f"{name} against idle", slowing, "at most", 10)
    yield from (used, safe, answers)


def trickle(lab: Lab) -> Iterator[Row]:
    cluster = _Cluster(lab)
    row = Row(f"{cluster.title}, while {_TRICKLERS} senders trickle", "% of the link")
    source = lab.source(64 * MIB)
    for _ in range(lab.rounds):
        used, _ = cluster.evict(cluster.ckpt, beside=partial(_trickling, cluster, source))
        row.add(Ckpt.name, used)
    row.expect("link used", row.median(Ckpt.name), "at least", 85, "%")
    yield row


@contextmanager
def _trickling(cluster: _Cluster, source: Source) -> Iterator[None]:
    """The slow senders get in first, and are still sending at the end."""
    ckpt, link = cluster.ckpt, cluster.link

    def send(job: str) -> None:
        with Proxy(ckpt.host, ckpt.port, rate=_TRICKLE_RATE) as proxy:
            ckpt.client(via=proxy.address).store(job, source.first_file)

    def wait_for_transfers(count: int) -> None:
        with link.server.entered():
            wait_for(lambda: ckpt.transfers() == count, f"{count} slow transfers", 30)

    tasks = [partial(send, f"slow{index}") for index in range(_TRICKLERS)]
    with link.client.entered(), Crowd(tasks) as senders:
        senders.release()
        wait_for_transfers(_TRICKLERS)
        yield
        if senders.finished():
            raise Failed("a slow sender stopped during the storm")
    wait_for_transfers(0)
