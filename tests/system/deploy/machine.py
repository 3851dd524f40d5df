"""Containers with no network but their own loopback."""

import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.commands import program
from tests.support.deploy import PREPARED, run
from tests.support.manual import ROOT
from tests.support.servers import eventually

ROOTS_ENVIRONMENT = ("PATH=/usr/local/bin:/usr/bin:/usr/sbin", "HOME=/root", "CKPT_TIMEOUT=30s")


class Machine:
    def __init__(self, root, process, init, user, environment):
        self.root, self.process, self.init = root, process, init
        uid, gid = user.split(":")
        self._enter = ("--target", init, "--all", "--root", "--wd", "-S", uid, "-G", gid)
        self._environment = environment

    def execute(self, *command, check=False):
        return run("nsenter", *self._enter, "env", "-i", *self._environment, *command, check=check)

    def attempt(self, script):
        return self.execute("sh", "-ec", script)

    def sh(self, script):
        return self.execute("sh", "-ec", script, check=True).stdout.strip()

    def service(self, name):
        return self.sh(f"systemctl show ckptserver --value --property {name}")

    def journal(self):
        return self.sh("journalctl --unit ckptserver --output cat")


@contextmanager
def mounted(*what):
    folder = Path(tempfile.mkdtemp())
    run("mount", *what, folder)
    try:
        yield folder
    finally:
        run("umount", "--recursive", folder)
        shutil.rmtree(folder)


def in_memory():
    return mounted("-t", "tmpfs", "none")


@contextmanager
def container(root, name, *arguments, user="0:0", environment=ROOTS_ENVIRONMENT):
    """Waits until its first process has that name."""
    command = [
        program("systemd-nspawn"),
        *("--quiet", "--register=no", "--keep-unit", "--link-journal=no", "--console=pipe"),
        *("--private-network", "--timezone=off", f"--directory={root}", *arguments),
    ]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:

        def init():
            assert process.poll() is None, "systemd-nspawn failed"
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
            for pid in children.split():
                with suppress(OSError):
                    if Path(f"/proc/{pid}/comm").read_text() == name + "\n":
                        return int(pid)
            return None

        try:
            yield Machine(root, process, eventually(init, 120), user, environment)
        finally:
            process.send_signal(signal.SIGTERM)


@contextmanager
def booted(*binds):
    """A Debian under a real systemd, with the checkout at /checkout."""
    shared = (f"{ROOT}:/checkout", f"{PREPARED}/wheels:/mnt", f"{PREPARED}/pip.conf:/etc/pip.conf")
    mounts = [f"--bind-ro={each}" for each in shared] + [f"--bind={each}" for each in binds]
    with in_memory() as folder:
        (root := folder / "root").mkdir()
        run("tar", "-xf", PREPARED / "debian.tar", "-C", root)
        (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
        with container(root, "systemd", *mounts, "--console=passive", "--boot") as machine:
            # It fails if any unit of the bare system did, so only its answer counts.
            state = "systemctl is-system-running --wait"
            eventually(lambda: machine.attempt(state).stdout in ("running\n", "degraded\n"), 120)
            yield machine
