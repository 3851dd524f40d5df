"""Pending uploads, held against POSIX's rules of what is durable."""

import pytest

from ckptserver import CheckpointError
from tests.support.crash.pending import Rig
from tests.support.pending import ALICE, JOB, set_aside


def test_each_part_is_durable_when_answered_and_their_commit_is_atomic(tmp_path):
    rig = Rig(tmp_path)
    with rig.disk.watching(), rig.server:
        rig.store_part(1)
        rig.store_part(0)
    assert rig.promised == {0, 1, "commit"}
    rig.check_images()


def test_a_whole_upload_is_durable_when_set_aside_and_again_when_committed(tmp_path):
    rig = Rig(tmp_path)
    with rig.disk.watching(), rig.server:
        rig.acknowledged(None, set_aside(rig.server, b"state").number)
        rig.committing = True
        rig.acknowledged(None, rig.server.daemon.service.jobs.commit_pending(ALICE, JOB, "tmp"))
    rig.check_images()


def test_a_part_that_a_killed_daemon_left_unsynced_is_synced_before_its_answer(
    tmp_path, monkeypatch
):
    def die(*_, **__):
        raise CheckpointError("killed")

    monkeypatch.setattr("ckptserver.client.operations._new_id", lambda: "u" * 32)
    rig = Rig(tmp_path)
    with rig.disk.watching(), rig.server:
        with monkeypatch.context() as patch:
            patch.setattr("ckptserver.storage.local.pending._sync_names", die)
            with pytest.raises(CheckpointError, match="killed"):
                rig.store_part(0)
        rig.server.restart()
        rig.store_part(0)
        assert len(rig.server.transfers()) == 1
    rig.check_images()
