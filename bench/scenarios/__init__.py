"""Every scenario by name, in the order in which they run."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..lab import Lab
from ..results import Row
from . import (
    images,
    links,
    loopback,
    parts,
    pytorch,
    rate,
    remote,
    scale,
    small_files,
    storm,
    streams,
    training,
)


class Scenario(NamedTuple):
    measure: Callable[[Lab], Iterator[Row]]
    rounds: int


# A scenario with one round gives its smaller load three.
SCENARIOS = {
    "store": Scenario(loopback.store, 5),
    "restore": Scenario(loopback.restore, 3),
    "tls": Scenario(loopback.tls, 3),
    "small-files": Scenario(small_files.small_files, 5),
    "streams": Scenario(streams.streams, 3),
    "ls": Scenario(loopback.ls, 15),
    "rate": Scenario(rate.rate, 3),
    "delta": Scenario(links.delta, 3),
    "resume": Scenario(links.resume, 3),
    "latency": Scenario(links.latency, 3),
    "storm": Scenario(storm.storm, 3),
    "trickle": Scenario(storm.trickle, 3),
    "remote": Scenario(remote.store, 3),
    "parts": Scenario(parts.spread, 3),
    "scale-parts": Scenario(parts.many, 1),
    "images": Scenario(images.images, 3),
    "scale-bytes": Scenario(scale.many_bytes, 1),
    "scale-files": Scenario(scale.many_files, 1),
    "scale-jobs": Scenario(scale.many_jobs, 7),
    # Last, so that no other scenario forks its clients from a process that has loaded PyTorch.
    "torch": Scenario(pytorch.save, 3),
    "training": Scenario(training.training, 3),
}
