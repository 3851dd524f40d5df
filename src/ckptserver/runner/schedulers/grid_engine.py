"""Grid Engine."""

import os
import signal
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from .base import RequeueOutcome, Scheduler, default_name


class GridEngine(Scheduler):
    fatal_warnings = (signal.SIGUSR1, signal.SIGUSR2)

    def __init__(self, env: Mapping[str, str]) -> None:
        super().__init__(env)
        cluster = env.get("SGE_CLUSTER_NAME") or env.get("SGE_CELL", "")
        self.name = default_name("sge", cluster, env["JOB_ID"], env.get("SGE_O_WORKDIR", ""))
        if (index := env.get("SGE_TASK_ID", "")).isdecimal():
            self.task = f".task{index}"
        # RESTARTED is no counter, and is 0 again once an error state has been cleared.
        self.launch = env.get("RESTARTED", "0")
        self.restarted = self.launch != "0" or None
        with suppress(KeyError, OSError):
            self.launch += f" {os.stat(env['SGE_JOB_SPOOL_DIR'] + '/pe_hostfile').st_mtime_ns}"

    def requeue(
        self, left: Callable[[], float | None], had: Collection[int] = ()
    ) -> RequeueOutcome:
        return RequeueOutcome("exit 99 has Grid Engine requeue it, unless it was deleted")
