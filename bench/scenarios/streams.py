"""Several large stores at once, which one core of the daemon must not limit."""

import os
import time
from collections.abc import Iterator
from functools import partial

from ..contenders import Ckpt
from ..crowd import Crowd
from ..files import Source
from ..lab import Lab, settle
from ..processes import timed
from ..results import Row
from ..sizes import MIB, in_words
from ..threads import busiest_share

_JUDGED, _MOST = 4, 8


def streams(lab: Lab) -> Iterator[Row]:
    counts = [1, _JUDGED, _MOST] if len(os.sched_getaffinity(0)) >= _MOST else [1, _JUDGED]
    names = {count: f"{count} at once" for count in counts}
    lab.need_space((max(counts) + 1) * lab.sizes.big_file)
    ckpt, source = Ckpt(lab, flags=("--max-stores", str(_MOST))), lab.source(lab.sizes.big_file)
    title = f"Stores of {in_words(source.bytes)}"
    shares = Row(f"{title}: the busiest thread's share of the daemon's CPU", "%")
    speeds = Row(f"{title}: their total speed", "MiB/s")
    for count in lab.turns(counts):
        share, seconds = _store_together(ckpt, source, [f"job{index}" for index in range(count)])
        shares.add(names[count], share)
        speeds.add(names[count], count * source.bytes / MIB / seconds)
    shares.expect(names[_JUDGED], shares.median(names[_JUDGED]), "at most", 40, "%")
    for count in counts[1:]:
        speeds.note(f"{count} against one", speeds.ratio(names[count], names[1]))
    yield from (shares, speeds)


def _store_together(ckpt: Ckpt, source: Source, jobs: list[str]) -> tuple[float, float]:
    with Crowd(partial(timed, *ckpt.store(source, job)) for job in jobs) as crowd:
        settle(source.bytes)
        began = crowd.release()
        share = busiest_share(ckpt.pid, lambda: crowd.finished() == len(jobs))
        seconds = time.monotonic() - began
        crowd.results()
    for job in jobs:
        ckpt.check(source, job)
    ckpt.remove(*jobs)
    return share, seconds
