"""Slurm, which is asked through scontrol."""

import re
import signal
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from ...model.errors import CheckpointError, reason
from ..signals import all_blocked
from .base import RequeueOutcome, Scheduler, default_name

_SCONTROL_SECONDS = 20


class _SlurmJob(NamedTuple):
    state: str
    reason: str
    restarts: int
    preempted: bool


class Slurm(Scheduler):
    def __init__(self, env: Mapping[str, str]) -> None:
        self._id = number = env["SLURM_JOB_ID"]
        self._restarts = env.get("SLURM_RESTART_COUNT", "0")
        if index := env.get("SLURM_ARRAY_TASK_ID"):
            number = env.get("SLURM_ARRAY_JOB_ID", number)
            # One task has the array's own id, which to scontrol means every task.
            self._id, self.task = f"{number}_{index}", f".task{index}"
        if env.get("SLURM_STEP_NUM_TASKS", "1") != "1":
            self.task += f".rank{env.get('SLURM_PROCID', '')}"
        cluster, origin = env.get("SLURM_CLUSTER_NAME", ""), env.get("SLURM_SUBMIT_DIR", "")
        self.name = default_name("slurm", cluster, number, origin)

    def is_evicting(self) -> bool:
        # During a preemption's grace, only the steps that srun started are told.
        try:
            job = self._show_job()
        except CheckpointError:
            return False
        return job.preempted or job.state == "COMPLETING"

    def requeue(self) -> RequeueOutcome:
        try:
            job = self._show_job()
            if self._restarts.isdecimal() and job.restarts > int(self._restarts):
                return RequeueOutcome(f"Slurm has requeued job {self._id}")
            # A requeue would revive a cancelled job.
            if job.state != "RUNNING" and job.reason != "TimeLimit":
                ended = f"Slurm job {self._id} was {'preempted' if job.preempted else 'cancelled'}"
                return RequeueOutcome(f"{ended}, and is not requeued", 128 + signal.SIGTERM)
            _scontrol("requeue", self._id)
        except CheckpointError as error:
            return RequeueOutcome(
                f"cannot requeue Slurm job {self._id} ({error}), so submit it again with --requeue"
            )
        return RequeueOutcome(f"requeued Slurm job {self._id}")

    def _show_job(self) -> _SlurmJob:
        shown = _scontrol("show", "job", self._id)
        # The job's name comes first, and may hold any text.
        shown = shown[max(shown.find(" UserId="), 0) :]
        fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", shown)))
        if "JobState" not in fields or not fields.get("Restarts", "").isdecimal():
            raise CheckpointError("scontrol does not show its state")
        preempted = fields.get("PreemptTime", "None") != "None"
        restarts = int(fields["Restarts"])
        return _SlurmJob(fields["JobState"], fields.get("Reason", ""), restarts, preempted)


def _scontrol(*arguments: str) -> str:
    try:
        with all_blocked():  # a requeue is answered at once by TERM
            done = subprocess.run(
                ["scontrol", *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_SCONTROL_SECONDS,
            )
    except OSError as error:
        raise CheckpointError(f"scontrol: {reason(error)}") from None
    except subprocess.TimeoutExpired:
        raise CheckpointError("scontrol does not answer") from None
    if done.returncode:
        raise CheckpointError(f"scontrol: {' '.join((done.stderr or done.stdout).split())}")
    return done.stdout
