"""What every scheduler has to answer."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from ...model.blocks import digest_of
from ...model.errors import Invalid
from . import indexes


class RequeueOutcome(NamedTuple):
    sentence: str
    status: int = 99


class Scheduler:
    """As it stands, no scheduler at all, or one of which only the indexes are known."""

    name: str | None = None
    """The same after a requeue, and for all tasks of an array."""
    task = ""
    """The scheduler's own indexes, which are all that the first release put in a name."""
    why_unnamed = "this is no job of a scheduler that could name it"
    submission = ""
    """The same after a requeue, but not for another job with the same id. Empty if unknown."""
    launch = ""
    """Changes whenever the scheduler starts the job again."""
    restarted: bool | None = None
    """Whether it has started the job before, or None if it does not say for sure."""
    in_step = False
    """Whether other hosts may be running other steps of the job."""
    federated: re.Pattern[str] | None = None
    """What `name` would be on each cluster that the job can be requeued to."""
    outer: "Scheduler | None" = None
    """Another whose variables the job has inherited, and that the first release went by."""
    fatal_warnings: tuple[int, ...] = ()
    """Warnings that it sends to every process, and that would kill an unprepared program."""
    more_warnings: tuple[int, ...] = ()
    """Signals that announce an eviction here, and not elsewhere."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._tasks, self._rank = indexes.tasks(env), indexes.rank(env)
        self._may_be_first = indexes.may_be_first(env)

    def job_name(self, given: str | None) -> str:
        name = self.name if given is None else given
        if name is None:
            raise Invalid(f"name a JOB: {self.why_unnamed}")
        ending = "".join(f".task{index}" for index in self._tasks)
        ending += "" if self._rank is None else f".rank{self._rank}"
        if not (name and (ending or self._may_be_first)):
            return name
        # So the name that one task printed resumes the whole array.
        most = max(len(self._tasks), 1)
        name = re.sub(rf"(\.task\d+){{0,{most}}}(\.rank\d+)?$", "", name)
        # A script that has put the index in the name itself goes on to use that name.
        last = [str(int(number)) for number in re.findall(r"\d{1,18}", name)[-1:]]
        if name == given and not self.task and last == re.findall(r"\d+", ending):
            return name
        return name + ending

    def released_name(self, given: str | None) -> str | None:
        """The name that the first release gave, which other work may have had too."""
        if self.outer:
            return self.outer.released_name(given)
        name = self.name if given is None else given
        if not (name and self.task):
            return name
        return re.sub(r"(\.task\d+)?(\.rank\d+)?$", "", name) + self.task

    def default_names(self, warn: Callable[[str], None]) -> list[str]:
        """Several if it cannot be told which is right. The last is the likeliest.

        This may ask the scheduler, and so learn more of `restarted`.
        """
        return [self.job_name(None)]

    def deadlines(self) -> dict[int, float]:
        """The default for --deadline after a signal, where it says when it will kill the job."""
        return {}

    def is_evicting(self) -> bool:
        """Whether the program may have had a warning that `ckpt run` has not."""
        return False

    def requeue(
        self, left: Callable[[], float | None], had: Collection[int] = ()
    ) -> RequeueOutcome:
        """`left` gives the seconds until the deadline, if there is one. `had` are signals."""
        return RequeueOutcome("exit 99 asks to be run again")


def deadline_within(grace: float) -> float:
    """Leaves a moment to record the eviction before the scheduler's KILL."""
    return grace - min(grace / 10, 5)


def default_name(kind: str, cluster: str, number: str, origin: str) -> str:
    """Ids are used again, so where the job was submitted is part of its name."""
    words = (kind, cluster, number, digest_of(os.fsencode(origin)).hex()[:8])
    return "-".join(re.sub(r"[^\w.@-]", "_", word, flags=re.A) for word in words if word)
