"""Each server's word on the data that it is writing or reading, which collectors then spare.

A lease only saves work from being wasted: that no commit names deleted data does not rest on it.
No clocks are compared. A lease is dead when its watcher has seen it unchanged for long enough.
"""

import time
from contextlib import suppress
from itertools import repeat

from ...model.errors import CheckpointError
from ...model.fields import dump, load, optional_seconds, required
from ...system.holds import Holds
from ...system.periodic import PeriodicTasks
from .bucket import Bucket
from .layout import SERVERS, is_id, new_id

_RENEWALS_PER_LIFE = 4


class Leases:
    def __init__(self, bucket: Bucket, lifetime: float) -> None:
        self._bucket = bucket
        self.lifetime = lifetime
        self._name = new_id()
        self._held = Holds[tuple[str, ...]]()
        self._written = False
        self._seen: dict[tuple[str, str], float] = {}

    def hold(self, *data_ids: str) -> None:
        """Those that are held together are released together."""
        self._held.hold(data_ids)

    def release(self, *data_ids: str) -> None:
        self._held.release(data_ids)

    def _own(self) -> set[str]:
        return {data_id for together in self._held.snapshot() for data_id in together}

    def keep_renewing(self, tasks: PeriodicTasks) -> None:
        tasks.start("renewing the lease", repeat(self.lifetime / _RENEWALS_PER_LIFE), self.renew)

    def renew(self) -> None:
        if self._bucket.outage is not None:
            return
        key = f"{SERVERS}/{self._name}"
        if held := list(self._own()):
            self._written = True
            fields = {"write": new_id(), "seconds": self.lifetime, "data": held}
            self._bucket.put(key, dump(fields) + b"\n")
        elif self._written:
            self._bucket.delete([key])
            self._written = False

    def all_held(self) -> set[str]:
        """What any live server holds. Deletes the dead leases."""
        held, seen = self._own(), {}
        for name, _, _ in list(self._bucket.objects(SERVERS)):
            if not is_id(name) or name == self._name:
                continue
            if (found := self._bucket.get(f"{SERVERS}/{name}")) is None:
                continue
            lifetime, data = self.lifetime, []
            with suppress(CheckpointError):
                fields = load(found.content)
                data = required(fields, "data", list)
                lifetime = optional_seconds(fields, "seconds") or lifetime
            since = seen[name, found.etag] = self._seen.get((name, found.etag), time.monotonic())
            if time.monotonic() - since > lifetime:
                self._bucket.delete([f"{SERVERS}/{name}"])
            else:
                held.update(map(str, data))
        self._seen = seen
        return held

    def distrust_silence(self) -> None:
        """After an outage, in which no server could renew."""
        self._seen = {}
