"""The last part's retry, after the daemon died at each of its syncs in turn."""

import itertools

import pytest

from ckptserver import CheckpointError
from tests.support.crash.pending import Rig


@pytest.mark.slow
def test_a_retry_completes_the_checkpoint_wherever_the_daemon_was_killed(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptserver.client.operations._new_id", lambda: "u" * 32)
    for syncs in itertools.count():
        rig = Rig(tmp_path / str(syncs))
        with rig.disk.watching(), rig.server:
            rig.store_part(0)
            rig.disk.syncs_left = syncs
            try:
                rig.store_part(1)
            except CheckpointError:
                rig.server.stop()
                rig.disk.syncs_left = None
                rig.server.start()
                rig.store_part(1)
        assert rig.promised == {0, 1, "commit"}
        rig.check_images()
        if rig.disk.syncs_left is not None:
            break
    assert syncs > 5
