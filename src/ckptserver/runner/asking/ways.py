"""The ways to ask for a save."""

import os
import signal
import subprocess
import time
from typing import Protocol

from ..options import RunOptions
from ..processes import launchers
from ..processes.child import Child
from ..processes.tree import Process

_SECOND_LOOK_SECONDS = 0.02
_START_SECONDS = 3.0  # for what a script starts to install its handler


class Way(Protocol):
    def ask(self) -> bool:
        """False if it cannot be done just now."""

    def trouble(self) -> str | None:
        """Why the program has not been asked, with the cure."""


class BySignal:
    """It goes to the uppermost processes that handle it, since it would kill any other."""

    def __init__(self, child: Child, options: RunOptions, number: signal.Signals) -> None:
        self._child = child
        self._program = options.command[0]
        self._number = number
        self._is_unhandled = False
        self._started = time.monotonic()

    def ask(self) -> bool:
        members = self._child.members()
        found = launchers.among(members)
        pids = {each.pid for each in members}

        def listeners(process: Process) -> list[Process]:
            def below(children: list[Process]) -> list[list[Process]]:
                return [listeners(each) for each in children]

            if launcher := found.get(process.pid):  # it passes the signal on to every rank
                is_ready = all(below(launcher.ranks)) and (
                    launcher.ranks or launcher.has_remote_ranks
                )
                return [process] if is_ready else []
            children = [each for each in members if each.parent == process.pid]
            lower = [each for some in below(children) for each in some]
            # With a trap on EXIT, bash catches every signal that would kill it, and then dies.
            may_die = process.name == "bash" and process.handles(signal.SIGSYS)
            if may_die and (lower or time.monotonic() < self._started + _START_SECONDS):
                return lower
            return [process] if self._listens(process) else lower

        targets = [each for top in members if top.parent not in pids for each in listeners(top)]
        for each in targets:
            self._child.deliver(each, self._number, members)
        self._is_unhandled = not targets
        return bool(targets)

    def _listens(self, process: Process) -> bool:
        if process.handles(self._number) or process.awaits_signals():
            return True
        if not process.blocks(self._number):
            return False
        time.sleep(_SECOND_LOOK_SECONDS)  # starting a thread or a process blocks all for a moment
        return process.blocks(self._number)

    def trouble(self) -> str | None:
        if self._is_unhandled:
            return (
                f"{self._program} does not handle {self._number.name}, so it was not sent; correct "
                "--save-signal, or use --image if the program cannot save"
            )
        return None


class ByCommand:
    def __init__(self, child: Child, text: str, folder: str) -> None:
        self._child = child
        self._text = text
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self) -> bool:
        if self._process and self._process.poll() is None:
            return False
        self._process = self._child.start_beside(["/bin/sh", "-c", self._text], self._folder)
        return True

    def trouble(self) -> str | None:
        if status := self._process and self._process.poll():
            how = f"exited {status}" if status > 0 else f"was killed ({signal.strsignal(-status)})"
            return f"--save-command {how}; try it by hand in {self._folder}"
        return None


def chosen(child: Child, options: RunOptions, folder: bytes) -> Way | None:
    if options.save_signal:
        return BySignal(child, options, options.save_signal)
    if options.save_command:
        return ByCommand(child, options.save_command, os.fsdecode(folder))
    return None
