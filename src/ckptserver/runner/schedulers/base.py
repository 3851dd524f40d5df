"""What every scheduler has to answer."""

import os
import re
from typing import NamedTuple

from ...model.blocks import digest_of
from ...model.errors import Invalid


class RequeueOutcome(NamedTuple):
    sentence: str
    status: int = 99


class Scheduler:
    """As it stands, no scheduler at all."""

    name: str | None = None
    """The same after a requeue, and for all tasks of an array."""
    task = ""
    """What tells this task from the others of its array."""
    fatal_warnings: tuple[int, ...] = ()
    """Warnings that it sends to every process, and that would kill an unprepared program."""

    def job_name(self, given: str | None) -> str:
        name = self.name if given is None else given
        if name is None:
            raise Invalid("name a JOB: there is no Slurm, Grid Engine or HTCondor job to name it")
        if not (name and self.task):
            return name
        # So the name that one task printed resumes the whole array.
        return re.sub(r"(\.task\d+)?(\.rank\d+)?$", "", name) + self.task

    def is_evicting(self) -> bool:
        """Whether the program may have had a warning that `ckpt run` has not."""
        return False

    def requeue(self) -> RequeueOutcome:
        return RequeueOutcome("exit 99 asks to be run again")


def default_name(kind: str, cluster: str, number: str, origin: str) -> str:
    """Ids are used again, so where the job was submitted is part of its name."""
    words = (kind, cluster, number, digest_of(os.fsencode(origin)).hex()[:8])
    return "-".join(re.sub(r"[^\w.@-]", "_", word, flags=re.A) for word in words if word)
