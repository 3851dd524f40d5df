"""Choosing the job's name, with the scheduler's word and what the server has."""

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress

from ...client.operations import Operations
from ...client.results import CheckpointInfo, JobInfo, RunInfo
from ...model.errors import Damaged, Denied, NotFound
from ...model.runs.copies import FINAL, WORK
from ...protocol.requests import History, Jobs
from ..options import RunOptions
from ..schedulers.base import Scheduler
from ..workdir.folder import Folder
from .marker import Marker
from .match import Matcher, Slot
from .work import COMMAND, Work, command_digest

# A call that died before its start leaves a gap in the names.
_GAP = 2
_CURE = "give each `ckpt run` a JOB of its own"


def _numbered(name: str, place: int) -> str:
    """Before the indexes, so that a printed name can be given back for the whole array."""
    return (
        re.sub(r"(?=(\.task\d+)*(\.rank\d+)?$)", f"-{place + 1}", name, count=1) if place else name
    )


class Namer:
    def __init__(
        self, ops: Operations, options: RunOptions, scheduler: Scheduler, folder: Folder
    ) -> None:
        self._ops = ops
        self._options = options
        self._scheduler = scheduler
        self._folder = folder
        self._command = command_digest(options.command, folder)
        self._work: Work | None = None
        self._taken: set[str] = set()
        self._base: str | None = None

    def choose(self) -> tuple[str, int | None]:
        """The name; and for a free one, the run that must still be its latest at the start.

        Each call gives another name, for when another host has taken the last one first.
        """
        if self._options.given is not None:
            return self._options.job, None
        scheduler, folder = self._scheduler, self._folder
        work = Work.of(self._options.command, folder, scheduler.launch, scheduler.submission)
        self._base = base = self._base or self._base_name()
        matcher = Matcher(work, folder, scheduler.restarted)
        while True:
            slots = self._slots(base)
            strangers = max(
                slot.place + 1
                if matcher.is_stranger(slot)
                else min((slot.work or work).strangers, slot.place)
                for slot in slots
            )
            ours = [slot for slot in slots[strangers:] if slot.name not in self._taken]
            match = matcher.best(ours, alone=sum(bool(slot.run) for slot in slots[strangers:]) == 1)
            slot = match.slot if match else next(filter(self._is_free, ours))
            self._taken.add(slot.name)
            self._work = work._replace(strangers=strangers)
            if other := slot.work:  # DIR may hold the job's state by now, and not its input
                self._work = self._work._replace(
                    input=other.input, first=other.first, latest=other.latest
                )
            # A live run of this command in this very folder is replaced, as that of a named job is.
            repeats = other and (other.command, other.folder) == (work.command, work.folder)
            if self._marker(slot.name).hold(self._work) or repeats:
                break
        if match and match.doubt:
            self._options.warn(
                f"this call is taken to be {slot.name}, though {match.doubt}; if it is other "
                f"work, {_CURE}"
            )
        if not match:
            self._explain_new(slot, slots[strangers:], work)
        return slot.name, None if match else slot.run

    def _explain_new(self, slot: Slot, slots: list[Slot], work: Work) -> None:
        if slot.place:
            self._options.tell(f"other work has had this job's id, so this call is {slot.name}")

        def may_be_lost(other: Work | None, finished: bool) -> bool:
            if other is None or not finished:
                return True
            # A retry with other arguments may have finished it before the requeue.
            return other.launch != work.launch and work.shares_program_and_folder(other)

        passed_over = [s.name for s in slots if s.stored and may_be_lost(s.work, s.finished)]
        if passed_over:
            self._options.warn(
                f"this call does not resume {' or '.join(passed_over[:3])}, which seems to be "
                "other work; if it is the same, give that name as JOB"
            )

    @staticmethod
    def _is_free(slot: Slot) -> bool:
        return not (slot.stored or slot.work or slot.elsewhere)

    def _base_name(self) -> str:
        *possible, name = self._scheduler.default_names(self._options.warn)
        if (pattern := self._scheduler.federated) and not self._runs(name):
            # It keeps the name from the cluster that first ran it.
            ending = name.removeprefix(self._scheduler.name or "")
            for job in sorted(self._ops.results(JobInfo, Jobs()), key=lambda job: -job.time):
                if re.fullmatch(pattern.pattern + re.escape(ending), job.job.partition("/")[2]):
                    possible.append(job.job.partition("/")[2])
        return next((each for each in possible if self._runs(each)), name)

    def _runs(self, name: str) -> list[RunInfo]:
        with suppress(NotFound, Denied):  # a token may be for one job
            return self._ops.results(RunInfo, History(job=name))
        return []

    def _checkpoints(self, name: str) -> list[CheckpointInfo]:
        """Newest first."""
        with suppress(NotFound, Denied):
            return self._ops.list(name)[::-1]
        return []

    def _marker(self, name: str) -> Marker:
        return Marker(self._ops.config.endpoints, name, self._scheduler.launch)

    def _slots(self, base: str) -> list[Slot]:
        """All that are in use, and some free ones."""
        slots: list[Slot] = []
        while len(slots) < _GAP or any(
            slot.run or slot.stored or slot.name in self._taken for slot in slots[-_GAP:]
        ):
            slots.append(self._slot(_numbered(base, len(slots)), len(slots)))
        return slots

    def _slot(self, name: str, place: int) -> Slot:
        scheduler, runs, saved = self._scheduler, self._runs(name), self._checkpoints(name)
        last = runs[-1] if runs else None
        work = next(filter(None, (Work.parse(each.meta.get(WORK, "")) for each in saved)), None)
        in_use = saved or (last and last.ending not in ("removed", "expired"))
        marked = self._marker(name).read() if in_use else None
        if marked and not (work and work.launch == marked.launch):
            work = marked
        is_open = last and last.ending is None and last.host != os.uname().nodename
        elsewhere = is_open and (scheduler.in_step or not (saved or scheduler.restarted))
        finished = any(FINAL in each.meta for each in saved[:1])
        return Slot(
            name, place, last.run if last else 0, bool(saved), finished, work, bool(elsewhere)
        )

    def note(self, meta: Mapping[str, str]) -> dict[str, str]:
        """What to add to the metadata of a checkpoint."""
        work = {WORK: self._work.noted(self._folder, FINAL in meta).text()} if self._work else {}
        return {COMMAND: self._command, **work}

    def check_results(self, name: str, final: CheckpointInfo) -> None:
        """A named job's command may be edited, but old results must not pass for its own."""
        if self._options.given and final.meta.get(COMMAND, self._command) != self._command:
            self._options.warn(
                f"{name} was finished by another command, so this one is not run; if it is other "
                f"work, {_CURE}, and otherwise use --reopen"
            )

    def check_released_name(self, name: str) -> None:
        """For a job with no checkpoint. Whose state lies under a shared name cannot be told."""
        options = self._options
        former = self._scheduler.released_name(options.given)
        if former is None or former in (name, self._base):
            return
        with suppress(Damaged):
            for newest in self._checkpoints(former)[:1]:
                if COMMAND not in newest.meta:
                    old, new, where = map(shlex.quote, (former, name, options.folder))
                    options.warn(
                        f"{name} has no checkpoint, but {former} has, a name that an earlier "
                        "release gave to this task and perhaps to others; if that is this task's "
                        f"work, stop it and run `ckpt restore {old} --to {where} && "
                        f"ckpt store {new} {where}/.`"
                    )
