"""Shared folders as engines: a plain one, and CephFS through two clients of its own."""

import os
import subprocess
from pathlib import Path

from ckptserver.config.folder_url import folder_url
from ckptserver.storage.bucket.objects.root import Root
from ckptserver.storage.bucket.objects.start import prepare

from .ceph import Cluster
from .engine import Engine


class _Mounted(Engine):
    """The servers take turns among its mount points."""

    points: list[Path]

    def url(self, prefix: str, server: int = 0) -> str:
        if not (place := self.points[server % len(self.points)] / prefix).exists():
            place.mkdir(parents=True)
            prepare(Root(str(place)), create=True)
        return folder_url(str(place))


class PlainFolder(_Mounted):
    """While it is stopped, an empty folder is in its place."""

    def __init__(self, folder: Path) -> None:
        self.points, self._away = [folder / "shared"], folder / "away"
        self._away.mkdir(parents=True)

    def start(self) -> None:
        self._away.rename(self.points[0])

    def stop(self) -> None:
        self.points[0].rename(self._away)
        self.points[0].mkdir()


class CephFS(_Mounted):
    """Each `ceph-fuse` has its own caches, as a host would. `stop` unmounts both."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.points = [cluster.folder / name for name in ("mount-a", "mount-b")]
        self.clients: list[subprocess.Popen] = []

    def __enter__(self):
        for pool in ("meta", "data"):
            self.cluster.run("ceph", "osd", "pool", "create", pool, 1)
        self.cluster.run("ceph", "fs", "new", "fs", "meta", "data")
        # With the usual tick, a call can stall for seconds.
        quick = "--mds-tick-interval", 0.05
        self.cluster.spawn("ceph-mds", "--id", "a", "--mds-data", self.cluster.folder, *quick)
        self.cluster.wait_for(lambda: "up:active" in self.cluster.run("ceph", "mds", "stat"))
        return super().__enter__()

    def start(self) -> None:
        for point in self.points:
            point.mkdir(exist_ok=True)
            self.clients.append(self.cluster.spawn("ceph-fuse", "--id", point.name, point))
        self.cluster.wait_for(lambda: all(map(os.path.ismount, self.points)))

    def stop(self) -> None:
        for point in self.points:
            subprocess.run(["umount", "--lazy", point], check=True)
        while self.clients:
            # A client that is killed keeps its rights to files for a minute.
            (client := self.clients.pop()).wait(120)
            self.cluster.end(client)
