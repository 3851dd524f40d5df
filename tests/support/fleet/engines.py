"""The engines that the variable ENGINE can name. Each gets a folder, and runs for a `with`."""

import os
from contextlib import contextmanager

from tests.support.commands import program
from tests.support.crash.volumes import Volume

from .ceph import Ceph, Cluster
from .folders import CephFS, PlainFolder
from .seaweedfs import SeaweedFS

CHOSEN = os.environ.get("ENGINE") or "ceph"


@contextmanager
def _ceph(folder):
    program("radosgw")
    with (
        Volume(folder, size=16 << 30) as volume,
        Cluster(folder, volume.path) as cluster,
        Ceph(cluster, volume) as engine,
    ):
        yield engine


@contextmanager
def _cephfs(folder):
    program("ceph-fuse")
    with Cluster(folder) as cluster, CephFS(cluster) as engine:
        yield engine


ENGINES = {
    "ceph": _ceph,
    "seaweedfs": lambda folder: SeaweedFS(folder, program("weed")),
    "folder": PlainFolder,
    "cephfs": _cephfs,
}
