"""How a bucket is laid out, made and recognised. See docs/reference/bucket-format.md."""

import os
import re
from contextlib import nullcontext, suppress

from ...model.errors import CheckpointError, NoSpace, Unavailable
from ...model.fields import count, dump, load
from ...model.names import Job
from ..local.layout import component, new_format, read_format
from .backend import Object
from .bucket import Bucket, Pauses

FORMAT_VERSION = 2

FORMAT = "FORMAT"
JOBS, HISTORY, DATA, SERVERS = "jobs", "history", "data", "servers"
RECEIPT, INDEX = "committed", "parts"
ID_LENGTH = 24

_TEST_SECONDS = 600
_MEMBER = re.compile(r"part-([0-9]{5})")
_ID = re.compile(r"[0-9a-f]{24}")


def new_id() -> str:
    return os.urandom(ID_LENGTH // 2).hex()


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(name))


def key_of(job: Job) -> str:
    """A job's name within `jobs/`, `history/` and `data/`."""
    return f"{component(job.owner)}/{component(job.name)}"


def data_folder(job_key: str, data_id: str) -> str:
    return f"{DATA}/{job_key}/{data_id}"


def pack_name(index: int) -> str:
    return f"pack-{index:08d}"


def manifest_name(index: int) -> str:
    return f"manifest-{index:04d}"


def member_name(rank: int) -> str:
    return f"part-{rank:05d}"


def rank_in(name: str) -> int | None:
    return int(found[1]) if (found := _MEMBER.fullmatch(name)) else None


def claim(bucket: Bucket, create: bool) -> str:
    """Returns the id of the store in the bucket, and makes one if need be."""
    # One try, so that a wrong endpoint or key is told at once.
    found = bucket.peek_once(FORMAT)
    if found is not None:
        store_in(bucket, found)
    elif not create:
        raise CheckpointError(
            f"{bucket.url} holds no store (it has no FORMAT object); check --remote, "
            "or make the store with `ckptserver init`"
        )
    # A server that starts at the same moment may have made the store since.
    elif next(bucket.objects(JOBS), None) and not bucket.peek(FORMAT):
        raise CheckpointError(
            f"{bucket.url} holds {JOBS}/ but no FORMAT object; "
            "put that object back, or choose another prefix"
        )
    # A full bucket passed this test when its store was made, and needs a server to be emptied.
    with suppress(NoSpace) if found else nullcontext():
        _test_engine(bucket)
    pauses = Pauses()
    while found is None:
        bucket.swap(FORMAT, new_format(FORMAT_VERSION), None)
        if (found := bucket.peek(FORMAT)) is None and not pauses.wait():
            raise Unavailable(f"the bucket {bucket.url} does not keep what is written to it")
    return store_in(bucket, found)


def raise_format(bucket: Bucket) -> bool:
    """Whether it was lower. Servers that do not know the new format stop within seconds."""
    pauses, was_lower = Pauses(), False
    while found := bucket.get(FORMAT):
        store_in(bucket, found)
        if count(fields := load(found.content), "format") == FORMAT_VERSION:
            return was_lower
        raised, was_lower = dump(fields | {"format": FORMAT_VERSION}) + b"\n", True
        if not bucket.swap(FORMAT, raised, found.etag) and not pauses.wait():
            break
    raise Unavailable(f"the format of the bucket {bucket.url} could not be raised")


def store_in(bucket: Bucket, found: Object) -> str:
    return read_format(found.content, FORMAT_VERSION, bucket.url, in_bucket=True)


def _test_engine(bucket: Bucket) -> None:
    """Judged by what is read back, since an engine that ignores a condition reports success."""
    key = f"{SERVERS}/{new_id()}"

    def write(etag: str | None, applies: bool, what: str) -> str:
        # An empty lease, so that a collector takes it away should we die.
        content = dump({"write": new_id(), "seconds": _TEST_SECONDS, "data": []})
        bucket.swap(key, content, etag)
        found = bucket.peek(key)
        if found is None or not found.etag or (found.content == content) != applies:
            raise CheckpointError(
                f"the engine of {bucket.url} does not honour conditional writes ({what}), "
                "so servers could overwrite each other's checkpoints; upgrade or replace it"
            )
        return found.etag

    try:
        first = write(None, True, "it did not create an object")
        write(first, True, "it refused the right If-Match")
        write(first, False, "it ignored If-Match")
        write(None, False, "it ignored If-None-Match")
        next(bucket.objects(SERVERS), None)
    except CheckpointError:
        with suppress(CheckpointError):
            bucket.delete([key])
        raise
    bucket.delete([key])
    if bucket.peek(key):
        raise CheckpointError(f"the engine of {bucket.url} keeps objects that are deleted")
