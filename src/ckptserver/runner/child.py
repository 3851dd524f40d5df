"""The user's program, in a process group that does not outlive `ckpt run`."""

import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

from ..model.errors import CheckpointError, reason
from .signals import all_blocked

_GRACE_SECONDS = 2
_USERS_FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)

# The group's leader, with all signals blocked. It says whether a signal has reached it, and kills
# the group when its input ends, as it does however `ckpt run` dies.
_GUARD = """\
import _signal, os
try:
    while asked := os.read(0, 1):
        os.write(1, bytes([asked[0] in _signal.sigpending()]))
finally:
    os.killpg(0, 9)
"""


class CannotRun(CheckpointError):
    exit_status = 127


class Child:
    def __init__(
        self,
        command: list[str],
        folder: str,
        env: Mapping[str, str],
        actions: Mapping[int, signal.Handlers],
    ) -> None:
        def prepare() -> None:
            resource.setrlimit(resource.RLIMIT_NOFILE, _USERS_FILE_LIMIT)
            for number, action in actions.items():
                with suppress(OSError):  # KILL and STOP have no choice
                    signal.signal(number, action)

        with all_blocked():
            self._guard = subprocess.Popen(
                [sys.executable, "-ISc", _GUARD],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
        try:
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env=env,
                # Outside the foreground, reading a terminal would stop it for ever.
                stdin=subprocess.DEVNULL if os.isatty(0) else None,
                close_fds=False,  # ours are not inherited, and MPI launchers pass on their own
                process_group=self._guard.pid,
                preexec_fn=prepare,
            )
        except OSError as error:
            self._guard.communicate()
            where = (
                "" if os.path.isabs(command[0]) else f"; it is run in {folder}, so give its path"
            )
            raise CannotRun(f"cannot run {command[0]}: {reason(error)}{where}") from None

    def poll(self) -> int | None:
        """Its exit status, or minus the signal that killed it."""
        return self._process.poll()

    def signal_once(self, number: int) -> None:
        """Schedulers signal every process of a job, and many programs abort at a second signal."""
        if not self.has_had(number):
            self._process.send_signal(number)

    def has_had(self, number: int) -> bool:
        """Whether someone has sent this signal to the whole group."""
        assert self._guard.stdin is not None
        assert self._guard.stdout is not None
        with suppress(BrokenPipeError):
            self._guard.stdin.write(bytes([number]))
        return bool(self._guard.stdout.read(1) == b"\1")

    def terminate(self) -> None:
        """A launcher such as mpirun needs a moment to take its ranks along."""
        self.signal_once(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)

    def kill(self) -> None:
        """With all that it has left running, which might write to the folder."""
        if self._guard.returncode is None:
            os.killpg(self._guard.pid, signal.SIGKILL)
            self._process.kill()  # it may have left the group
            self._guard.communicate()
            self._process.wait()
