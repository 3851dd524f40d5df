"""The variables that tell the tasks of an array, and the ranks of a launcher, from each other."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class _Index(NamedTuple):
    variable: str
    total: str | None = None
    """The variable that says how many there are. One alone needs no index."""
    alone: str | None = None
    """The first one's value, which a job outside any array has too."""
    none: str | None = None
    """The value that only a job outside any array has."""


_TASKS = (
    _Index("SLURM_ARRAY_TASK_ID"),
    _Index("SGE_TASK_ID"),
    _Index("PBS_ARRAY_INDEX"),  # PBS Pro and OpenPBS
    _Index("PBS_ARRAYID"),  # Torque
    _Index("MOAB_JOBARRAYINDEX"),
    _Index("LSB_JOBINDEX", none="0"),  # LSF
    _Index("OAR_ARRAY_INDEX", alone="1"),
    _Index("PJM_BULKNUM"),  # Fujitsu's Technical Computing Suite
    _Index("FLUX_JOB_CC"),
    _Index("JOB_COMPLETION_INDEX"),  # Kubernetes
    _Index("AWS_BATCH_JOB_ARRAY_INDEX"),
    _Index("BATCH_TASK_INDEX", "BATCH_TASK_COUNT"),  # Google's Batch
    _Index("CLOUD_RUN_TASK_INDEX", "CLOUD_RUN_TASK_COUNT"),
)
# Innermost first: mpirun starts its helpers through srun, so its ranks share Slurm's numbers.
_RANKS = (
    _Index("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    _Index("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    _Index("PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI
    _Index("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    _Index("PMIX_RANK", alone="0"),
    _Index("PALS_RANKID", alone="0"),  # Cray's launchers
    _Index("ALPS_APP_PE", alone="0"),
)


def _values(table: Iterable[_Index], env: Mapping[str, str]) -> list[str]:
    values = (
        env[index.variable]
        for index in table
        if env.get(index.variable, "").isdecimal()
        and env[index.variable] not in (index.alone, index.none)
        and env.get(index.total or "") != "1"
    )
    # Schedulers copy their index into each other's variables, for scripts that were ported.
    return list(dict.fromkeys(values))


def tasks(env: Mapping[str, str]) -> list[str]:
    """More than one where an array runs inside a task of another scheduler's array."""
    return _values(_TASKS, env)


def rank(env: Mapping[str, str]) -> str | None:
    return next(iter(_values(_RANKS, env)), None)


def may_be_first(env: Mapping[str, str]) -> bool:
    """Whether this may be the one task or rank of many that gets no index."""
    return any(env.get(each.variable, "") == each.alone for each in (*_TASKS, *_RANKS))
