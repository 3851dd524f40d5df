"""Slurm, which is asked through scontrol."""

import re
import signal
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, TypeVar

from ...model.errors import CheckpointError, Unavailable
from ...system.backoff import pauses
from .base import RequeueOutcome, Scheduler, default_name
from .commands import call

_LONGEST_CALL = 20.0
_SHORTEST_CALL = 5.0
# How long a requeue is tried when no warning has set a deadline.
_REQUEUE_SECONDS = 300.0
_REFUSALS = re.compile("disabled|invalid (job|user)|denied|only batch|configuration source", re.I)
# A federation puts the number of the cluster of origin above these bits of a job's id.
_LOCAL_ID_BITS = 26

T = TypeVar("T")


class _SlurmJob(NamedTuple):
    state: str
    reason: str
    restarts: int
    preempted: bool


class Slurm(Scheduler):
    def __init__(self, env: Mapping[str, str]) -> None:
        super().__init__(env)
        self._env = env
        self._id = number = env["SLURM_JOB_ID"]
        self._restarts = env.get("SLURM_RESTART_COUNT") or "0"
        if index := env.get("SLURM_ARRAY_TASK_ID"):
            number = env.get("SLURM_ARRAY_JOB_ID", number)
            # One task has the array's own id, which to scontrol means every task.
            self._id, self.task = f"{number}_{index}", f".task{index}"
        # Slurm never unsets the array's variables, so a job that a task submits has them too.
        self._may_be_child = number != env["SLURM_JOB_ID"]
        if (env.get("SLURM_STEP_NUM_TASKS") or "1") != "1":
            rank = env.get("SLURM_PROCID", "")
            self.task += f".rank{rank}"
            self._rank = rank if self._rank is None else self._rank
        cluster, origin = env.get("SLURM_CLUSTER_NAME", ""), env.get("SLURM_SUBMIT_DIR", "")
        self.name = default_name("slurm", cluster, number, origin)
        self.launch = f"{cluster} {self._restarts} {env.get('SLURM_JOB_START_TIME', '')}"
        self.restarted = self._restarts != "0"
        self.in_step = bool(env.get("SLURM_STEP_ID"))
        # An array stays on the cluster that it was submitted to.
        if not index and number.isdecimal() and int(number) >> _LOCAL_ID_BITS:
            ending = re.escape(default_name("", "", number, origin))
            self.federated = re.compile(rf"slurm-.+-{ending}")
            self.restarted = self.restarted or None

    def default_names(self, warn: Callable[[str], None]) -> list[str]:
        as_task = self.job_name(None)
        if not self._may_be_child:
            return [as_task]
        env = {name: value for name, value in self._env.items() if "SLURM_ARRAY_" not in name}
        as_child = Slurm(env).job_name(None)
        try:
            is_child = _asking(self._is_child)
        except CheckpointError as error:
            if isinstance(error, Unavailable):
                warn(
                    f"cannot ask Slurm whether this is task {self._id}, or a job that the task "
                    f"has submitted ({error}); such a job should be given a JOB"
                )
            return [as_child, as_task]
        return [as_child if is_child else as_task]

    def _is_child(self, timeout: float) -> bool:
        if self._may_be_child:
            own = self._env["SLURM_JOB_ID"]
            shown = _scontrol(timeout, "show", "job", own).split()
            self._may_be_child = False
            if f"JobId={own}" in shown and not any(w.startswith("ArrayJobId=") for w in shown):
                self._id = own
        return "_" not in self._id

    def is_evicting(self) -> bool:
        # During a preemption's grace, only the steps that srun started are told.
        with suppress(CheckpointError):
            job = _asking(self._show_job)
            return job.preempted or job.state == "COMPLETING"
        return False

    def requeue(
        self, left: Callable[[], float | None], had: Collection[int] = ()
    ) -> RequeueOutcome:
        until = time.monotonic() + _REQUEUE_SECONDS

        def seconds() -> float:
            return until - time.monotonic() if (given := left()) is None else given

        try:
            return _retrying(self._requeue, seconds)
        except CheckpointError as error:
            return RequeueOutcome(
                f"cannot requeue Slurm job {self._id} ({error}), so submit it again with --requeue"
            )

    def _requeue(self, timeout: float) -> RequeueOutcome:
        """Each try looks first, since one that timed out may have worked."""
        job = self._show_job(timeout)
        # A count above Slurm's own is inherited from the job that submitted this one.
        if self._restarts.isdecimal() and job.restarts not in (0, int(self._restarts)):
            return RequeueOutcome(f"Slurm has requeued job {self._id}")
        # A requeue would revive a cancelled job.
        if job.state != "RUNNING" and job.reason != "TimeLimit":
            ended = f"Slurm job {self._id} was {'preempted' if job.preempted else 'cancelled'}"
            return RequeueOutcome(f"{ended}, and is not requeued", 128 + signal.SIGTERM)
        _scontrol(timeout, "requeue", self._id)
        return RequeueOutcome(f"requeued Slurm job {self._id}")

    def _show_job(self, timeout: float) -> _SlurmJob:
        self._is_child(timeout)
        shown = _scontrol(timeout, "show", "job", self._id)
        # The job's name comes first, and may hold any text.
        shown = shown[max(shown.find(" UserId="), 0) :]
        fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", shown)))
        if "JobState" not in fields or not fields.get("Restarts", "").isdecimal():
            raise Unavailable("scontrol does not show its state")
        preempted = fields.get("PreemptTime", "None") != "None"
        restarts = int(fields["Restarts"])
        return _SlurmJob(fields["JobState"], fields.get("Reason", ""), restarts, preempted)


def _asking(attempt: Callable[[float], T]) -> T:
    """Three times, since the job waits for the answer."""
    for pause in islice(pauses(0.2, 5.0, jitter=True), 2):
        with suppress(Unavailable):
            return attempt(_LONGEST_CALL / 2)
        time.sleep(pause)
    return attempt(_LONGEST_CALL)


def _retrying(attempt: Callable[[float], T], left: Callable[[], float]) -> T:
    """At least twice, since the last store may have used up the time."""
    back_off = pauses(0.2, 5.0, jitter=True)
    while True:
        with suppress(Unavailable):
            # One call that hangs must leave time for another.
            return attempt(min(max(left() / 2, _SHORTEST_CALL), _LONGEST_CALL))
        time.sleep(min(next(back_off), max(left(), 0)))
        if left() <= 0:
            return attempt(_SHORTEST_CALL)


def _scontrol(timeout: float, *arguments: str) -> str:
    return call("scontrol", *arguments, timeout=timeout, refusals=_REFUSALS)
