"""Keeping the scheduler's warnings from the program, which must live until it is asked to save.

A shielded signal is ignored. TERM is blocked as well, since a handler of the program's would undo
the ignoring. A blocked signal also stays visible, so the TERM with which a program ends its own
helpers can still be carried out. Of a program that is not asked, only mpirun is kept from TERM.
"""

import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping
from functools import cache

from ..options import RunOptions
from ..signals import AFTER_TERM, Signals
from . import launchers, masks
from .tree import Process

_SWEEP_SECONDS = 0.25
_LONGEST_PAUSE = 10.0  # while it only looks out for an mpirun
_LONGEST_STOP = 3600.0  # more than any scheduler allows
_SWEEP_REST = 50  # times as long as a sweep took
# The options of srun that take no value, or only an attached one.
_SRUN_SWITCHES = {
    *(f"-{letter}" for letter in "EHIKOQXklsuv"),
    *(f"--{name}" for name in ("exact", "exclusive", "kill-on-bad-exit", "label", "no-kill")),
    *(f"--{name}" for name in ("overcommit", "overlap", "oversubscribe", "preserve-env")),
    *(f"--{name}" for name in ("quiet", "unbuffered", "verbose")),
}


class Shield:
    def __init__(self, options: RunOptions, warnings: Iterable[int], fatal: Iterable[int]) -> None:
        """`fatal` are the warnings that every program is shielded from."""
        self._options = options
        wanted = {options.evict_signal, options.save_signal}
        self._shielded = sorted({*(warnings if options.asks else fatal)} - wanted)
        # We may have inherited a signal as ignored, and a shell could then not trap it.
        self.actions = dict.fromkeys(self._shielded, signal.SIG_IGN)
        self.actions |= dict.fromkeys(filter(None, wanted), signal.SIG_DFL)
        blocks = signal.SIGTERM in self._shielded or launchers.is_open_mpi(options.command[0])
        self.blocked = [signal.SIGTERM] if blocks else []
        self.sweep_at = time.monotonic()
        self._pause = _SWEEP_SECONDS
        self._blocked: set[int] = set()
        self._told_to_end: set[int] = set()
        self._spared: set[int] | None = None

    def sweep(self, members: Callable[[], list[Process]], signals: Signals) -> None:
        if (began := time.monotonic()) < self.sweep_at:
            return
        found, covers_all = members(), signal.SIGTERM in self._shielded
        if signal.SIGTERM in signals.had and self._spared is None:
            self._spared = {each.pid for each in found}  # their TERM is the scheduler's
        mpiruns = {pid: each for pid, each in launchers.among(found).items() if each.is_open_mpi}
        covered = [each for each in found if covers_all or each.pid in mpiruns]
        for each in covered:
            # dash clears the mask of what it starts. A process gets one try.
            if each.pid not in self._blocked and not each.blocks(signal.SIGTERM):
                self._blocked.add(each.pid)
                masks.block(each.pid, signal.SIGTERM)
        self._blocked &= {each.pid for each in covered}
        # One round passes first, in which a scheduler's TERM would reach us too.
        told = [each for each in covered if each.has_pending(signal.SIGTERM)]
        for each in told:
            if each.pid not in self._told_to_end or each.pid in (self._spared or ()):
                continue
            if each.pid not in mpiruns:
                each.send(signal.SIGKILL)
            elif signals.first is None:
                each.send(mpiruns[each.pid].quit_signal)
        self._told_to_end = {each.pid for each in told} - self._told_to_end
        now = time.monotonic()
        self._pause = _SWEEP_SECONDS if covered else min(2 * self._pause, _LONGEST_PAUSE)
        self.sweep_at = now + max(self._pause, _SWEEP_REST * (now - began))

    def environment(self, env: Mapping[str, str], cwd: str) -> dict[str, str]:
        """mpirun resets the signals of its ranks, and starts daemons on their hosts."""
        # torchrun kills its workers this long after it has passed TERM on, by default 30 s.
        seconds = math.ceil(max(self._options.deadline or 0, _LONGEST_STOP))
        settings = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(seconds)}
        if self._options.asks and _env_sets_signals():
            blocking = f"env --block-signal={signal.SIGTERM:d}"
            ignored = ",".join(f"{number:d}" for number in self._shielded)
            agent = f"{blocking if signal.SIGTERM in self._shielded else 'env'} --ignore-signal="
            settings["OMPI_MCA_orte_fork_agent"] = agent + ignored
            settings["OMPI_MCA_orte_launch_agent"] = f"{blocking} orted"
            settings["PRTE_MCA_odls_base_exec_agent"] = agent + ignored
            settings["PRTE_MCA_prte_launch_agent"] = f"{blocking} prted"
            command = self._options.command
            local = (word for word in command[1:] if "/" not in word and not shutil.which(word))
            if launchers.is_open_mpi(command[0]) and any(
                shutil.which(word, path=cwd) for word in local
            ):
                # mpirun looks for the program there too, and env does not.
                env = {**env, "PATH": f"{env.get('PATH', os.defpath)}:{cwd}"}
        elif env.get("SLURM_JOB_NUM_NODES", "1") != "1":
            # Slurm's TERM reaches those daemons too, and this is how long they then hold off.
            seconds = math.ceil(self._options.deadline or AFTER_TERM)
            settings["OMPI_MCA_odls_base_sigkill_timeout"] = str(seconds)
        return settings | dict(env)

    def command(self, cwd: str) -> list[str]:
        """The tasks of srun inherit nothing from it, so a shell in front of each shields it."""
        command = self._options.command
        if not (self._options.asks and os.path.basename(command[0]) == "srun"):
            return command
        start = _start_of_task(command)
        words = command[start:] or [""]
        local = os.path.join(cwd, words[0])
        program = shutil.which(local) or ("/" not in words[0] and shutil.which(words[0]))
        if not program or any(word.startswith(("--bcast", "--multi")) for word in command[:start]):
            self._options.warn(
                "the tasks of this srun cannot be shielded from Slurm's TERM; have them ignore it, "
                "and write srun's options as --name=value"
            )
            return command
        script = f'trap "" {" ".join(f"{number:d}" for number in self._shielded)}; exec "$@"'
        return [*command[:start], "/bin/sh", "-c", script, "sh", program, *words[1:]]


def _start_of_task(srun: list[str]) -> int:
    index = 1
    while index < len(srun) and (word := srun[index]).startswith("-"):
        is_whole = "=" in word or (word[:2] != "--" and len(word) > 2)
        index += 1 if is_whole or word in _SRUN_SWITCHES or word == "--" else 2
    return index


@cache
def _env_sets_signals() -> bool:
    """Coreutils can from 8.31 on."""
    probe = ["/usr/bin/env", "--block-signal=TERM", "/bin/sh", "-c", ":"]
    return subprocess.run(probe, capture_output=True).returncode == 0
