"""A real HTCondor pool of one machine, on loopback, set up as docs/jobs/htcondor.md says."""

import json
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.commands import succeeded
from tests.support.manual import blocks

HELD = 5
SETTINGS = """\
RELEASE_DIR = {root}/usr
LIBEXEC = $(RELEASE_DIR)/libexec/condor
LOCAL_DIR = {folder}
SEC_CREDENTIAL_DIRECTORY_OAUTH = $(LOCAL_DIR)/credentials
TRUST_CREDENTIAL_DIRECTORY = true
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD CREDD
NUM_CPUS = 4
USE_SHARED_PORT = false
BIND_ALL_INTERFACES = false
NETWORK_INTERFACE = 127.0.0.1
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:{collector}
CREDD_PORT = {credd}
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
SEC_DEFAULT_ENCRYPTION = REQUIRED
ALLOW_READ = *
ALLOW_DAEMON = $(USERNAME)@*
ALLOW_WRITE = $(ALLOW_DAEMON)
ALLOW_NEGOTIATOR = $(ALLOW_DAEMON)
ALLOW_ADMINISTRATOR = $(ALLOW_DAEMON)
MAIL = /bin/true
SENDMAIL = /bin/true
DOCKER =
SINGULARITY =
BENCHMARKS_JOBLIST =
STARTD_DETECT_GPUS =
FILETRANSFER_PLUGINS =
SCHEDD_INTERVAL = 2
SCHEDD_MIN_INTERVAL = 1
PERIODIC_EXPR_INTERVAL = 2
PERIODIC_EXPR_TIMESLICE = 0.5
UPDATE_INTERVAL = 5
NEGOTIATOR_INTERVAL = 2
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
"""


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [sock.getsockname()[1] for sock in sockets]
    for sock in sockets:
        sock.close()
    return ports


class Pool:
    """Under root it runs as the account `daemon`, since HTCondor takes no job from root."""

    def __init__(self, installed, suite, server):
        self.folder = Path(tempfile.mkdtemp(prefix="pool"))
        self._root, self._commands = Path(installed, suite), Path(installed, "venv/bin")
        self._server = server
        self._account = pwd.getpwnam("daemon") if os.geteuid() == 0 else None
        self._how = {
            "cwd": self.folder,
            "env": {
                "PATH": f"{self._root}/usr/bin:{self._root}/usr/sbin:/usr/bin:/bin",
                "CONDOR_CONFIG": str(self.folder / "config"),
                "CKPT_CONFIG": str(self.folder / "client.toml"),
            },
        }
        if account := self._account:
            self._how |= {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}

    def from_the_manual(self, language):
        return (
            "".join(blocks("jobs/htcondor", language))
            .replace("/usr/local/bin", str(self._commands))
            .replace("/etc/condor", str(self.folder))
            .replace("node7", self._server.address)
        )

    def hand_over(self, *paths):
        for path in paths if self._account else ():
            os.chown(path, self._account.pw_uid, self._account.pw_gid)

    def __enter__(self):
        collector, credd = free_ports(2)
        own = SETTINGS.format(root=self._root, folder=self.folder, collector=collector, credd=credd)
        (self.folder / "config").write_text(own + self.from_the_manual("condor"))
        (self.folder / "checkpoint-destinations").write_text(self.from_the_manual("mapfile"))
        (self.folder / "client.toml").write_text('timeout = "3s"\n')
        for name in ("log", "spool", "execute"):
            (self.folder / name).mkdir(0o755)
        (self.folder / "credentials").mkdir(0o700)
        self.hand_over(self.folder, *self.folder.iterdir())
        self._master = subprocess.Popen(["condor_master", "-foreground"], **self._how)
        try:
            self.wait_for(lambda: self.run("condor_status", "-af", "Name").stdout)
            self.wait_for(lambda: self.run("condor_q").returncode == 0)
        except BaseException:
            self.__exit__()
            raise
        self.version = tuple(map(int, self.run("condor_version").stdout.split()[1].split(".")))
        return self

    def __exit__(self, *exception):
        self._master.send_signal(signal.SIGQUIT)  # the fast shutdown, which ends the jobs too
        self._master.wait(60)
        shutil.rmtree(self.folder)

    def run(self, *command, **options):
        how = self._how | {"capture_output": True, "text": True, "timeout": 60} | options
        return subprocess.run(command, **how)

    def ad(self, job_id):
        """Empty once the job has left the queue."""
        return next(iter(json.loads(succeeded(self.run("condor_q", job_id, "-json")) or "[]")), {})

    def wait_for(self, check, seconds=120):
        until = time.monotonic() + seconds
        while not (result := check()):
            assert time.monotonic() < until, f"the condition never came true\n{self.logs()}"
            time.sleep(0.2)
        return result

    def logs(self):
        logs = [*self.folder.glob("log/*Log*"), *self.folder.glob("job*/events")]
        tails = ("\n".join(log.read_text(errors="replace").splitlines()[-25:]) for log in logs)
        return "\n".join(f"--- {log}\n{tail}" for log, tail in zip(logs, tails, strict=True))
