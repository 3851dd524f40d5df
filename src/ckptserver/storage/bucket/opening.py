"""Tying a spool to a bucket, so that neither is ever taken for the whole of another store."""

import os

from ...config.folder_url import folder_of
from ...model.errors import CheckpointError
from ...model.fields import dump, load, required
from ...system.disk import durable
from ..local.disk import LocalDisk
from . import layout
from .backend import Backend
from .bucket import UNMETERED, Bucket, Meters
from .objects.folder import SharedFolder
from .objects.root import Root
from .objects.start import prepare
from .objects.watch import WatchedFolder
from .watch import PROBE_TIMEOUT, WatchedBucket

_REQUEST_TIMEOUT = 60.0


def connect(url: str, timeout: float, root: Root | None = None) -> Backend:
    """The back ends of one server share a folder's `root`."""
    if (path := folder_of(url)) is not None:
        return SharedFolder(root or Root(path), timeout)
    from . import s3  # its client is an extra

    return s3.connect(url, timeout)


def open_bucket(
    url: str, disk: LocalDisk, create: bool, meters: Meters = UNMETERED
) -> WatchedBucket:
    """The bucket, which has passed its tests."""
    tied_to, root = _tied_to(disk), None
    if (path := folder_of(url)) is not None:
        prepare(root := Root(path), create and tied_to is None)
    bucket = Bucket(url, backend := connect(url, _REQUEST_TIMEOUT, root))
    if tied_to is not None:
        found = bucket.peek_once(layout.FORMAT)
        if found is None or layout.store_in(bucket, found) != tied_to:
            raise CheckpointError(
                f"the spool {disk.layout.root} belongs to a store that is not in {url}; "
                "check --remote, or use an empty spool"
            )
    watched = url, backend, connect(url, PROBE_TIMEOUT, root), layout.claim(bucket, create), meters
    return WatchedBucket(*watched) if root is None else WatchedFolder(*watched, root)


def tie(disk: LocalDisk, bucket: WatchedBucket) -> None:
    if _tied_to(disk) is None:
        fields = {"url": bucket.url, "store": bucket.store_id}
        durable.replace_file(disk.layout.remote, dump(fields) + b"\n")


def _tied_to(disk: LocalDisk) -> str | None:
    if not os.path.lexists(path := disk.layout.remote):
        return None
    try:
        return required(load(durable.read_file(path)), "store", str)
    except CheckpointError as error:
        raise CheckpointError(f"{path} cannot be read ({error}); use an empty spool") from None
