"""The examples for Lightning and the Trainer, held at a chosen step, and then evicted or killed.

Run as a script, this is the example whose text is in the file SCRIPT.
"""

import atexit
import gc
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
BIN = Path(sys.executable).parent
_WITHOUT_THE_LINE = [
    (r"from ckptserver.* import Checkpointer", ""),
    (r"saver := Checkpointer\(.*?\)", ""),
    (r"\w+=saver\.resume_from", ""),
]


def until(check, seconds=300):
    end = time.monotonic() + seconds
    while not check():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)


def hold():
    """Until the callback has heard a signal."""
    from ckptserver.integrations.training.signals import listener

    if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
        Path(os.environ["HELD"]).touch()
        until(lambda: listener.needs)


def _play():
    # Collecting garbage takes a third of the time that the frameworks need to start and to end.
    gc.disable()
    atexit.register(gc.freeze)
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = []

    def count(*_):
        steps.append(None)
        if str(len(steps)) == os.environ["HOLD_AT"]:
            hold()

    register_optimizer_step_post_hook(count)
    script = os.environ["SCRIPT"]
    exec(compile(Path(script).read_text(), script, "exec"), globals())
    print(f"took {len(steps)} steps\n", end="", file=sys.stderr)


def _descendants(pid):
    for task in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in task.read_text().split():
            yield int(child)
            yield from _descendants(child)


class Training(ExitStack):
    """One job. Each of its runs has a fresh folder."""

    def __init__(self, server, root, framework, processes=1):
        super().__init__()
        self.server, self.root, self.runs, self.name = server, root, 0, "train"
        self.text = (EXAMPLES / f"train_{framework}.py").read_text()
        self.command, self.env = [sys.executable, __file__, str(processes)], {}
        if framework == "transformers" and processes > 1:
            self.use_torchrun()

    def use_torchrun(self):
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        self.command[:1] = [BIN / "torchrun", *loopback, "--nproc-per-node=2"]

    def edit(self, *pairs):
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            assert old in self.text
            self.text = self.text.replace(old, new)

    def _start(self, command, text, env, hold_at=None):
        self.runs += 1
        self.folder = self.root / f"node-{self.runs}"
        self.folder.mkdir()
        self._log, self._held, script = map(self.folder.with_suffix, (".log", ".held", ".py"))
        script.write_text(text)
        env = env | self.env | {"SCRIPT": script, "HELD": self._held, "HOLD_AT": str(hold_at)}
        env |= {"PATH": f"{BIN}:/usr/bin:/bin", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        env |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONSAFEPATH": "1"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=os.environ | env, stdout=log, stderr=log
            )
        self.enter_context(self.process)
        self.callback(self.process.kill)

    def start(self, *flags, hold_at=None, folder=("--dir", ".")):
        command = [BIN / "ckpt", "run", self.name, *folder, "--deadline=200s", *flags, "--"]
        self._start(command + self.command, self.text, self.server.env(), hold_at)

    @property
    def said(self):
        return self._log.read_text()

    def wait_for(self, check):
        until(lambda: check() or self.process.poll() is not None)
        assert check(), self.said

    def wait_until_held(self):
        self.wait_for(self._held.exists)

    def ends_with(self, status):
        assert self.process.wait(300) == status, self.said
        return self.said

    def run(self, *flags, status=0, **how):
        self.start(*flags, **how)
        return self.ends_with(status)

    def undisturbed(self):
        """Without `ckpt run`, and without the line. Returns its folder."""
        text = self.text
        for old, new in _WITHOUT_THE_LINE:
            text = re.sub(old, new, text)
        self._start(self.command, text, {})
        self.ends_with(0)
        return self.folder

    def evict(self, *flags, at=None, everyone=None):
        """`at` counts this run's steps. `everyone` is a signal for all processes of the job."""
        self.start(*flags, hold_at=at)
        self.wait_until_held()
        others = [*_descendants(self.process.pid)] if everyone else []
        for pid in (self.process.pid, *reversed(others)):
            os.kill(pid, everyone or signal.SIGTERM)
        return self.ends_with(99)

    def kill(self, at, once_stored):
        self.start(hold_at=at)
        self.wait_until_held()
        self.wait_for(lambda: self.step == once_stored)
        self.process.kill()
        self.ends_with(-signal.SIGKILL)

    @property
    def step(self):
        """Of the last save that has been stored."""
        labels = [each.label for each in self.server.client().list("train") if each.label]
        return int(labels[-1].removeprefix("step-")) if labels else None

    @property
    def steps_taken(self):
        return int(re.findall(r"took (\d+) steps", self.said)[0])


def assert_same_files(one, other, *names):
    for name in names:
        assert (one / name).read_bytes() == (other / name).read_bytes(), name


if __name__ == "__main__":
    _play()
