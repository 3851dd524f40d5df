"""What differs between schedulers: a job's identity, and how it gets back into the queue."""

from collections.abc import Mapping

from .base import Scheduler
from .grid_engine import GridEngine
from .htcondor import HTCondor
from .slurm import Slurm


def detect(env: Mapping[str, str]) -> Scheduler:
    # HTCondor first: its pilots run inside the jobs of other schedulers.
    if env.get("_CONDOR_JOB_AD"):
        return HTCondor(env)
    if env.get("SLURM_JOB_ID"):
        return Slurm(env)
    if env.get("JOB_ID") and not {"SGE_TASK_ID", "SGE_O_WORKDIR", "SGE_CELL"}.isdisjoint(env):
        return GridEngine(env)
    return Scheduler()
