"""A server on every host and one shared folder. Each host is a set of namespaces. It needs root."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.commands import assert_fails, ended, running, succeeded
from tests.support.manual import ROOT
from tests.support.servers import BIN, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

DAEMON = 42100
BOOT = """
mount -t tmpfs -o mode=755 tmpfs /run; . tests/support/share-checkout.sh
mount --bind "$1/passwd" /etc/passwd; hostname "${1##*/}"; ip link set lo up
echo up; exec sleep infinity
"""
# It counts two steps further in each run, and says who did each step.
PROGRAM = """
for more in 1 2; do echo "$(hostname)" >> steps; ckpt commit; done
if [ "$(wc -l < steps)" -lt 8 ]; then touch "$HOME/waiting"; exec sleep infinity; fi
"""


class Host:
    """It has no network but its loopback, and its own uid for each user."""

    def __init__(self, stack, base, number, daemon=DAEMON):
        self.folder, self._stack = base / f"node{number}", stack
        self._uids = {"root": 0, "ckptserver": daemon, "alice": 42200 + number, "bob": 42199}
        for name, uid in self._uids.items():
            (self.folder / name).mkdir(parents=True)
            os.chown(self.folder / name, uid, uid)
        lines = (f"{name}:x:{uid}:{uid}::/:/bin/sh\n" for name, uid in self._uids.items())
        (self.folder / "passwd").write_text("".join(lines))
        command = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc"]
        command += ["--kill-child", "sh", "-ec", BOOT, "-", self.folder]
        self._machine = stack.enter_context(running(command, cwd=ROOT, stdout=subprocess.PIPE))
        assert self._machine.stdout.readline() == "up\n", self._machine.stderr.read()
        self._init = _child_of(self._machine.pid)

    def start(self, user, *command, **options):
        uid, home = self._uids[user], self.folder / user
        enter = ["nsenter", f"--target={self._init}", "--net", "--uts", "--mount", "--pid"]
        enter += [f"--setuid={uid}", f"--setgid={uid}", "env", "-i", f"--chdir={home}"]
        enter += [f"HOME={home}", f"PATH={BIN}:/usr/bin:/bin"]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE} | options
        return self._stack.enter_context(running([*enter, *command], **options))

    def run(self, user, *command):
        output = (process := self.start(user, *command)).communicate(timeout=200)
        return subprocess.CompletedProcess(command, process.returncode, *output)

    def serve(self, shared):
        with (log := self.folder / "log").open("w") as file:
            server = self.start("ckptserver", *serving(shared), stderr=file)
        eventually(lambda: '"ready"' in log.read_text() or server.poll() is not None, 200)
        assert server.poll() is None, log.read_text()

    def start_job(self):
        command = ["ckpt", "run", "sim", "--dir", "work", "--", "sh", "-ec", PROGRAM]
        job, waiting = self.start("alice", *command), self.folder / "alice/waiting"
        eventually(lambda: waiting.exists() or job.poll() is not None, 200)
        waiting.unlink(missing_ok=True)
        return job

    def crash(self):
        os.kill(self._init, signal.SIGKILL)
        self._machine.wait(60)
        shutil.rmtree(self.folder)


def serving(shared):
    return "ckptserver", "--spool", "spool", "--remote", f"file://{shared}"


def _child_of(pid):
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())


@pytest.fixture
def shared(stack):
    """Unlike `tmp_path`, the folder above it is open to other users."""
    (base := Path(stack.enter_context(tempfile.TemporaryDirectory()))).chmod(0o755)
    (shared := base / "shared").mkdir(0o755)
    os.chown(shared, DAEMON, DAEMON)
    return shared


def test_a_job_with_no_token_moves_from_host_to_host_and_outlives_its_last(stack, shared):
    a, b, c = hosts = [Host(stack, shared.parent, number) for number in (1, 2, 3)]
    for host in hosts:
        host.serve(shared)

    for evicted in (a, b):
        job = evicted.start_job()
        os.kill(_child_of(job.pid), signal.SIGTERM)
        ended(job)
    assert c.start_job().poll() is None
    c.crash()
    b.crash()
    succeeded(ended(a.start_job()))

    steps = succeeded(a.run("alice", "ckpt", "cat", "sim", "steps")).split()
    assert steps == [f"node{number}" for number in (1, 1, 2, 2, 3, 3, 1, 1)]
    runs = json.loads(succeeded(a.run("alice", "ckpt", "history", "sim", "--json")))
    assert [each["host"] for each in runs] == ["node1", "node2", "node3", "node1"]
    assert [bool(each["resumed_from"]) for each in runs] == [False, True, True, True]
    succeeded(a.run("alice", "ckpt", "doctor"))
    assert "alice/sim" in succeeded(a.run("root", "ckpt", "ls"))

    assert_fails(a.run("bob", "ckpt", "cat", "alice/sim", "steps"), 5)
    for user in ("alice", "bob"):
        readable = a.run(user, "find", shared, "-type", "f", "-readable")
        assert (readable.stdout, "Permission denied" in readable.stderr) == ("", True)


def test_a_server_with_another_uid_is_told_so_and_leaves_nothing(stack, shared):
    Host(stack, shared.parent, 1).serve(shared)
    other = Host(stack, shared.parent, 2, daemon=DAEMON + 1)
    for user, uid in (("ckptserver", DAEMON + 1), ("root", 0)):
        refusal = other.run(user, *serving(shared))
        assert_fails(refusal, 1, f"belongs to the uid {DAEMON}", f"runs as {user} (uid {uid})")
    assert {each.stat().st_uid for each in shared.rglob("*")} == {DAEMON}
