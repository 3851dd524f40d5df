"""IBM's LSF, which ends a job with INT, TERM and KILL."""

import os
import signal
from collections.abc import Callable, Collection, Mapping

from .base import RequeueOutcome, Scheduler, deadline_within, default_name
from .commands import look_up


class LSF(Scheduler):
    def __init__(self, env: Mapping[str, str]) -> None:
        super().__init__(env)
        self._id = env["LSB_JOBID"]
        self._requeued_by = env.get("LSB_EXIT_REQUEUE", "").split()
        origin = f"{env.get('LSB_SUB_HOST', '')}:{env.get('LS_SUBCWD', '')}"
        self.name = default_name("lsf", "", self._id, origin)
        self.launch = f"{env.get('LS_JOBPID', '')} {env.get('LSB_MCPU_HOSTS', '')}"
        # A rerun or a migration sets this, but a requeue does not.
        self.restarted = env.get("LSB_RESTART") == "Y" or None
        # The file is named after the time of submission.
        self.submission = os.path.basename(env.get("LSB_JOBFILENAME", ""))
        self.more_warnings = (signal.SIGURG,)
        self.fatal_warnings = (signal.SIGUSR2, signal.SIGXCPU)
        if env.get("LSB_INTERACTIVE") != "Y":  # where INT may well be a Ctrl-C
            self.more_warnings += (signal.SIGINT,)
            self.fatal_warnings += (signal.SIGINT,)

    def deadlines(self) -> dict[int, float]:
        interval = look_up("bparams", "-a").get("JOB_TERMINATE_INTERVAL", "")
        # TERM follows after one interval, and KILL after another.
        return {signal.SIGINT: deadline_within(2 * int(interval))} if interval.isdecimal() else {}

    def requeue(
        self, left: Callable[[], float | None], had: Collection[int] = ()
    ) -> RequeueOutcome:
        # LSF goes by the exit status alone, so 99 could revive a job after bkill.
        if signal.SIGINT in had:
            return RequeueOutcome(
                f"LSF is ending job {self._id}, and runs it again only if it was requeued",
                128 + signal.SIGINT,
            )
        if "99" in self._requeued_by:
            return RequeueOutcome("exit 99 has LSF requeue it")
        return RequeueOutcome("exit 99 has LSF requeue it if it was submitted with -Q 99")
