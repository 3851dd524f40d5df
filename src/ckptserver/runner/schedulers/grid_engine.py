"""Grid Engine."""

import signal
from collections.abc import Mapping

from .base import RequeueOutcome, Scheduler, default_name


class GridEngine(Scheduler):
    fatal_warnings = (signal.SIGUSR1, signal.SIGUSR2)

    def __init__(self, env: Mapping[str, str]) -> None:
        cluster = env.get("SGE_CLUSTER_NAME") or env.get("SGE_CELL", "")
        self.name = default_name("sge", cluster, env["JOB_ID"], env.get("SGE_O_WORKDIR", ""))
        if (index := env.get("SGE_TASK_ID", "")).isdecimal():
            self.task = f".task{index}"

    def requeue(self) -> RequeueOutcome:
        return RequeueOutcome("exit 99 has Grid Engine requeue it, unless it was deleted")
