"""One history: a few runs of a shell that does as it is told, among users, signals and outages.

A seed fixes every choice. It does not fix the timing of the processes.
"""

import os
import random
import shutil
import signal
import socket
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from tests.system.histories.processes import Process, Server, wait
from tests.system.histories.record import JOB, KEEP, Record, files_in

PROGRAM = """
trap 'warned=warned woken=yes' TERM
echo "up $$"
while :; do
  woken=
  if read -r command; then eval "$command"; echo "ok $warned"; elif [ -z "$woken" ]; then exit 1; fi
done
"""
FLAGS = ["--timeout", "2s", "--deadline", "2s", "--max-restarts", "99"]
WATCH = ["--watch", "latest", "--watch", "step-*"]
USER_FILES = ["input", "job.sh", "conf/settings", "state"]
OUTAGE_SECONDS = [0.05, 0.3, 0.3, 2.5]


class Gone(Exception):
    """`ckpt run` has ended, and its program with it."""


def _delete_strays():
    real = subprocess.Popen.__init__

    def start(self, *arguments, cwd=None, **options):
        if cwd:
            shutil.rmtree(Path(cwd, ".ckpt-strays"), ignore_errors=True)
        real(self, *arguments, cwd=cwd, **options)

    subprocess.Popen.__init__ = start


def _silence():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


# Each check must catch the fault that is planted for it. "pruning" gives the daemon --keep 1.
PLANTED = {"edits": _delete_strays, "pruning": None, "silence": _silence}


