"""The manual's steps for a shared folder, under a real systemd."""

import pytest

from tests.support.deploy import needs_containers
from tests.support.manual import blocks
from tests.system.deploy.machine import booted

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), needs_containers]


def test_the_confined_daemon_writes_to_the_shared_folder():
    _, install, start = blocks("admin/shared-folder", "sh")
    with booted() as machine:
        machine.sh(f"useradd alice; cd /checkout; {install}")
        machine.sh(f"install -d -o ckptserver -g ckptserver -m 700 /shared/ckpt; {start}")
        as_alice = "cd $(mktemp -d); echo 1 > f; ckpt store sim f; ckpt cat sim f"
        assert machine.sh(f"runuser -u alice -- sh -ec '{as_alice}'").endswith("1")
        assert machine.sh("cat /shared/ckpt/data/alice/sim/*/pack-*") == "1"
