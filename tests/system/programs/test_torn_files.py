"""Kills at random moments, after which every checkpoint that was committed must be whole."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from ckptserver import NotFound
from ckptserver.runner.processes.tree import read_proc
from tests.support.carrying import PATIENCE, family, kill, started
from tests.support.commands import program
from tests.support.servers import BIN, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SAVERS = Path(__file__).with_name("savers")
WAYS = ["stdio", "fortran", "shell", "plain", "overwrite", "reopen", "memmap", "ranks"]
VICTIMS = ["writer"] * 10 + ["group"] * 2 + ["runner"] * 2
# The launcher outlives the writer, and starts another when it is allowed to.
LAUNCHER = """
ulimit -c 0
while :; do
    read first < "$OUTSIDE/next"
    sh -c 'echo $$ > "$OUTSIDE/writer"; exec "$@"' - "$@" "$first"
    echo >> "$OUTSIDE/deaths"
done
"""
# A server that has every checkpoint, even the doubtful ones that the runner would remove.
RUNNER = """
import sys
from importlib.metadata import entry_points
from ckptserver.runner import progress
from ckptserver.runner.workdir.watching.closing.writing import Writing
progress.spare = lambda _: []
{}
sys.exit(entry_points(group="console_scripts")["ckpt"].load()())
"""
NO_GUARD = "Writing._spoils = lambda *_: False"


def saver(way, root):
    if way in ("stdio", "fortran"):
        compiler, source = ("cc", "stdio.c") if way == "stdio" else ("gfortran", "units.f90")
        subprocess.run([program(compiler), "-o", root / way, SAVERS / source], check=True)
        return [root / way]
    if way == "shell":
        return ["sh", SAVERS / "redirect.sh"]
    if way == "memmap":  # Debian's Python has numpy
        python = "/usr/bin/python3"
        if subprocess.run([python, "-c", "import numpy"], capture_output=True).returncode:
            program("python3-numpy")
        return [python, SAVERS / "ways.py", way]
    return [sys.executable, "-S", SAVERS / "ways.py", way]


def is_whole(data):
    return len(data) == 32000 and data == data[:8] * 4000 and data[:7].isdigit()


class Trial:
    def __init__(self, server, root, way, patch=""):
        self.server, self.root, self.client = server, root, server.client()
        self.random = random.Random(way)
        self.command = [BIN / "python", "-c", RUNNER.format(patch), "run", "sim", "--dir", "work"]
        self.command += ["--watch-closed", "*.rst", "--", "sh", "-c", LAUNCHER, "-"]
        self.command += saver(way, root)
        self.kills = self.tears = 0
        os.mkfifo(root / "next")

    def run(self, victims, until=lambda: False):
        """Each run ends with a kill of its group or of its runner."""
        victims, index = list(victims), 0
        while victims:
            how = {"env": {"OUTSIDE": str(self.root)}, "in_scratch": True}
            with started(self.server, self.root, self.command, index, **how) as leg:
                while victims and self.strike(leg, victims.pop()):
                    victims = [] if until() else victims
                kill(family(leg.process.pid))
            index += 1

    def strike(self, leg, victim):
        """Returns whether the run goes on."""
        stored, deaths, files = len(leg.stored), self.deaths(), leg.scratch / "work"
        (self.root / "writer").write_text("")
        leg.wait_until(lambda _: self.start_writer())
        leg.wait_until(self.has_met_the_writer)
        if self.random.random() < 0.5:
            leg.wait_until(lambda _: len(leg.stored) > stored)
        time.sleep(self.random.uniform(0.05, 0.6))
        number = self.random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
        everyone = family(leg.process.pid)
        if victim == "writer":
            eventually(lambda: self.deaths() > deaths or self.signal_writer(number), PATIENCE)
        elif victim == "group":
            os.killpg(eventually(self.group), signal.SIGKILL)
            leg.ends_with(128 + signal.SIGKILL)
        else:
            leg.process.kill()
            leg.process.wait()
        self.kills += 1
        is_torn = not all(is_whole(each.read_bytes()) for each in files.glob("*.rst"))
        self.tears += is_torn
        if victim == "writer":
            # Long enough for a close to pass for a save, even if the file has shrunk.
            time.sleep(self.random.choice([0, 1.5, 4]) * is_torn)
        else:
            kill(everyone)
        return victim == "writer"

    def start_writer(self):
        with suppress(OSError):
            fifo = os.open(self.root / "next", os.O_WRONLY | os.O_NONBLOCK)
            os.write(fifo, b"%d\n" % (10000 * (self.kills + 1)))
            os.close(fifo)
            return True
        return False

    def writer(self):
        return int((self.root / "writer").read_text() or 0)

    def has_met_the_writer(self, leg):
        """On a crowded host, a process could live and die before the runner has had a turn."""
        runner = leg.process.pid
        infos = (read_proc(runner, f"fdinfo/{fd}") for fd in os.listdir(f"/proc/{runner}/fd"))
        return any(b"\nPid:\t%d\n" % self.writer() in each for each in infos)

    def group(self):
        with suppress(ProcessLookupError):
            return (writer := self.writer()) and os.getpgid(writer)
        return None

    def signal_writer(self, number):
        with suppress(ProcessLookupError):
            if writer := self.writer():
                os.kill(writer, number)
                time.sleep(0.3)

    def deaths(self):
        return (self.root / "deaths").stat().st_size if (self.root / "deaths").exists() else 0

    def checkpoints(self):
        """Whether each is whole."""
        found = {}
        with suppress(NotFound):
            for each in self.client.list("sim"):
                with self.client.checkpoint("sim", number=each.number) as saved:
                    files = [saved.open(name).read() for name in saved.names]
                found[each.number] = bool(files) and all(map(is_whole, files))
        return found


@pytest.mark.parametrize("way", WAYS)
def test_no_kill_gets_a_torn_file_committed(serve, tmp_path, way):
    trial = Trial(serve("--keep", 10000), tmp_path, way)
    trial.run(trial.random.sample(VICTIMS, len(VICTIMS)))
    checkpoints = trial.checkpoints()
    print(f"{way}: {trial.kills} kills, {trial.tears} torn files, {len(checkpoints)} checkpoints")
    assert trial.tears
    assert checkpoints
    assert [number for number, whole in checkpoints.items() if not whole] == []


def test_without_the_guard_a_torn_file_is_committed(serve, tmp_path):
    trial = Trial(serve("--keep", 10000), tmp_path, "overwrite", NO_GUARD)
    trial.run(["writer"] * 40, until=lambda: not all(trial.checkpoints().values()))
    assert not all(trial.checkpoints().values())
