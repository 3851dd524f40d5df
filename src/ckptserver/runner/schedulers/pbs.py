"""OpenPBS, PBS Professional and Torque."""

import os
import re
import signal
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from .base import RequeueOutcome, Scheduler, deadline_within, default_name
from .commands import look_up

_USUAL_KILL_DELAY = "10"


class PBS(Scheduler):
    def __init__(self, env: Mapping[str, str]) -> None:
        super().__init__(env)
        self._id, self._queue = env["PBS_JOBID"], env.get("PBS_QUEUE", "")
        self._is_torque = env.get("PBS_VERSION", "").startswith("TORQUE")
        # As in 17.head, or 17[3].head for a task of an array.
        number, _, server = re.sub(r"\[\d*\]", "", self._id).partition(".")
        origin = env.get("PBS_O_WORKDIR", "")
        self.name = default_name("pbs", server.partition(".")[0], number, origin)
        self.in_step = env.get("PBS_NODENUM", "0") != "0"
        self.launch = env.get("PBS_JOBCOOKIE", "")
        with suppress(KeyError, OSError):
            self.launch += f" {os.stat(env['PBS_NODEFILE']).st_mtime_ns}"

    def default_names(self, warn: Callable[[str], None]) -> list[str]:
        job = look_up("qstat", "-f", self._id)
        runs = job.get("start_count" if self._is_torque else "run_count", "")
        # Never False, since the requeue of a whole array starts its counts again.
        self.restarted = (runs.isdecimal() and int(runs) > 1) or None
        return super().default_names(warn)

    def requeue(
        self, left: Callable[[], float | None], had: Collection[int] = ()
    ) -> RequeueOutcome:
        # Users may not call qrerun, which would also revive a job that is being deleted.
        return RequeueOutcome(
            f"unless PBS requeues job {self._id}, which exit 99 alone does not bring about, submit "
            "it again with its name"
        )

    def deadlines(self) -> dict[int, float]:
        # Torque's delay depends on why it ends the job.
        queue = {} if self._is_torque else look_up("qstat", "-Qf", self._queue)
        delay = queue.get("kill_delay", _USUAL_KILL_DELAY) if queue else ""
        return {signal.SIGTERM: deadline_within(int(delay))} if delay.isdecimal() else {}
