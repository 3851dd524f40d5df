"""Carrying a program through two evictions and a kill, with a new folder for each run."""

import os
import re
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ckptserver import NotFound
from ckptserver.runner.processes.tree import read_proc
from tests.support.commands import running
from tests.support.programs import SCHEDULER_PREFIXES, is_alive
from tests.support.servers import BIN, eventually

PATIENCE = 600


class Leg(NamedTuple):
    """One run. Its stdout and stderr go to files outside `scratch`."""

    index: int
    scratch: Path
    process: subprocess.Popen

    @property
    def stdout(self):
        return self.scratch.with_suffix(".stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return self.scratch.with_suffix(".stderr").read_text(errors="replace")

    @property
    def stored(self):
        """The numbers of the checkpoints that it has stored so far."""
        return [int(each) for each in re.findall(r"stored checkpoint (\d+)", self.stderr)]

    @property
    def resumed_from(self):
        found = re.search(r"resumed from checkpoint (\d+)", self.stderr)
        return found and int(found[1])

    def wait_until(self, is_ready):
        eventually(lambda: self.process.poll() is not None or is_ready(self), PATIENCE)
        assert self.process.poll() is None, f"run {self.index + 1} ended early:\n{self.stderr}"

    def ends_with(self, status):
        assert self.process.wait(PATIENCE) == status, self.stderr


def has_stored(leg):
    return bool(leg.stored)


def family(pid):
    """The process and all its descendants, parents first."""
    parents = {
        int(each): int(fields[1])
        for each in filter(str.isdigit, os.listdir("/proc"))
        if (fields := read_proc(int(each), "stat").rpartition(b")")[2].split())
    }
    found = [pid]
    for each in found:
        found += [child for child, parent in parents.items() if parent == each]
    return found


def kill(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, pids)), PATIENCE)


@contextmanager
def started(server, root, command, index=0, env=(), in_scratch=False, **options):
    """One run, as `carry` starts it."""
    scratch = root / f"node{index}"
    scratch.mkdir()
    if user := options.get("user"):
        os.chown(scratch, user, -1)
    line = command(scratch) if callable(command) else command
    if isinstance(line, str):
        # The signals must reach `ckpt run`, and not a shell that waits for it.
        line = ["bash", "-c", re.sub(r"(?m)^ckpt run ", "exec ckpt run ", line)]
    env = (
        {name: "" for name in os.environ if name.startswith(SCHEDULER_PREFIXES)}
        | server.env()
        | {"SCRATCH": str(scratch), "PATH": f"{BIN}:{os.environ['PATH']}"}
        | dict(env)
    )
    options = {"cwd": scratch if in_scratch else root, "stdin": subprocess.DEVNULL} | options
    with (
        scratch.with_suffix(".stdout").open("w") as stdout,
        scratch.with_suffix(".stderr").open("w") as stderr,
        running(line, env, stdout=stdout, stderr=stderr, **options) as process,
    ):
        yield Leg(index, scratch, process)


def carry(
    server,
    root,
    command,
    *,
    evict_when=has_stored,
    kill_when=has_stored,
    warning=signal.SIGTERM,
    status=0,
    **options,
):
    """Evicts the job twice, kills it once, and lets it end with `status`. Returns the four Legs.

    `command` is shell text, a list of arguments, or a function from the run's new folder to either.
    It runs in `root`, or with `in_scratch` in that folder, which is also in $SCRATCH. `evict_when`
    and `kill_when` are asked with the Leg until they say yes. Popen's `options` apply.
    """
    legs, client = [], server.client()
    for index, fate in enumerate(("evicted", "evicted", "killed", "left alone")):
        newest = _newest(client)
        with started(server, root, command, index, **options) as leg:
            if fate == "evicted":
                leg.wait_until(evict_when)
                leg.process.send_signal(warning)
                leg.ends_with(99)
            elif fate == "killed":
                leg.wait_until(kill_when)
                kill(family(leg.process.pid))
            else:
                leg.ends_with(status)
        # A store that was under way at the kill may have been committed since.
        assert not legs or (leg.resumed_from or 0) >= max(newest, 1), leg.stderr
        legs.append(leg)
    return legs


def _newest(client):
    with suppress(NotFound):
        return max(
            (each.number for job in client.jobs() for each in client.list(job.job)), default=0
        )
    return 0
