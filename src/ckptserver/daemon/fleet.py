"""What `--remote` adds to a daemon. Only a daemon with that setting imports this."""

import os
from contextlib import ExitStack

from ..config.settings import Settings
from ..model.errors import CheckpointError
from ..service.reporting.metrics import Metrics
from ..storage.bucket import opening
from ..storage.bucket.bucket import Bucket, Meters
from ..storage.bucket.layout import FORMAT
from ..storage.bucket.storage import BucketStorage
from ..storage.bucket.watch import PROBE_TIMEOUT
from ..storage.interface import every_job
from ..storage.spool.storage import Spool


def open_storage(
    stack: ExitStack, settings: Settings, spool: Spool, create: bool, metrics: Metrics
) -> BucketStorage:
    assert settings.remote is not None
    if any(every_job(spool)) or any(spool.nameless()):
        raise CheckpointError(
            f"the spool {spool.layout.root} holds jobs, which --remote would hide; "
            "put them into the bucket with `ckptserver move`"
        )
    meters = Meters(
        error=metrics.bucket_errors.inc,
        data=lambda direction, size: metrics.bucket_bytes.labels(direction).inc(size),
    )
    bucket = opening.open_bucket(settings.remote, spool, create, meters)
    stack.callback(bucket.close)
    opening.tie(spool, bucket)
    storage = BucketStorage(bucket, spool, settings)
    metrics.cache_bytes.set_function(lambda: storage.cache.size)
    return storage


def check_key_file(url: str, path: str) -> None:
    """With a key of its own, a server would refuse the tokens that the others accept."""
    if not os.path.exists(path) and Bucket(url, opening.connect(url, PROBE_TIMEOUT)).peek_once(
        FORMAT
    ):
        raise CheckpointError(
            f"the key file {path} does not exist, but {url} holds a store; copy the file from "
            "another of its servers, or if there is none, make one with `ckptserver init`"
        )
