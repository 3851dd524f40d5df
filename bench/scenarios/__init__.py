"""Every scenario by name, in the order in which they run."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..lab import Lab
from ..results import Row
from . import images, links, loopback, parts, pytorch, rate, remote, scale, storm, training


class Scenario(NamedTuple):
    measure: Callable[[Lab], Iterator[Row]]
    rounds: int


SCENARIOS = {
    "store": Scenario(loopback.store, 5),
    "restore": Scenario(loopback.restore, 3),
    "tls": Scenario(loopback.tls, 3),
    "small-files": Scenario(loopback.small_files, 3),
    "ls": Scenario(loopback.ls, 15),
    "rate": Scenario(rate.rate, 3),
    "delta": Scenario(links.delta, 3),
    "resume": Scenario(links.resume, 3),
    "latency": Scenario(links.latency, 2),
    "storm": Scenario(storm.storm, 2),
    "trickle": Scenario(storm.trickle, 1),
    "remote": Scenario(remote.store, 3),
    "parts": Scenario(parts.spread, 2),
    "scale-parts": Scenario(parts.many, 1),
    "images": Scenario(images.images, 3),
    "scale-bytes": Scenario(scale.many_bytes, 1),
    "scale-files": Scenario(scale.many_files, 1),
    "scale-jobs": Scenario(scale.many_jobs, 11),
    # Last, so that no other scenario forks its clients from a process that has loaded PyTorch.
    "torch": Scenario(pytorch.save, 3),
    "training": Scenario(training.training, 7),
}
