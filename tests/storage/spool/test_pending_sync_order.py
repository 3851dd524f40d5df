"""Uploads that are set aside, held against POSIX's rules of what is durable."""

import itertools
import shutil
from contextlib import closing

import pytest

from ckptserver import CheckpointError
from ckptserver.disk.buffers import BufferPool
from ckptserver.service.verify import verify_all, verify_checkpoint
from ckptserver.spool.spool import Spool
from tests.service.test_pending import ALICE, JOB, set_aside
from tests.storage.spool.test_sync_order import never_offered
from tests.support.crash.calls import SYNCING, intercepted
from tests.support.crash.posix import Disk, materialize
from tests.support.servers import ThreadServer
from tests.support.spools import put


class Rig:
    """Each image must hold whole all that had been acknowledged while it was possible."""

    def __init__(self, folder):
        self._folder = folder
        (folder / "disk").mkdir(parents=True)
        self.server = ThreadServer(folder / "disk/spool")
        with self.server:
            self.server.client().start("sim")
        self.promised = frozenset()
        self.committing = False
        self.disk = Disk(
            folder / "disk",
            lambda path: not never_offered(path),
            lambda: (self.promised, self.committing),
        )

    def acknowledged(self, member, number):
        self.promised |= {member, "commit"} if number else {member}
        self.committing = False
        self.disk.look()

    def store_part(self, rank):
        client, self.committing = self.server.client(timeout=0), bool(self.promised)
        self.acknowledged(rank, put(client, label="a", part=(rank, 2)))

    def check_images(self):
        with intercepted(SYNCING, lambda name, call: None):  # only to save time
            for image, moments in self.disk.images.items():
                root = materialize(image, self._folder / "image")
                with closing(Spool(str(root / "spool"), BufferPool(1))) as spool:
                    found = whole_members(spool)
                # This disk may tear a rename, and keep neither name. A journal would not.
                torn = not any((root / "spool/jobs/alice/sim").glob("*/"))
                for promised, committing in moments:
                    assert promised <= found or (torn and committing)
                shutil.rmtree(root)


def whole_members(spool):
    found = set()
    for group, part, _ in spool.list_aside(JOB):
        with closing(spool.open_aside(JOB, group, part)) as reader:
            assert sum(verify_all(reader)) == len(b"state")
        found.add(part)
    for number, summary in spool.load(JOB).checkpoints.items():
        assert sum(verify_checkpoint(spool, JOB, number)) == summary.bytes > 0
        found |= {"commit", *(range(summary.parts) if summary.parts else [None])}
    return found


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
        rig.acknowledged(None, rig.server.daemon.service.jobs.commit_aside(ALICE, JOB, "tmp"))
    rig.check_images()


def test_a_part_that_a_killed_daemon_left_unsynced_is_synced_before_its_answer(
    tmp_path, monkeypatch
):
    def die(*_, **__):
        raise CheckpointError("killed")

    monkeypatch.setattr("ckptserver.client.api._new_id", lambda: "u" * 32)
    rig = Rig(tmp_path)
    with rig.disk.watching(), rig.server:
        with monkeypatch.context() as patch:
            patch.setattr("ckptserver.spool.aside._sync_names", die)
            with pytest.raises(CheckpointError, match="killed"):
                rig.store_part(0)
        rig.server.restart()
        rig.store_part(0)
        assert len(rig.server.transfers()) == 1
    rig.check_images()


@pytest.mark.slow
def test_a_retry_completes_the_checkpoint_wherever_the_daemon_was_killed(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptserver.client.api._new_id", lambda: "u" * 32)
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
