"""Two servers' storages on one bucket, and ways to step in between their calls."""

import time
from contextlib import ExitStack, closing

import pytest

from ckptserver.config.settings import Settings
from ckptserver.storage.bucket.opening import open_bucket
from ckptserver.storage.bucket.storage import BucketStorage
from ckptserver.storage.local.disk import LocalDisk
from ckptserver.system.disk.buffers import BufferPool

JOB_KEY = "alice/sim"
GRACE = 0.01


@pytest.fixture
def storages(bucket, tmp_path):
    """Two servers' storages, in which nothing happens in the background."""
    with ExitStack() as stack:
        settings = Settings(remote=bucket.url, collect_after=GRACE)

        def open_storage(name):
            disk = stack.enter_context(closing(LocalDisk(str(tmp_path / name), BufferPool(4))))
            opened = stack.enter_context(closing(open_bucket(bucket.url, disk, True)))
            return BucketStorage(opened, disk, settings)

        yield [open_storage(name) for name in "ab"]


def collect(storage, between=lambda: None):
    """Long enough for a suspicion to ripen, and for a silent server's lease to die."""
    for _ in range(4):
        between()
        storage.collector.visit(JOB_KEY)
        time.sleep(2 * GRACE)


def at_first(bucket, method, prefix, act):
    """`act` takes the place of the first such call."""

    def around(call, called, key, options):
        if called != method or not str(key).lstrip("['").startswith(prefix):
            return call()
        bucket.faults.mend()
        return act(call)

    bucket.faults.around = around
