"""Ceph from Debian's packages: one monitor, one OSD on BlueStore, and the S3 gateway."""

import os
import socket
import subprocess
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from tests.support.crash.volumes import Volume

from .engine import BUCKET, HOST, S3Engine, free_ports

_START_SECONDS = 180
_CONFIG = """\
[global]
fsid = {fsid}
mon_host = {monitor}
public_addr = {host}
cluster_addr = {host}
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
ms_mon_client_mode = crc
admin_socket =
run_dir = {logs}
crash_dir = {logs}
log_file = {logs}/$name.log
mon_cluster_log_file = {logs}/cluster.log

mon_data = {disk}/mon
mon_data_avail_crit = 0
# By default each change of the cluster's maps takes seconds.
mon_tick_interval = 1
paxos_propose_interval = 0.01
paxos_min_wait = 0.001
osd_mon_report_interval = 1

osd_data = {disk}/osd
osd_objectstore = bluestore
bluestore_block_create = true
bluestore_block_size = {size}
bluestore_cache_autotune = false
bluestore_cache_size = 128M
osd_crush_chooseleaf_type = 0
osd_pool_default_size = 1
osd_pool_default_pg_num = 1
osd_pool_default_pg_autoscale_mode = off

rgw_data = {logs}
rgw_thread_pool_size = 32
# By default a deleted object takes its room for two more hours.
rgw_gc_obj_min_wait = 0
rgw_gc_processor_period = 10
"""


class Cluster:
    """Its data is in `disk`, its logs in `folder`. `start` after `stop` keeps the data."""

    def __init__(self, folder: Path, disk: Path | None = None, size: int = 12 << 30) -> None:
        if os.environ.get("OUTER_NETWORK") in (None, os.readlink("/proc/self/ns/net")):
            raise RuntimeError(
                "this Ceph asks nobody for a key, so run it under tests/support/fleet/isolated.sh"
            )
        self.folder = folder.resolve()
        self.disk = disk or self.folder / "disk"
        self.config = self.folder / "ceph.conf"
        self._size = size
        self._daemons: list[subprocess.Popen] = []

    def run(self, program: str, *arguments: object) -> str:
        """One of Ceph's commands, such as `ceph`. Returns what it prints."""
        command = [program, "--conf", self.config, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_START_SECONDS)
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stderr}")
        return done.stdout

    def spawn(self, program: str, *arguments: object) -> subprocess.Popen:
        """One of Ceph's daemons. It ends with the cluster, or with the calling thread."""
        command = ["setpriv", "--pdeathsig", "KILL", program, "--conf", self.config, "-f"]
        with (self.folder / f"{program}.out").open("a") as log:
            daemon = subprocess.Popen([*command, *map(str, arguments)], stdout=log, stderr=log)
        self._daemons.append(daemon)
        return daemon

    def end(self, daemon: subprocess.Popen) -> None:
        self._daemons.remove(daemon)
        daemon.kill()
        daemon.wait()

    def wait_for(self, condition) -> None:
        until = time.monotonic() + _START_SECONDS
        while not condition():
            if any(each.poll() is not None for each in self._daemons) or time.monotonic() > until:
                raise RuntimeError(f"Ceph did not start; see the logs in {self.folder}")
            time.sleep(0.1)

    def start(self) -> None:
        if new := not self.config.exists():
            self._format()
        self.spawn("ceph-mon", "--id", "a")
        if new:
            self.run("ceph", "osd", "create")
        self.spawn("ceph-osd", "--id", "0")

    def _format(self) -> None:
        for each in (self.folder, self.disk / "mon", self.disk / "osd"):
            each.mkdir(parents=True, exist_ok=True)
        fsid, monitor = uuid.uuid4(), f"[v2:{HOST}:{free_ports(1)[0]}]"
        places = {"logs": self.folder, "disk": self.disk, "size": self._size}
        self.config.write_text(_CONFIG.format(fsid=fsid, monitor=monitor, host=HOST, **places))
        monitors = self.folder / "monmap"
        self.run("monmaptool", "--create", "--fsid", fsid, "--addv", "a", monitor, monitors)
        self.run("ceph-mon", "--id", "a", "--mkfs", "--monmap", monitors)
        self.run("ceph-osd", "--id", "0", "--mkfs", "--no-mon-config")
        subprocess.run(["sync", "--file-system", self.disk], check=True)

    def stop(self) -> None:
        for daemon in reversed(self._daemons.copy()):
            self.end(daemon)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class Ceph(S3Engine):
    """`stop` and `start` are the gateway's alone, since the cluster is slow to come back."""

    def __init__(self, cluster: Cluster, volume: Volume) -> None:
        super().__init__(free_ports(1)[0])
        self.volume = volume
        """The cluster's disk, whose power can be cut."""
        self.cluster = cluster
        self._gateway: subprocess.Popen | None = None

    def start(self) -> None:
        frontend = f"beast endpoint={HOST}:{self.port} tcp_nodelay=1"
        self._gateway = self.cluster.spawn("radosgw", "--rgw-frontends", frontend)
        self.cluster.wait_for(self._listens)

    def _listens(self) -> bool:
        with suppress(OSError), socket.create_connection((HOST, self.port), 5):
            return True
        return False

    def stop(self) -> None:
        gateway, self._gateway = self._gateway, None
        if gateway is not None:
            self.cluster.end(gateway)

    @contextmanager
    def another_gateway(self) -> Iterator["Ceph"]:
        other = Ceph(self.cluster, self.volume)
        try:
            other.start()
            yield other
        finally:
            other.stop()

    def admin(self, *arguments: object) -> str:
        return self.cluster.run("radosgw-admin", *arguments)

    def __enter__(self) -> Self:
        keys = "--access-key", self.account, "--secret", self.secret
        self.admin("user", "create", "--uid", self.account, "--display-name", "tests", *keys)
        self.start()
        self.request("PUT", BUCKET)
        return self

    def request(self, method: str, path: str, body: str = "") -> str:
        """For what the product's client cannot do, such as making a bucket."""
        command = ["curl", "--silent", "--show-error", "--fail-with-body", "--noproxy", "*"]
        command += [
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "--user",
            f"{self.account}:{self.secret}",
        ]
        command += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--request", method]
        command += ["--data-binary", body, f"http://{HOST}:{self.port}/{path}"]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
