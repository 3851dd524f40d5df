"""Using a storage's pending groups as the service does."""

import os
import time
from functools import partial

from ckptserver.model import job as rules
from ckptserver.model.parts import Group, group_name, named
from tests.support.storage import JOB, contents, fill, open_upload


def add(storage, label, rank, parts=2, content=None, sealed=lambda: None, **facts):
    """Gives the group, if it waits afterwards."""
    upload = open_upload(storage, JOB, os.urandom(8).hex())
    try:
        files = {b"f": content or f"{label} {rank}".encode()}
        summary = fill(upload, files, label=label, parts=parts, time=time.time(), **facts)
        sealed()
        group = Group(group_name(0, label, parts), 0, label, parts, summary.time)
        state = storage.pending.add(JOB, group, rank, summary, upload)
    finally:
        upload.close(keep=False)
    return named(storage.pending.groups(state), group.name)


def commit(storage, group):
    return storage.pending.commit(JOB, group, os.urandom(8).hex(), partial(rules.commit, keep=2))


def labels(storage):
    return [each.label for each in storage.pending.groups(storage.load(JOB))]


def parts_of(storage, number):
    ranks = range(storage.load(JOB).summaries[number].parts)
    return [contents(storage.open_checkpoint(JOB, number, rank))[b"f"] for rank in ranks]
