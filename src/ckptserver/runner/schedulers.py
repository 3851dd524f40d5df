"""What differs between schedulers: a job's identity, and how it gets back into the queue."""

import os
import re
import signal
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from ..model.blocks import digest_of
from ..model.errors import CheckpointError, Invalid, local_failure, reason
from ..system.disk import durable
from .signals import all_blocked

REQUEUE_STATUS = 99
_SCONTROL_SECONDS = 20


class RequeueOutcome(NamedTuple):
    status: int
    sentence: str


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
        # So the name that one task printed resumes the whole array.
        return (
            re.sub(r"(\.task\d+)?(\.rank\d+)?$", "", name) + self.task
            if name and self.task
            else name
        )

    def is_evicting(self) -> bool:
        """Whether the program may have had a warning that `ckpt run` has not."""
        return False

    def requeue(self) -> RequeueOutcome:
        return RequeueOutcome(REQUEUE_STATUS, "exit 99 asks to be run again")


def _name(kind: str, cluster: str, number: str, origin: str) -> str:
    """Ids are used again, so where the job was submitted is part of its name."""
    words = (kind, cluster, number, digest_of(os.fsencode(origin)).hex()[:8])
    return "-".join(re.sub(r"[^\w.@-]", "_", word, flags=re.A) for word in words if word)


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
        self.name = _name("slurm", cluster, number, origin)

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
                return RequeueOutcome(REQUEUE_STATUS, f"Slurm has requeued job {self._id}")
            # A requeue would revive a cancelled job.
            if job.state != "RUNNING" and job.reason != "TimeLimit":
                ended = f"Slurm job {self._id} was {'preempted' if job.preempted else 'cancelled'}"
                return RequeueOutcome(128 + signal.SIGTERM, f"{ended}, and is not requeued")
            _scontrol("requeue", self._id)
        except CheckpointError as error:
            return RequeueOutcome(
                REQUEUE_STATUS,
                f"cannot requeue Slurm job {self._id} ({error}), so submit it again with --requeue",
            )
        return RequeueOutcome(REQUEUE_STATUS, f"requeued Slurm job {self._id}")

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


class GridEngine(Scheduler):
    fatal_warnings = (signal.SIGUSR1, signal.SIGUSR2)

    def __init__(self, env: Mapping[str, str]) -> None:
        cluster = env.get("SGE_CLUSTER_NAME") or env.get("SGE_CELL", "")
        self.name = _name("sge", cluster, env["JOB_ID"], env.get("SGE_O_WORKDIR", ""))
        if (index := env.get("SGE_TASK_ID", "")).isdecimal():
            self.task = f".task{index}"

    def requeue(self) -> RequeueOutcome:
        return RequeueOutcome(
            REQUEUE_STATUS, "exit 99 has Grid Engine requeue it, unless it was deleted"
        )


class HTCondor(Scheduler):
    def __init__(self, env: Mapping[str, str]) -> None:
        path = env["_CONDOR_JOB_AD"]
        try:
            text = os.fsdecode(durable.read_file(path))
        except OSError as error:
            raise local_failure("read HTCondor's job ad", path, error) from None
        pairs = (line.partition("=") for line in text.splitlines())
        ad = {key.strip().lower(): value.strip().strip('"') for key, _, value in pairs}
        if ad.get("procid", "0") != "0" or ad.get("totalsubmitprocs", "1") != "1":
            self.task = f".task{ad.get('procid', '0')}"
        # With file transfer the starter points Iwd at the sandbox, which changes with each run.
        origin = ad.get("origiwd") or ad.get("iwd", "")
        if origin == env.get("_CONDOR_SCRATCH_DIR"):
            origin = ""
        if "clusterid" in ad:
            schedd = ad.get("globaljobid", "").partition("#")[0]
            self.name = _name("condor", schedd, ad["clusterid"], origin)


def detect(env: Mapping[str, str]) -> Scheduler:
    # HTCondor first: its pilots run inside the jobs of other schedulers.
    if env.get("_CONDOR_JOB_AD"):
        return HTCondor(env)
    if env.get("SLURM_JOB_ID"):
        return Slurm(env)
    if env.get("JOB_ID") and not {"SGE_TASK_ID", "SGE_O_WORKDIR", "SGE_CELL"}.isdisjoint(env):
        return GridEngine(env)
    return Scheduler()
