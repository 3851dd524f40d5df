"""A shared folder in service. Thousands of idle servers must leave its file system in peace."""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ....model.errors import CheckpointError, NoSpace
from ...local.ballast import Ballast
from ..backend import Backend
from ..bucket import Meters
from ..watch import WatchedBucket
from . import tidying
from .root import HUNG_SECONDS, OWN, RESERVE, Root
from .tree import TOP, Tree

T = TypeVar("T")

IDLE_PAUSE = 15.0


class WatchedFolder(WatchedBucket):
    def __init__(
        self, url: str, backend: Backend, probe: Backend, store_id: str, meters: Meters, root: Root
    ) -> None:
        super().__init__(url, backend, probe, store_id, meters)
        self._root = root
        self._probe_at = time.monotonic() + IDLE_PAUSE * random.random()

    def probe(self) -> None:
        """Only now and then, unless the folder is in use or in doubt."""
        in_doubt = self.outage or self._failures or self._root.is_slow
        if in_doubt or time.monotonic() >= self._probe_at:
            self._probe_at = time.monotonic() + IDLE_PAUSE
            super().probe()

    def _once(self, call: Callable[[], T]) -> T:
        self._probe_at = 0.0
        return super()._once(call)

    def _in_folder(self, work: Callable[[Tree], T]) -> T:
        return self._request(partial(self._root.call, HUNG_SECONDS, work))

    def takes_turn(self, chore: str, seconds: float) -> bool:
        with suppress(NoSpace):  # chores are what makes room
            return self._in_folder(partial(tidying.take_turn, chore=chore, seconds=seconds))
        return True

    def tidy(self, grace: float) -> None:
        before = self._in_folder(tidying.file_time) - grace
        folders, failure = [TOP, OWN, tidying.TURNS, *tidying.KINDS], None
        while folders:
            tidy = partial(tidying.tidy, folder=folders.pop(), before=before)
            try:
                folders += self._in_folder(tidy)
            except CheckpointError as error:  # one bad folder must not keep us from the rest
                failure = error
        # Afresh, since the server that drew on it may have died.
        self._in_folder(lambda _: Ballast(f"{self._root.path}/{RESERVE}").refill())
        if failure is not None:
            raise failure
