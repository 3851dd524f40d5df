"""What the keeper offers an engine: starting the program and commands, and waiting for them."""

import math
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...model.errors import reason
from ...system.process import adopt_orphans
from ..processes.child import CannotRun
from ..workdir.held import HELD_PREFIX
from .shield import SHIELDED, Shield

SCRATCH = HELD_PREFIX.decode() + "engine"
_LOOK_SECONDS = 0.005


class Host:
    """It has one thread. The program is served only inside `wait` and `run`, so block nowhere else.

    The keeper ignores the scheduler's warnings, and the commands that it runs inherit that.
    """

    def __init__(
        self, folder: str, cwd: str, private: Path, isolated: bool, stdio: Sequence[int]
    ) -> None:
        self.folder = folder
        """DIR as the program sees it: the same in every run if `isolated`."""
        self.earlier_folder = folder
        """The same, for the run that took the image which is being restarted."""
        self.cwd = cwd
        self.private = private
        """An empty folder for small files, which goes with this run."""
        self.scratch = Path(folder, SCRATCH)
        """An empty folder in DIR, which is not stored."""
        self.isolated = isolated
        """Whether the keeper is process 1 of namespaces of its own."""
        self.stdio = stdio
        """Our descriptors for the program's 0, 1 and 2."""
        self.shield = Shield()
        self.pid = 0
        """Of the program's first process."""
        self.status: int | None = None
        """How that has ended."""
        self._helpers: dict[int, subprocess.Popen[bytes]] = {}
        self._attended: dict[int, Callable[[], object]] = {}
        self._woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def start(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        """Start the program's first process, behind the shield and in a session of its own."""
        (traced, tell_traced), (failure, tell_failure) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                self._become(command, env, is_traced=os.read(traced, 1) == b"\1")
            except OSError as error:
                os.write(tell_failure, reason(error).encode())
            finally:
                os._exit(CannotRun.exit_status)
        os.write(tell_traced, bytes([self.shield.cover(self.pid)]))
        for fd in (traced, tell_traced, tell_failure):
            os.close(fd)
        self.wait_readable(failure)
        with open(failure, "rb") as file:
            if cause := file.read():
                raise CannotRun(f"cannot run {command[0]}: {cause.decode()}")

    def _become(self, command: Sequence[str], env: Mapping[str, str], is_traced: bool) -> None:
        os.setsid()
        adopt_orphans()  # an engine may follow only the tree below this process
        for number, fd in enumerate(self.stdio):
            os.dup2(fd, number)
        for number in (signal.SIGPIPE, signal.SIGXFSZ, *(SHIELDED if is_traced else ())):
            signal.signal(number, signal.SIG_DFL)
        os.chdir(self.cwd)
        os.execvpe(command[0], list(command), env)

    def spawn(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        output: int = subprocess.DEVNULL,
        pass_fds: Sequence[int] = (),
        prepare: Callable[[], object] | None = None,
    ) -> subprocess.Popen[bytes]:
        """Start a helper, which is no part of the program. Read its `returncode`; do not wait."""
        helper = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=pass_fds,
            preexec_fn=prepare,
        )
        self._helpers[helper.pid] = helper
        return helper

    def run(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        prepare: Callable[[], object] | None = None,
    ) -> tuple[int, str]:
        """A helper's status, and what it has printed."""
        with tempfile.TemporaryFile(dir=self.private) as output:
            helper = self.spawn(command, env, output.fileno(), pass_fds, prepare)
            self.wait(lambda: helper.returncode is not None, look=math.inf)
            output.seek(0)
            return helper.returncode, output.read().decode(errors="replace")

    def kill_helpers(self) -> None:
        for pid in self._helpers:
            os.kill(pid, signal.SIGKILL)

    def attend(self, fd: int, callback: Callable[[], object]) -> None:
        """From now on, every wait calls this when `fd` is readable."""
        self._attended[fd] = callback

    def wait(
        self,
        done: Callable[[], object],
        seconds: float = math.inf,
        look: float = _LOOK_SECONDS,
        fds: Sequence[int] = (),
    ) -> bool:
        """Ask `done` whenever a process changes or one of `fds` is readable, and every `look`."""
        until, poll = time.monotonic() + seconds, select.poll()
        for fd in (self._woken, *fds, *self._attended):
            poll.register(fd, select.POLLIN)
        while True:
            with suppress(BlockingIOError):
                os.read(self._woken, 1 << 16)
            for pid, status in self.shield.serve():
                if pid in self._helpers:
                    self._helpers.pop(pid).returncode = status
                elif pid == self.pid and self.status is None:
                    self.status = status
            for fd, callback in self._attended.items():
                if is_readable(fd):
                    callback()
            if (is_done := bool(done())) or (rest := until - time.monotonic()) <= 0:
                return is_done
            poll.poll(min(rest, look, 60) * 1000)

    def wait_readable(self, fd: int) -> None:
        self.wait(lambda: is_readable(fd), look=math.inf, fds=[fd])

    def hold(self) -> None:
        """Bring all of the program to a standstill that no SIGCONT ends. `shield.let_go` does."""
        self.shield.hold(lambda done, seconds: self.wait(done, seconds, math.inf))


def is_readable(fd: int, seconds: float = 0) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(seconds * 1000))
