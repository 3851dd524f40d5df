"""The pending groups that a server of format 1 has left in its spool's `aside/`."""

import os
from collections.abc import Iterator
from contextlib import suppress

from ....model.names import Job
from ...arrivals import Arrivals
from ...local.disk import LocalDisk
from ...local.layout import scratch_names
from ...local.pending import PendingFolders
from ...local.reader import read_summary


def leftovers(disk: LocalDisk) -> Iterator[tuple[Job, PendingFolders, Arrivals]]:
    """The caller deletes those that it is done with."""
    root = disk.layout.pending
    for name in scratch_names(root) if os.path.isdir(root) else ():
        folders = PendingFolders(f"{root}/{name}", disk.trash)
        for arrivals in folders.read():
            member = folders.member(arrivals.group, next(iter(arrivals.members)))
            yield Job(*read_summary(member).job.split("/", 1)), folders, arrivals
        with suppress(OSError):  # unless something is left in it
            os.rmdir(f"{root}/{name}")
