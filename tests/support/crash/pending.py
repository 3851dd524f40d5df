"""A daemon on a watched disk, for uploads and parts that wait for their commit."""

import shutil
from contextlib import closing

from ckptserver.service.transfer.verify import verify_all, verify_checkpoint
from ckptserver.storage.local.pending import PendingFolders
from ckptserver.storage.spool.storage import Spool
from ckptserver.system.disk.buffers import BufferPool
from tests.support.crash.calls import SYNCING, intercepted
from tests.support.crash.posix import Disk, materialize, never_offered
from tests.support.pending import JOB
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
    folders = PendingFolders(spool.layout.job(JOB), spool.trash)
    for arrivals in folders.read():
        for rank in arrivals.members:
            with closing(folders.open(arrivals.group, rank)) as reader:
                assert sum(verify_all(reader)) == len(b"state")
            found.add(rank if arrivals.group.parts else None)
    for number, summary in spool.load(JOB).checkpoints.items():
        assert sum(verify_checkpoint(spool, JOB, number)) == summary.bytes > 0
        found |= {"commit", *(range(summary.parts) if summary.parts else [None])}
    return found
