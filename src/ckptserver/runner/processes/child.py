"""The user's program, with all that it starts. None of that outlives `ckpt run`."""

import os
import resource
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ...model.errors import CheckpointError, reason
from ...system.process import adopt_orphans
from ..signals import all_blocked
from . import launchers, tree

RESTART_STATUS = 85
# The exit statuses with which a program says that its folder is whole.
WHOLE = (0, RESTART_STATUS)
_GRACE_SECONDS = 2
_USERS_FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)


class CannotRun(CheckpointError):
    exit_status = 127


class Child:
    def __init__(
        self,
        command: list[str],
        folder: str,
        env: Mapping[str, str],
        actions: Mapping[int, signal.Handlers],
        blocked: Iterable[int] = (),
    ) -> None:
        self.orphans: dict[int, int] = {}
        """The statuses of the orphans that have outlived the first process, by pid."""
        self.before_signal: set[int] = set()
        """The processes that there were when the program was told to stop."""
        self.hurried: str | None = None
        """A launcher that has had to be aborted, and so gives its ranks no time."""
        self._mark = tree.new_mark()
        self._killed = False
        self._pauses = 0
        self._statuses = deque[tuple[int, int]](maxlen=1000)
        self._beside: list[subprocess.Popen[bytes]] = []
        adopt_orphans()

        def prepare() -> None:
            tree.take_mark(self._mark)
            resource.setrlimit(resource.RLIMIT_NOFILE, _USERS_FILE_LIMIT)
            for number, action in actions.items():
                with suppress(OSError):  # KILL and STOP have no choice
                    signal.signal(number, action)
            signal.pthread_sigmask(signal.SIG_BLOCK, blocked)

        with all_blocked():
            self._guard = subprocess.Popen(
                [sys.executable, "-IS", tree.__file__, str(self._mark)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
        self.group = self._guard.pid
        self._start: partial[subprocess.Popen[Any]] = partial(
            subprocess.Popen, env=env, process_group=self.group, preexec_fn=prepare
        )
        try:
            self._process: subprocess.Popen[bytes] = self._start(
                command,
                cwd=folder,
                # Outside the foreground, reading a terminal would stop it for ever.
                stdin=subprocess.DEVNULL if os.isatty(0) else None,
                close_fds=False,  # ours are not inherited, and MPI launchers pass on their own
            )
        except OSError as error:
            self._guard.communicate()
            if error.filename == folder:
                raise CannotRun(f"cannot run {command[0]} in {folder}: {reason(error)}") from None
            where = (
                "" if os.path.isabs(command[0]) else f"; it is run in {folder}, so give its path"
            )
            raise CannotRun(f"cannot run {command[0]}: {reason(error)}{where}") from None

    def start_beside(self, command: list[str], folder: str) -> "subprocess.Popen[bytes]":
        """It counts as one of the program's processes, and has that one's pid in CKPT_PID."""
        env = {**self._start.keywords["env"], "PWD": folder, "CKPT_PID": str(self._process.pid)}
        process = self._start(command, cwd=folder, env=env, stdin=subprocess.DEVNULL)
        self._beside = [*(each for each in self._beside if each.returncode is None), process]
        return process

    def poll(self) -> int | None:
        """Its exit status, or minus the signal that killed it."""
        return self._process.poll()

    def reap(self) -> bool:
        """Collect every child of this process that has ended. Returns whether there was one."""
        started = (self._process, self._guard, *self._beside)
        own = {each.pid: each for each in started if each.returncode is None}
        reaped = False
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                reaped, pid = True, ended.si_pid
                if pid in own:
                    own.pop(pid).wait()
                    continue
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                self._statuses.append((pid, status))
                if self.poll() is not None:
                    self.orphans[pid] = status
        return reaped

    def status_of(self, pid: int) -> int | None:
        """If it has ended lately, and this process has reaped it."""
        self.reap()
        started = {each.pid: each.returncode for each in (self._process, *self._beside)}
        return (dict(self._statuses) | started).get(pid)

    def members(self) -> list[tree.Process]:
        """All of the program's processes that still run."""
        found = tree.members(self._mark, self.group)
        self.reap()
        return found

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The group goes first, since finding the other processes takes a while."""
        others: list[tree.Process] = []
        self._pauses += 1
        try:
            if self._pauses == 1:
                self._signal_group(signal.SIGSTOP)
                self._guard.send_signal(signal.SIGCONT)
                others = [each for each in self.members() if each.group != self.group]
            for each in others:
                each.send(signal.SIGSTOP)
            yield
        finally:
            self._pauses -= 1
            if not (self._pauses or self._killed):
                for each in others:
                    each.send(signal.SIGCONT)
                self._signal_group(signal.SIGCONT)

    @property
    def is_paused(self) -> bool:
        return bool(self._pauses)

    def _signal_group(self, number: int) -> None:
        if self._guard.returncode is None:  # or else the number may be another's by now
            with suppress(OSError):
                os.killpg(self.group, number)

    def note_members(self) -> None:
        """What starts from now on may be part of a save."""
        self.before_signal = {each.pid for each in self.members()}

    def signal_once(self, number: int) -> None:
        """Schedulers signal every process of a job, and many programs abort at a second signal."""
        if not self.has_had(number):
            members = self.members()
            if first := next((each for each in members if each.pid == self._process.pid), None):
                self.deliver(first, number, members)
            else:  # there is no /proc
                self._process.send_signal(number)

    def deliver(self, process: tree.Process, number: int, members: list[tree.Process]) -> set[int]:
        """For a launcher, it goes to the ranks. Returns the processes that have it."""
        if (launcher := launchers.among(members).get(process.pid)) is None:
            process.send(number)
            return {process.pid}
        if not launcher.pass_on(number) and launcher.has_remote_ranks:
            self.hurried = process.name
        return {process.pid, *(each.pid for each in launcher.ranks)}

    def has_had(self, number: int) -> bool:
        """Whether someone has sent this signal to the whole group."""
        assert self._guard.stdin is not None
        assert self._guard.stdout is not None
        with suppress(BrokenPipeError):
            self._guard.stdin.write(bytes([number]))
        return bool(self._guard.stdout.read(1) == b"\1")

    def terminate(self) -> None:
        """A launcher such as mpirun needs a moment to take along its ranks on other hosts."""
        had = self.has_had(signal.SIGTERM)
        found = {each.pid: each for each in self.members()}
        quitting = self._quit_launchers()
        if not (had or self._process.pid in quitting):
            self._process.send_signal(signal.SIGTERM)
        for each in found.values():
            is_orphan = each.parent not in found and each.pid not in (self._process.pid, *quitting)
            if is_orphan and not (had and each.group == self.group):
                each.send(signal.SIGTERM)
        self._wait_for_all()

    def _quit_launchers(self) -> dict[int, launchers.Launcher]:
        found = launchers.among(self.members())
        for each in found.values():
            each.process.send(each.quit_signal)
            each.process.send(signal.SIGCONT)
        return found

    def stop(self) -> None:
        """When its work is safe. Only a launcher gets to clean up, since it has remote ranks."""
        if quitting := self._quit_launchers():
            time.sleep(0.05)  # or mpirun would report the death of its ranks as a crash
            for rank in (rank for each in quitting.values() for rank in each.ranks):
                rank.send(signal.SIGKILL)
            until = time.monotonic() + 2 * _GRACE_SECONDS
            while time.monotonic() < until and any(e.pid in quitting for e in self.members()):
                time.sleep(0.02)
        self.kill()

    def kill(self) -> None:
        """With all that it has left running, which might write to the folder."""
        if not self._killed:
            self._killed = True
            tree.kill_all(self._mark, self.group)
            self._process.kill()
            self._guard.communicate()
            self._process.wait()
            self._wait_for_all()

    def _wait_for_all(self) -> None:
        until = time.monotonic() + _GRACE_SECONDS
        while (self.members() or self.poll() is None) and time.monotonic() < until:
            time.sleep(0.02)