class History(ExitStack):
    def __init__(self, seed, root, planted=None):
        super().__init__()
        self.story, self.counts = [], Counter()
        self._seed, self._root, self._planted = seed, root, planted
        self._steps, self._folders = count(1), []
        self._log = root / "runner.log"
        self._log.touch()

    def _note(self, event, detail=""):
        self.counts[event] += 1
        self.story.append((len(self._said()), f"{event} {detail}"))

    def _said(self):
        return self._log.read_text()

    def tell(self):
        """The test's actions, with the runner's stderr between them."""
        said, lines, done = self._said(), [], 0
        for offset, event in [*self.story, (len(said), "")]:
            lines += [f"      {line}" for line in said[done:offset].splitlines()] + [f"  {event}"]
            done = offset
        return "\n".join(lines)

    def _pick(self, **weights):
        return self._random.choices(list(weights), list(weights.values()))[0]

    def _chance(self, share):
        return self._random.random() < share

    def _wait(self, done, otherwise):
        return wait(done, otherwise, self._server.recover_if_due)

    def play(self):
        self._server = Server(self._root, 1 if self._planted == "pruning" else KEEP)
        self.callback(self._server.close)
        self._record = Record(self._server.client, self._root / "checkpoints")
        for run in range(random.Random(self._seed).randint(2, 4)):
            # Each run draws by itself, so that one which timing cuts short changes no other.
            self._random = random.Random(f"{self._seed} {run}")
            self._prepare_folder()
            self._run()

    def _prepare_folder(self):
        if not self._folders or self._chance(0.3):
            self._folders.append(self._root / f"work{len(self._folders)}")
            self._folder = self._folders[-1]
            self._note("fresh folder", self._folder.name)
        else:
            self._folder = self._random.choice([self._folder, *self._folders])
            self._note("used folder", self._folder.name)
        for name in self._random.sample(USER_FILES, self._random.choice([0, 1, 1, 2])):
            path, content = self._folder / name, b"edit %06d\n" % next(self._steps)
            self._note("edit", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._record.user_wrote(path, content)
            if self._pick(in_place=2, anew=1) == "anew":
                path.unlink(missing_ok=True)
            path.write_bytes(content)

    def _run(self):
        self._watched, self._killed = self._chance(0.6), False
        command = ["ckpt", "run", JOB, "--dir", self._folder, *FLAGS, *WATCH * self._watched]
        command += ["--reopen"] * self._chance(0.8) + ["--", "sh", "-c", PROGRAM]
        env = {"CKPT_SERVER": self._server.address, "CKPT_TOKEN": self._server.token}
        self._maybe_trouble(0.1)
        self._note("run")
        self._talk, theirs = socket.socketpair()
        with theirs:
            self._runner = Process(command, env, self._log, theirs, PLANTED.get(self._planted))
        self.callback(self._runner.kill)
        with self._talk, suppress(Gone):
            self._talk.setblocking(False)
            self._heard = b""
            if self._chance(0.1):
                time.sleep(self._random.random() * 0.1)
                self._note("signal at the start")
                self._signal(self._random.choice([signal.SIGKILL, signal.SIGTERM]))
            else:
                self._work()
            while True:
                self._hear()
        self._wait(lambda: self._runner.ended, "`ckpt run` does not end")
        self._note("ended", self._runner.status)
        self._server.recover()
        assert "Traceback" not in self._said(), "`ckpt run` has crashed"
        self._record.check_edits(self._folders)
        self._record.check_checkpoints()
        self._record.check_saves(self._said(), self._killed)

    def _work(self):
        self._await_program()
        self._record.check_edits(self._folders)
        for _ in range(self._random.randint(0, 5)):
            self._maybe_trouble(0.15)
            self._save(self._pick(commit=3, restart=1, **self._renames()))
            if self._chance(0.5):
                self._settle()
        self._maybe_trouble(0.15)
        ending = self._pick(warning=5, kill=2, kill_program=1, crash=1, finish=2)
        self._note(ending.replace("_", " the "))
        if ending == "warning":
            self._evict()
        elif ending == "finish":
            self._save("exit 0")
        else:
            if self._chance(0.5):
                self._write("state", f"torn {next(self._steps)}")
            if ending == "kill":
                self._signal(signal.SIGKILL)
            else:
                self._send("exit 3" if ending == "crash" else "kill -KILL $$")

    def _renames(self):
        return {"rename_file": 2, "rename_folder": 2} if self._watched else {}

    def _maybe_trouble(self, share):
        if self._chance(share):
            if (fault := self._pick(freeze=1, kill=1, quota=1)) == "quota":
                self._note("fill or free the quota")
                self._server.fill_or_free_quota()
            else:
                self._note(f"{fault} the server", seconds := self._random.choice(OUTAGE_SECONDS))
                self._server.suffer(fault, seconds)

    def _signal(self, number):
        self._killed |= number == signal.SIGKILL
        self._runner.send(number)

    def _evict(self):
        answer = self._pick(save=6, die=1, ignore=0.3)
        if answer == "die":
            self._do("trap - TERM")
        number = self._random.choice([signal.SIGTERM, signal.SIGUSR1])
        self._note(f"{answer} on the warning", number.name)
        self._signal(number)
        if number == signal.SIGTERM and self._chance(0.5):  # as Slurm does
            with suppress(ProcessLookupError):
                os.killpg(os.getpgid(self._program), number)
        if answer == "save":
            self._wait(lambda: "warned" in self._do(":"), "the program is not warned")
            way = self._pick(**{"exit 85": 2, "exit 0": 2, "commit": 2}, **self._renames())
            self._save(way)
            if not way.startswith("exit"):
                self._send(self._random.choice(["exit 0", "exit 85", "exit 143"]))

    def _save(self, way):
        content = "new" if "rename" in way else self._pick(new=6, repeated=3, empty=1.5)
        before, step = len(self._said()), next(self._steps)
        self._note(way.replace("_", " a "), f"{content} {step}")
        self.counts[f"{content} save"] += 1
        older = sorted(path.name for path in self._folder.glob("step-*"))
        if way == "rename_file":
            self._write("part", f"step {step} ")
            self._do("mv part latest")
        elif way == "rename_folder":
            self._do("mkdir -p parts")
            self._write("parts/state", f"step {step} ")
            self._do(f"mv parts step-{step}; rm -rf {' '.join(older)}")
        elif content == "new":
            self._write("state", f"step {step} ")
        elif content == "empty":
            for name in self._files():
                self._record.replacing(self._folder / name)
            self._do("rm -rf ./*")
        save = self._record.saving(self._files(), before)
        if way == "commit":
            save.acknowledged = self._commit()
        elif not way.startswith("rename"):
            self._send("exit 85" if way == "restart" else way)
        if way == "restart":
            self._await_program()

    def _files(self):
        return {name: data for name, data in files_in(self._folder).items() if name[0] != "."}

    def _write(self, name, text):
        self._record.replacing(self._folder / name)
        self._do(f"printf '{text}%{self._random.choice([1, 100, 30_000])}s' . > {name}")

    def _commit(self):
        """With the program's environment, while the program stands still."""
        committing = Process(["ckpt", "commit"], self._program_env, self._root / "commit.log")
        self.callback(committing.kill)
        self._wait(lambda: committing.ended, "`ckpt commit` hangs")
        self.counts["failed commit"] += bool(committing.status)
        return committing.status == 0

    def _settle(self):
        """The last save must be stored or warned of while the program still runs."""
        record, until = self._record, time.monotonic() + 20

        def is_settled():
            if self._server.is_up:
                record.check_checkpoints()
            settled = record.is_stored(-1) or record.is_warned_of(-1, self._said())
            assert settled or time.monotonic() < until, "dropped a save: nothing comes of it"
            return settled

        self._wait(is_settled, "the server stays away")

    def _await_program(self):
        self._program = int(self._hear().removeprefix("up "))
        variables = self._do('printf "%s\\t" "$CKPT_RUN_SOCKET"').partition("\t")
        self._program_env = {"CKPT_RUN_SOCKET": variables[0]}

    def _send(self, command):
        try:
            self._talk.sendall(command.encode() + b"\n")
        except ConnectionError:
            raise Gone from None

    def _do(self, command):
        self._send(command)
        return self._hear()

    def _hear(self):
        def has_line():
            with suppress(BlockingIOError):
                try:
                    data = self._talk.recv(4096)
                except ConnectionError:
                    data = b""
                if not data and b"\n" not in self._heard:
                    raise Gone
                self._heard += data
            return b"\n" in self._heard

        self._wait(has_line, "`ckpt run` or its program hangs")
        line, _, self._heard = self._heard.partition(b"\n")
        return line.decode()
