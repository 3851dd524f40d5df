"""Tying a spool to a bucket, so that neither is ever taken for the whole of another store."""

import os

from ...model.errors import CheckpointError
from ...model.fields import dump, load, required
from ...system.disk import durable
from ..local.disk import LocalDisk
from . import layout
from .s3 import Bucket, connect

_REQUEST_TIMEOUT = 60.0


def open_bucket(url: str, disk: LocalDisk, create: bool) -> tuple[Bucket, str]:
    """The bucket, which has passed its tests, and the id of its store."""
    bucket, tied_to = Bucket(url, connect(url, _REQUEST_TIMEOUT)), _tied_to(disk)
    if tied_to is not None:
        found = bucket.peek_once(layout.FORMAT)
        if found is None or layout.store_in(bucket, found) != tied_to:
            raise CheckpointError(
                f"the spool {disk.layout.root} belongs to a store that is not in {url}; "
                "check --remote, or use an empty spool"
            )
    return bucket, layout.claim(bucket, create)


def tie(disk: LocalDisk, url: str, store_id: str) -> None:
    if _tied_to(disk) is None:
        durable.replace_file(disk.layout.remote, dump({"url": url, "store": store_id}) + b"\n")


def _tied_to(disk: LocalDisk) -> str | None:
    if not os.path.lexists(path := disk.layout.remote):
        return None
    try:
        return required(load(durable.read_file(path)), "store", str)
    except CheckpointError as error:
        raise CheckpointError(f"{path} cannot be read ({error}); use an empty spool") from None
