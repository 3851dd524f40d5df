"""What one file system object sees of a server. Once looked at, `latest` and pins stand still."""

import weakref
from collections import deque
from contextlib import suppress

from ...client.operations import Operations, restore_request
from ...client.restore.ranges import RangeReader
from ...client.results import CheckpointInfo, JobInfo
from ...protocol import requests
from .hold import Hold, Pruned
from .tree import Tree

LATEST = "latest"
# A walk over many jobs must not hold a connection for each.
_MOST_LINGERING = 4

Choices = dict[tuple[str, str], CheckpointInfo]
"""The checkpoint that a job and a name such as `latest` have been taken to mean."""


class Snapshot:
    def __init__(self, ops: Operations, info: CheckpointInfo) -> None:
        self.info = info
        request = restore_request(info.job, info.number, part=0 if info.parts else None)
        self.hold = Hold(ops, request.replace(browse=True))
        self._trees: dict[int | None, Tree] = {}

    def tree(self, part: int | None) -> Tree:
        """With no `part`, of all parts together."""
        if part not in self._trees:
            every: list[int | None] = [*range(self.info.parts or 0)] or [None]
            with self.hold.reader() as reader:
                parts = [
                    (each, reader.entries(each)) for each in (every if part is None else [part])
                ]
            self._trees[part] = Tree(parts, int((self.info.time or 0) * 1e9))
        return self._trees[part]


class View:
    """Its methods raise NotFound only where the server has said so."""

    def __init__(self, ops: Operations) -> None:
        self._ops = ops
        self.choices: Choices = {}
        self._snapshots: dict[tuple[str, int], Snapshot] = {}
        self._recent: deque[Snapshot] = deque()
        self._holds: weakref.WeakSet[Hold] = weakref.WeakSet()
        self._jobs: list[str] = []

    def jobs(self, afresh: bool) -> list[str]:
        if afresh:
            self._jobs = [each.job for each in self._ops.results(JobInfo, requests.Jobs())]
        return self._jobs

    def names(self, job: str) -> dict[str, CheckpointInfo]:
        """Every name of a checkpoint that can be read."""
        good = [each for each in self._ops.list(job) if each.state == "good"]
        names = {name: each for each in good for name in (str(each.number), *each.pins)}
        names |= {LATEST: good[-1]} if good else {}
        return {name: self.choices.get((job, name), each) for name, each in names.items()}

    def snapshot(self, job: str, name: str) -> Snapshot:
        while (job, name) not in self.choices:
            info = self._choose(job, name)
            with suppress(Pruned), self._snapshot(info).hold.reader():  # or there is a newer one
                self.choices.setdefault((job, name), info)
        return self._snapshot(self.choices[job, name])

    def _choose(self, job: str, name: str) -> CheckpointInfo:
        number = int(name) if name.isascii() and name.isdigit() else None
        newer: list[CheckpointInfo] = []
        for each in reversed(self._ops.list(job)):
            if each.number == number or (each.state == "good" and name in (LATEST, *each.pins)):
                for skipped in newer[:1] if name == LATEST else ():
                    self._ops.warn(
                        f"checkpoint {skipped.number} of {each.job} is {skipped.state}, "
                        f"so {LATEST} is checkpoint {each.number}"
                    )
                return each
            newer.append(each)
        # Only the server can tell whether there is none, or one that is lost.
        pin = None if number is not None or name == LATEST else name
        request = restore_request(job, number, pin=pin).replace(browse=True)
        with RangeReader(self._ops.opener(request, self._ops.policy())) as new:
            return new.info

    def _snapshot(self, info: CheckpointInfo) -> Snapshot:
        if (snapshot := self._snapshots.get(key := (info.job, info.number))) is None:
            snapshot = self._snapshots.setdefault(key, Snapshot(self._ops, info))
            self._holds.add(snapshot.hold)
        if snapshot not in [*self._recent]:
            self._recent.append(snapshot)
            if len(self._recent) > _MOST_LINGERING:
                self._recent.popleft().hold.release()
        return snapshot

    def forget(self) -> None:
        """Open files stay with their checkpoints."""
        snapshots, self._snapshots, self.choices, self._jobs = self._snapshots, {}, {}, []
        for snapshot in snapshots.values():
            snapshot.hold.release()

    def close(self) -> None:
        for hold in [*self._holds]:
            hold.release(force=True)
        self._ops.close()
