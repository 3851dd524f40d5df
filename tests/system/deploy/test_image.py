"""The image, built by Podman on a stand-in for its base, and run as its settings say."""

import json
import os
import signal
from contextlib import contextmanager

import pytest

from tests.support.deploy import DEPLOY, PREPARED, needs_containers, run
from tests.support.manual import ROOT
from tests.support.servers import eventually
from tests.system.deploy.machine import container, in_memory

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), needs_containers]


class Image:
    def __init__(self, folder):
        def podman(*arguments):
            own = (f"--root={folder}/root", f"--runroot={folder}/run", f"--tmpdir={folder}/tmp")
            plain = ("--cgroup-manager=cgroupfs", "--events-backend=none")
            return run("podman", *own, *plain, "--storage-driver=overlay", *arguments).stdout

        path = "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin"
        podman("import", "--change", path, PREPARED / "debian.tar", "localhost/base")
        podman(
            *("build", "--format=docker", "--layers=false", "--pull-never", "--isolation=chroot"),
            *("--build-arg=BASE=localhost/base", "--tag=ckptserver"),
            f"--volume={PREPARED}/wheels:/mnt:ro",
            f"--volume={PREPARED}/pip.conf:/etc/pip.conf:ro",
            *("--file", DEPLOY / "docker/Dockerfile", ROOT),
        )
        [about] = json.loads(podman("image", "inspect", "ckptserver"))
        self.config = about["Config"]
        kind, *self.health_check = about["Healthcheck"]["Test"]
        assert kind == "CMD"
        self.root = podman("image", "mount", "ckptserver").strip()
        # An engine fills a new volume from the image, owner and mode included.
        [self._volume_path] = self.config["Volumes"]
        self._volume = folder / "volume"
        run("cp", "-a", self.root + self._volume_path, self._volume)

    @contextmanager
    def running(self):
        """Confined as in compose.yaml."""
        user, environment = self.config["User"], self.config["Env"]
        uid, gid = user.split(":")
        with container(
            self.root,
            "ckptserver",
            *("--machine=image", "--read-only", "--tmpfs=/tmp:mode=555"),
            f"--bind={self._volume}:{self._volume_path}",
            *(f"--setenv={each}" for each in environment),
            *("setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"),
            *("--bounding-set=-all", "--no-new-privs", *self.config["Entrypoint"]),
            user=user,
            environment=[*environment, "CKPT_SERVER=127.0.0.1"],
        ) as machine:
            eventually(lambda: machine.execute(*self.health_check).returncode == 0, 60)
            yield machine


@pytest.fixture
def image():
    with in_memory() as folder:
        yield Image(folder)


def test_the_image_serves_from_its_volume_without_root_and_knows_its_health(image):
    with image.running() as first:
        assert os.stat(f"/proc/{first.init}").st_uid == 5650
        token = first.sh("ckptserver token alice")
        first.sh(f"CKPT_TOKEN={token} ckpt store sim /etc/passwd")
        os.kill(first.init, signal.SIGTERM)
        assert first.process.wait(60) == 0

    with image.running() as second:
        second.sh(f"CKPT_TOKEN={token} ckpt cat sim passwd | cmp - /etc/passwd")
        second.sh("rm /var/ckpt/FORMAT")
        eventually(lambda: second.execute(*image.health_check).returncode == 1, 60)
        assert second.execute(*image.health_check).stdout == "the spool has gone\n"
