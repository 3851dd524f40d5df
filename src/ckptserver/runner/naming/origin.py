"""Telling the program of a `ckpt run` from a job that it has submitted, which inherits as much."""

import json
import os
from contextlib import suppress

_VARIABLE = "CKPT_RUN_ORIGIN"
_JOB_IDS = ("SLURM_JOB_ID", "SGE_JOB_SPOOL_DIR", "PBS_JOBID", "LSB_JOBID", "OAR_JOB_ID")


def export() -> None:
    os.environ[_VARIABLE] = json.dumps([os.environ.get(name) for name in _JOB_IDS])


def is_inherited() -> bool:
    """An id that is missing proves nothing: containers drop them, and srun adds them."""
    with suppress(ValueError, TypeError):
        pairs = zip(json.loads(os.environ.get(_VARIABLE, "")), _JOB_IDS, strict=False)
        return any(was and (os.environ.get(name) or was) != was for was, name in pairs)
    return False
