"""Shell scripts under `ckpt run`."""

import os
import subprocess
from contextlib import ExitStack

from tests.support.commands import ended, running
from tests.support.servers import BIN, eventually

# A signal runs its trap only between commands, so these wait in short steps.
PRELUDE = """
say() { echo "$@" >> "$OUTSIDE/said"; }
await() { until [ -e "$OUTSIDE/$1" ]; do sleep 0.02; done; }
idle() { say idle; await never; }
"""
SCHEDULER_PREFIXES = ("SLURM_", "SGE_", "_CONDOR_", "JOB_ID")
OURS = (".ckpt-run", ".index")


class Runs(ExitStack):
    """Runs of Alice's job `sim`. Scripts `say` words to the test, and `await` what it allows."""

    def __init__(self, server, root):
        super().__init__()
        self.server, self.root, self.folder = server, root, root / "work"
        self.client = server.client()

    def start(self, script, *flags, job="sim", folder=None, env=(), via=None, **options):
        where = [] if folder is False else ["--dir", folder or self.folder]
        command = [BIN / "ckpt", "run", *filter(None, [job]), *where, *flags]
        command += ["--", "sh", "-c", PRELUDE + script]
        env = self.server.env(via=via) | self.outside | dict(env)
        env |= {name: "" for name in os.environ.keys() - env if name.startswith(SCHEDULER_PREFIXES)}
        options = {"stdin": subprocess.DEVNULL} | options
        return self.enter_context(running(command, env, **options))

    @property
    def outside(self):
        return {"OUTSIDE": str(self.root), "PATH": f"{self.root}:{BIN}:{os.environ['PATH']}"}

    def run(self, script, *flags, status=0, **how):
        """Returns what `ckpt run` has said."""
        return ends_with(self.start(script, *flags, **how), status)

    def said(self):
        file = self.root / "said"
        return file.read_text().splitlines() if file.exists() else []

    def hear(self, word, times=1):
        eventually(lambda: self.said().count(word) >= times, 60)

    def allow(self, name):
        (self.root / name).touch()

    def stored(self, job="sim", number=None):
        with self.client.checkpoint(job, number=number) as saved:
            return {name: saved.open(name).read().decode() for name in saved.names}

    def numbers(self, job="sim"):
        return [each.number for each in self.client.list(job)]

    def states(self):
        return {job.job: job.state for job in self.client.jobs()}


def ends_with(process, status):
    result = ended(process)
    assert result.returncode == status, result.stderr
    return result.stderr


def hear_line(process, words):
    assert any(words in line for line in process.stderr), f"it never said {words!r}"


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name not in OURS)
    return {str(path.relative_to(folder)): path.read_text() for path in found}


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
