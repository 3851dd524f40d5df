"""Using a shared folder as one server does, and judging what is left in it."""

from ckptserver.storage.bucket.bucket import UNMETERED, Bucket
from ckptserver.storage.bucket.objects.folder import SharedFolder
from ckptserver.storage.bucket.objects.root import Root
from ckptserver.storage.bucket.objects.watch import WatchedFolder

RECORD, PACK, PART = "jobs/alice/sim", "data/alice/sim/id/pack-0", "data/alice/sim/id/part-0"


def on(folder, cached=False):
    """The bucket as a new server has it. With `cached`, that takes the folder for NFS."""
    root = Root(str(folder))
    root.cached = cached
    return Bucket("file://", SharedFolder(root, 60))


def chores_on(folder):
    backend = SharedFolder(root := Root(str(folder)), 60)
    return WatchedFolder("file://", backend, backend, "", UNMETERED, root)


def content(bucket, key):
    return (found := bucket.get(key)) and found.content


def left_in(folder):
    """Every temporary entry, and all below the folders of objects."""
    return {*folder.rglob(".tmp-*"), *folder.glob("[!.]*/**/*")}


def replace(bucket, key):
    return bucket.swap(key, b"new", bucket.get(key).etag)


# The key, what it holds before, the write, and what it holds afterwards.
WRITES = {
    "put a pack": (PACK, None, lambda bucket, key: bucket.put(key, b"new"), b"new"),
    "put over a pack": (PACK, b"old", lambda bucket, key: bucket.put(key, b"new"), b"new"),
    "create a pack": (PACK, None, lambda bucket, key: bucket.swap(key, b"new", None), b"new"),
    "delete a pack": (PACK, b"old", lambda bucket, key: bucket.delete([key]), None),
    "create a record": (RECORD, None, lambda bucket, key: bucket.swap(key, b"new", None), b"new"),
    "swap a record": (RECORD, b"old", replace, b"new"),
    "delete a part": (PART, b"old", lambda bucket, key: bucket.delete([key]), None),
}
