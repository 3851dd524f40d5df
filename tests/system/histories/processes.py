"""The real commands, forked from a process that has done their imports, so that they are cheap."""

import gc
import importlib
import json
import os
import pkgutil
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from importlib.metadata import distribution

import ckptserver

_SCRIPTS = distribution("ckptserver").entry_points.select(group="console_scripts")
COMMANDS = {each.name: each.load() for each in _SCRIPTS}
QUOTA = 1 << 20
FILLER = "filler"
_PATIENCE = 120


def preload():
    for module in pkgutil.walk_packages(ckptserver.__path__, "ckptserver."):
        if not any(word in module.name for word in ("__main__", "bucket")):
            with suppress(ImportError):  # it needs an extra
                importlib.import_module(module.name)


class Process:
    """It has `talk` as its stdin and stdout, and appends its stderr to `log`."""

    def __init__(self, command, env, log, talk=None, prepare=None):
        self._status = None
        self.pid = os.fork()
        if self.pid:
            return
        status = 70
        try:
            gc.freeze()  # the parent's objects must not close descriptors that are used again
            os.setsid()
            talk = talk.fileno() if talk else os.open(os.devnull, os.O_RDWR)
            errors = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            for fd, source in enumerate((talk, talk, errors)):
                os.dup2(source, fd)
            os.closerange(3, 1024)
            os.environ.update(env)
            sys.argv = list(map(str, command))
            if prepare:
                prepare()
            status = COMMANDS[command[0]]() or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    @property
    def status(self):
        if self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status

    @property
    def ended(self):
        return self.status is not None

    def send(self, number):
        if not self.ended:
            os.kill(self.pid, number)

    def kill(self):
        self.send(signal.SIGKILL)
        wait(lambda: self.ended, "a killed process lives on")


def wait(done, otherwise, meanwhile=lambda: None):
    until, pause = time.monotonic() + _PATIENCE, 0.002
    while not (result := done()):
        assert time.monotonic() < until, otherwise
        meanwhile()
        time.sleep(pause := min(pause * 1.5, 0.05))
    return result


class Server:
    """A daemon for one history, which may be frozen, dead or out of quota for a while."""

    def __init__(self, root, keep):
        self._spool, self._log, self._keep = root / "spool", root / "server.log", keep
        # This keeps the port ours while the daemon is dead.
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._port.getsockname()[1]}"
        self._back_at = None
        self._is_full = False
        self._start()
        with open(root / "token", "w") as file:
            command = ["ckptserver", "token", "alice", "--spool", self._spool]
            issuing = Process(command, {}, self._log, file)
            wait(lambda: issuing.ended, "no token came")
        self.token = (root / "token").read_text().strip()
        self.client = ckptserver.Client(
            self.address, token=self.token, timeout=_PATIENCE, on_warning=lambda _: None
        )

    def _readies(self):
        lines = self._log.read_text().split("\n")[:-1] if self._log.exists() else []
        return sum(json.loads(line)["event"] == "ready" for line in lines if line[:1] == "{")

    def _start(self):
        command = ["ckptserver", "--spool", self._spool, "--listen", self.address]
        command += ["--metrics", "off", "--keep", self._keep, "--quota", QUOTA]
        before = self._readies()
        self._process = Process(command, {}, self._log)
        wait(lambda: self._readies() > before or self._process.ended, "the daemon does not start")
        assert not self._process.ended, self._log.read_text()

    @property
    def is_up(self):
        return self._back_at is None

    def suffer(self, fault, seconds):
        self.recover()
        if fault == "freeze":
            self._process.send(signal.SIGSTOP)
        else:
            self._process.kill()
        self._back_at = time.monotonic() + seconds

    def recover_if_due(self):
        if not self.is_up and time.monotonic() >= self._back_at:
            self.recover()

    def recover(self):
        if not self.is_up:
            self._back_at = None
            self._process.send(signal.SIGCONT)
            if self._process.ended:
                self._start()

    def fill_or_free_quota(self):
        """Another job of the owner's takes nearly all that is left, or gives it back."""
        self.recover()
        self._is_full = not self._is_full
        if not self._is_full:
            return self.client.remove(FILLER)
        self.client.start(FILLER)
        for size in range(QUOTA - sum(job.bytes for job in self.client.jobs()), 0, -(16 << 10)):
            try:
                with self.client.upload(FILLER, size=size) as upload, upload.open("a") as file:
                    file.write(b"x" * size)
                break
            except ckptserver.NoSpace:
                continue
        return None

    def close(self):
        self.client.close()
        self._process.kill()
        self._port.close()
