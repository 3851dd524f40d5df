"""What differs between schedulers: a job's identity, and how it gets back into the queue."""

import os
from collections.abc import Mapping
from contextlib import suppress

from ...model.errors import CheckpointError
from ...system.disk import durable
from ..workdir.outputs import ancestry
from .base import Scheduler
from .grid_engine import GridEngine
from .htcondor import HTCondor
from .kubernetes import JOB_UID, Kubernetes
from .lsf import LSF
from .pbs import PBS
from .slurm import Slurm

_STARTERS = {
    b"condor_starter": HTCondor,
    b"slurmstepd": Slurm,
    b"sge_shepherd": GridEngine,
    b"pbs_mom": PBS,
    b"sbatchd": LSF,
    b"res": LSF,
}


def detect(env: Mapping[str, str]) -> Scheduler:
    """A job inherits the variables of the job that has submitted it, or that it runs inside."""
    # HTCondor first: its pilots run inside the jobs of other schedulers.
    signs = {
        HTCondor: env.get("_CONDOR_JOB_AD"),
        Slurm: env.get("SLURM_JOB_ID"),
        GridEngine: env.get("JOB_ID") and {"SGE_TASK_ID", "SGE_O_WORKDIR", "SGE_CELL"} & set(env),
        PBS: env.get("PBS_JOBID"),
        LSF: env.get("LSB_JOBID"),
    }
    kinds: list[type[Scheduler]] = [kind for kind, sign in signs.items() if sign]
    if len(kinds) > 1 and kinds[0] is HTCondor and not os.path.exists(env["_CONDOR_JOB_AD"]):
        del kinds[0]
    if not kinds:  # a cluster may run in pods, but a pod inherits no variables from any job
        in_pod = env.get(JOB_UID) or env.get("KUBERNETES_SERVICE_HOST")
        return (Kubernetes if in_pod else Scheduler)(env)
    if "JOB_COMPLETION_INDEX" in env:  # a requeue may take the job to another of the cluster's pods
        env = {name: value for name, value in env.items() if name != "JOB_COMPLETION_INDEX"}
    if len(kinds) == 1:
        return kinds[0](env)
    scheduler = (_nearest(kinds) or kinds[0])(env)
    if not isinstance(scheduler, kinds[0]):
        with suppress(CheckpointError):
            scheduler.outer = kinds[0](env)
    return scheduler


def _nearest(kinds: list[type[Scheduler]]) -> type[Scheduler] | None:
    """The one that has started this process."""
    with suppress(OSError):
        for pid in ancestry():
            if (kind := _STARTERS.get(durable.read_file(b"/proc/%s/comm" % pid).strip())) in kinds:
                return kind
    return None
