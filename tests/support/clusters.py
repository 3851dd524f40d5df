"""What the one-host clusters of all real schedulers have in common."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.commands import running, succeeded
from tests.support.manual import ROOT
from tests.support.servers import BIN

PROGRAMS = ROOT / "tests/system/schedulers"
SECONDS = 240


class Cluster(ExitStack):
    """`number` differs between the clusters that run at once. Alice submits from `home`."""

    def __init__(self, root, number, server):
        super().__init__()
        self.root, self.number, self.server = root, number, server
        self.port = 7000 + 2 * number
        self.home, self.scratch = root / "home", root / "scratch"
        self.env = {"PATH": f"{BIN}:/usr/bin:/bin:/usr/sbin", "TMPDIR": str(self.scratch)}
        self.env |= {"CKPT_CONFIG": os.devnull, "HOME": str(self.home)}
        self.client = server.client()
        for folder in (self.home, self.scratch):
            folder.mkdir()
            folder.chmod(0o1777)
        self.install_solver("solver.py")

    def install_solver(self, source):
        solver = (PROGRAMS / source).read_text()
        (self.home / "solver").write_text(f"#!{sys.executable}\n{solver}")
        (self.home / "solver").chmod(0o755)

    def daemon(self, *command, env=()):
        log = self.enter_context((self.root / f"{Path(command[0]).name}.log").open("w"))
        self.enter_context(running(command, self.env | dict(env), stdout=log, stderr=log))

    def attempt(self, *command, user=None, env=()):
        who = {"user": user, "group": user, "extra_groups": []} if user else {}
        options = {"cwd": self.home, "capture_output": True, "text": True, "timeout": 100}
        return subprocess.run([*map(str, command)], env=self.env | dict(env), **who, **options)

    def call(self, *command, **how):
        return succeeded(self.attempt(*command, **how)).strip()

    def wait(self, check):
        until = time.monotonic() + SECONDS
        while not (result := check()):
            assert time.monotonic() < until, "the condition never came true"
            time.sleep(0.3)
        return result

    def reports(self, task=""):
        file = self.home / f"reports{task}"
        return [line.split() for line in file.read_text().splitlines()] if file.exists() else []

    def wait_for_run(self, number, task=""):
        self.wait(lambda: [words[0] for words in self.reports(task)].count("began") >= number)

    def allow(self, what):
        (self.home / what).touch()

    def output(self):
        return "".join(path.read_text() for path in sorted(self.home.glob("*.o*")))

    def states(self):
        return [job.state for job in self.client.jobs()]

    def assert_resumed_and_finishes(self, *tasks):
        """Each task goes on from the very step at which its one signal had stopped it."""
        tasks = tasks or [""]
        for task in tasks:
            self.wait_for_run(2, task)
        self.allow("may-finish")
        self.wait(self.is_empty)
        for task in tasks:
            step = self.reports(task)[1][1]
            stopped = ["stopped", step, "signals", "1"]
            assert self.reports(task) == [["began", "0"], stopped, ["began", step], ["finished"]]
        assert self.states() == ["finished"] * len(tasks)
        assert self.output().count("resumed from checkpoint 1") == len(tasks)

    def __exit__(self, *exception):
        for path in [*self.root.glob("*.log"), *self.root.rglob("messages")]:
            print(f"--- {path}", *path.read_text().splitlines()[-30:], sep="\n")
        print(self.output(), *(path.read_text() for path in self.home.glob("reports*")))
        return super().__exit__(*exception)
