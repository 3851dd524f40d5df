"""Open MPI's mpirun and Slurm's srun, which answer TERM by killing their ranks within seconds."""

import os
import re
import shutil
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress

from ...model.errors import CheckpointError
from ..schedulers.commands import call
from .tree import Process, read_proc, read_stat

_OPEN_MPI = ("orterun", "prterun", "prte")
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_SLURM_SECONDS = 5.0


def is_open_mpi(program: str) -> bool:
    """From version 5 on, mpirun is a program that turns into prterun."""
    folder, name = os.path.split(os.path.realpath(shutil.which(program) or program))
    return name in _OPEN_MPI or (name == "mpirun" and os.path.exists(f"{folder}/ompi_info"))


class Launcher:
    """As it stands, srun."""

    is_open_mpi = False
    quit_signal = signal.SIGTERM

    def __init__(self, process: Process, members: list[Process]) -> None:
        self.process = process
        self.ranks: list[Process] = []
        """Those that it runs itself, on this host."""
        self.has_remote_ranks = True

    def pass_on(self, number: int) -> bool:
        """Returns whether the ranks have the signal, and are left alone to answer it."""
        # Directly where that can be done, since an mpirun that is aborting passes on nothing.
        if (self.ranks or number not in _FORWARDED) and self._signal_ranks(number):
            return True
        self.process.send(self.quit_signal if number == signal.SIGTERM else number)
        return number in _FORWARDED

    def _signal_ranks(self, number: int) -> bool:
        job = re.search(rb"(?:^|\0)SLURM_JOB_ID=(\d+)", read_proc(self.process.pid, "environ"))
        host = re.escape(os.uname().nodename.partition(".")[0])
        mine = rf"^StepId=(\S+) .* SrunHost:Pid={host}(?:\.\S*)?:{self.process.pid}\b"
        with suppress(CheckpointError):
            shown = job and _slurm("scontrol", "--oneliner", "show", "step", job[1].decode())
            if steps := re.findall(mine, shown or "", re.M):
                _slurm("scancel", f"--signal={number}", *steps)
                return True
        return False


class OpenMpi(Launcher):
    is_open_mpi = True
    quit_signal = signal.SIGINT  # since its TERM is blocked

    def __init__(self, process: Process, members: list[Process]) -> None:
        super().__init__(process, members)
        children = [each for each in members if each.parent == process.pid]
        self.ranks = [each for each in children if _is_rank(each)]
        self.has_remote_ranks = len(self.ranks) < len(children)  # ssh, srun or the like

    def _signal_ranks(self, number: int) -> bool:
        if self.has_remote_ranks or not self.ranks:
            return False
        for rank in self.ranks:
            with suppress(OSError):
                os.killpg(rank.pid, number)  # as mpirun would
        return True


def _slurm(*command: str) -> str:
    return call(*command, timeout=_SLURM_SECONDS, refusals=None)


def _is_rank(process: Process) -> bool:
    return b"\0OMPI_COMM_WORLD_RANK=" in b"\0" + read_proc(process.pid, "environ")


def among(members: list[Process]) -> dict[int, Launcher]:
    """By pid."""
    sruns = {each.pid for each in members if each.name == "srun"}
    found: list[Launcher] = [OpenMpi(each, members) for each in members if _runs(each, _OPEN_MPI)]
    # srun forks a helper, and mpirun starts its daemons with srun.
    parents = sruns | {each.process.pid for each in found}
    found += (Launcher(e, members) for e in members if e.pid in sruns and e.parent not in parents)
    return {each.process.pid: each for each in found}


def _runs(process: Process, names: Iterable[str]) -> bool:
    with suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{process.pid}/exe")) in names
    return False


class Restraint:
    """Keeps an mpirun that is aborting from killing the ranks that still save.

    It aborts at TERM, and when one rank exits with an error, as 85 is to it, before the others.
    It waits a second before it signals them, and in that second it is stopped.
    """

    def __init__(self, members: list[Process], has_had_term: Callable[[], bool]) -> None:
        self._mpiruns = [each for each in among(members).values() if each.is_open_mpi]
        self._has_had_term = has_had_term
        self._passed_on: set[int] = set()
        self.was_aborted = False
        """Whether an mpirun has had TERM, after which it reports no status of its ranks."""

    def __bool__(self) -> bool:
        return bool(self._mpiruns)

    def look(self, passes_on_term: bool) -> None:
        """With `passes_on_term`, a wrapper script's TERM to an mpirun goes on to its ranks."""
        for mpirun in self._mpiruns[:]:
            process, is_everywhere = mpirun.process, self._has_had_term()
            is_told = passes_on_term and not is_everywhere and process.has_pending(signal.SIGTERM)
            if is_told and process.pid not in self._passed_on:
                self._passed_on.add(process.pid)
                mpirun.pass_on(signal.SIGTERM)
            statuses = [_exit_status(each.pid) for each in mpirun.ranks]
            if statuses and None not in statuses:
                process.send(signal.SIGCONT)
                self._mpiruns.remove(mpirun)
            elif statuses and is_everywhere and not process.blocks(signal.SIGTERM):
                self.was_aborted = True
                process.send(signal.SIGSTOP)
            elif any(statuses):
                process.send(signal.SIGSTOP)


def _exit_status(pid: int) -> int | None:
    """None while it runs. One that has been reaped may have failed."""
    fields = read_stat(pid)[1]
    return 1 if not fields else int(fields[49]) if fields[0] == b"Z" else None
