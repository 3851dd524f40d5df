"""Every scenario by name, in the order in which they run."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..lab import Lab
from ..results import Row
from . import loopback, rate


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
}
