"""What the keeper runs beside the program, from its start or restart to its end."""

import math
import os
from collections.abc import Callable, Mapping

from ....model.errors import CheckpointError
from ..host import Host
from . import gaps
from .coordinator import Coordinator
from .log import Log
from .wire import LOOPBACK

PATIENCE_SECONDS = 15
_FAILED = 70  # and not 99, which would ask for a requeue
_USERS_SETTINGS = ("DMTCP_SIGCKPT", "DMTCP_PLUGIN", "DMTCP_ALLOC_PLUGIN", "DMTCP_DL_PLUGIN")


class Session:
    def __init__(self, host: Host, restarting: int) -> None:
        self.host, self.coordinator = host, Coordinator(restarting)
        self.log = Log(host.private / "dmtcp.log")
        self.plugin = host.scratch / "plugin.so"
        self.flags = [
            *("--join-coordinator", "--coord-host", LOOPBACK),
            *("--coord-port", str(self.coordinator.port)),
            *("--ckptdir", str(host.scratch), "--tmpdir", str(host.private)),
        ]
        host.attend(self.coordinator.fileno(), self.coordinator.serve)
        host.attend(self.log.fd, self.log.read)

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        return {
            **{k: v for k, v in env.items() if k in _USERS_SETTINGS or not k.startswith("DMTCP_")},
            "DMTCP_DISABLE_PRGNAME_PREFIX": "1",
            "DMTCP_FAIL_RC": str(_FAILED),
            "DMTCP_LOG_FILE": os.devnull,
            "JALIB_STDERR_PATH": str(self.log.path),
        }

    def wait(self, done: Callable[[], object], seconds: float = math.inf) -> bool:
        """Raises if the program ends first."""
        host = self.host
        is_done = host.wait(lambda: done() or host.status is not None, seconds)
        if host.status is None or done():
            return is_done
        if error := self.log.error():
            raise CheckpointError(f"DMTCP says: {error}")
        how = f"exited {host.status}" if host.status >= 0 else f"died of signal {-host.status}"
        raise CheckpointError(f"it {how}")

    def wait_while_busy(self, done: Callable[[], object]) -> bool:
        """For as long as any process reads or writes its image, and a while longer.

        Seconds are counted one by one, since the whole job may be suspended meanwhile.
        """
        idle = 0
        while idle < PATIENCE_SECONDS:
            if self.wait(done, 1):
                return True
            is_busy = any(gaps.is_busy(each.pid) for each in gaps.members())
            idle = 0 if is_busy and not self.coordinator.is_suspending else idle + 1
        return False
