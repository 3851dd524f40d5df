"""The power is cut at random moments, while several clients keep the real daemon busy."""

import os
from functools import partial

import pytest

from ckptserver import CheckpointError
from tests.support.crash.forking import ForkedServer
from tests.support.crash.volumes import Volume
from tests.support.crash.workload import (
    crash_repeatedly,
)

CUTS = int(os.environ.get("CUTS", "20"))
FILE_SYSTEM = os.environ.get("FILE_SYSTEM", "ext4")


def cut_power_repeatedly(folder, times, skip_fsync=False):
    with Volume(folder, FILE_SYSTEM, size=(512 + 4 * times) << 20) as volume:
        server = ForkedServer(volume.path / "spool", skip_fsync)

        def recover():
            volume.unmount()
            volume.mount()

        crash = partial(volume.cut_power, server.kill)
        return crash_repeatedly(server, crash, recover, times, folder)


@pytest.mark.slow
@pytest.mark.timeout(120 + 3 * CUTS)
def test_power_cuts_lose_nothing_acknowledged_and_leave_nothing_partial(tmp_path):
    assert cut_power_repeatedly(tmp_path, CUTS)["store"]


@pytest.mark.slow
def test_power_cuts_do_catch_a_daemon_that_never_syncs(tmp_path):
    losses = r"not one of|not whole|damaged|FORMAT|checksum|cannot be read|holds no key"
    with pytest.raises((AssertionError, CheckpointError), match=losses):
        cut_power_repeatedly(tmp_path, 30, skip_fsync=True)
