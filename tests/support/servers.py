"""Real daemons on loopback: in a thread of the test's process, or as a process of their own."""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import unquote

import trio
from prometheus_client.parser import text_string_to_metric_families

import ckptserver
from ckptserver.cli.daemon.config import add_flags, load_settings
from ckptserver.daemon.auth.keyring import read_keyring
from ckptserver.daemon.main import Daemon

BIN = Path(sys.executable).parent
LOOPBACK = ("--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0")


def eventually(check, seconds=20, pause=0.01):
    """Polls until `check` gives something true, and returns that."""
    until = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < until, "the condition never came true"
        time.sleep(pause)
    return result


def reserve(port):
    """Leaves a free port in TIME_WAIT, so that for a minute only a bind that names it gets it."""
    with socket.create_server(("127.0.0.1", 0)) as other, socket.socket() as own:
        own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with suppress(OSError):  # it is still in use
            own.bind(("127.0.0.1", port))
            own.connect(other.getsockname())
            with other.accept()[0]:
                own.close()


def run_ckpt(*arguments, env=(), **options):
    command = [BIN / "ckpt", *map(os.fspath, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 100} | options
    return subprocess.run(command, env=os.environ | dict(env), **options)


def parse_transfer(line):
    fields = line.split(" ")
    pairs = {key: unquote(value) for key, value in (pair.split("=") for pair in fields[10:])}
    return {"kind": " ".join(fields[2:4]), "bytes": int(fields[4]), "line": line, **pairs}


class Server:
    """`start` after `stop` comes back on the same port and spool."""

    def __init__(self, spool, *flags):
        self.spool = Path(spool)
        self.flags = [str(flag) for flag in flags]
        self.port = None
        self.metrics_port = None
        self._clients = []

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def _arguments(self):
        again = ["--listen", self.address] if self.port else []
        return ["--spool", str(self.spool), *LOOPBACK, *again, *self.flags]

    def token(self, owner="alice", job=None, admin=False, expires=None):
        return read_keyring(str(self.spool / "key")).issue(owner, job, admin, expires).reveal()

    def client(self, owner="alice", via=None, **options):
        """Over TCP with a token for `owner`; with no owner, over the local socket."""
        options = {"token": owner and self.token(owner), "timeout": 20} | options
        self._clients.append(ckptserver.Client((via or self).address, **options))
        return self._clients[-1]

    def env(self, owner="alice", via=None):
        token = {"CKPT_TOKEN": self.token(owner)} if owner else {}
        return {"CKPT_SERVER": (via or self).address, "CKPT_TIMEOUT": "20s", **token}

    def ckpt(self, *arguments, owner="alice", via=None, env=(), **options):
        return run_ckpt(*arguments, env=self.env(owner, via) | dict(env), **options)

    def job_folder(self, job):
        return self.spool / "jobs" / job

    def transfers(self, at_least=0):
        """The TransferLog's lines. A failure is logged a moment after the client has seen it."""
        log = self.spool / "TransferLog"

        def lines():
            return log.read_text().splitlines() if log.exists() else []

        eventually(lambda: len(lines()) >= at_least)
        return [parse_transfer(line) for line in lines()]

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.metrics_port}{path}", timeout=20) as reply:
            return reply.read().decode()

    def health(self):
        try:
            return 200, self.get("/healthz")
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics"))
        samples = [s for family in families for s in family.samples if s.name == name]
        assert samples, f"there is no metric {name}"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def restart(self):
        self.stop()
        self.start()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        for client in self._clients:
            client.close()
        self.stop()


class ThreadServer(Server):
    """Starts in milliseconds, and shares the test's monkeypatches."""

    _thread = None

    def start(self):
        parser = argparse.ArgumentParser()
        add_flags(parser)
        settings = load_settings(parser.parse_args(self._arguments()), {})
        started, self._crash = threading.Event(), None

        async def serve():
            with ExitStack() as stack:
                self.daemon = Daemon(stack, settings)
                self.port, self.metrics_port = self.daemon.port, self.daemon.metrics_port
                self._token = trio.lowlevel.current_trio_token()
                async with trio.open_nursery() as nursery:
                    await nursery.start(self.daemon.run)
                    started.set()

        def run():
            try:
                trio.run(serve)
            except BaseException as error:
                self._crash = error
            started.set()

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()
        started.wait()
        if self._crash:
            self._thread = None
            raise self._crash

    def stop(self):
        """Cuts off whatever is still running."""
        thread, self._thread = self._thread, None
        if thread is not None:
            if thread.is_alive():
                self._token.run_sync_soon(lambda: (self.daemon.stop(), self.daemon.stop()))
            thread.join()
            reserve(self.port)
            if self._crash:
                raise self._crash


class ProcessServer(Server):
    """The real command. `prefix` wraps it, as with strace or prlimit."""

    process = None

    def __init__(self, spool, *flags, prefix=(), env=()):
        super().__init__(spool, *flags)
        self.log_file = self.spool.with_name(self.spool.name + ".log")
        self._prefix = prefix
        self._env = dict(env)

    def start(self):
        with self.log_file.open("w") as log:
            command = [*self._prefix, BIN / "ckptserver", *self._arguments()]
            self.process = subprocess.Popen(command, stderr=log, env=os.environ | self._env)
        eventually(lambda: self.events("ready") or self.process.poll() is not None, 180)
        assert self.events("ready"), self.log_file.read_text()
        ready = self.events("ready")[0]
        self.port = int(ready["listen"][0].rpartition(":")[2])
        self.metrics_port = ready["metrics"] and int(ready["metrics"][0].rpartition(":")[2])

    def events(self, name):
        whole_lines = self.log_file.read_text().split("\n")[:-1]
        events = [json.loads(line) for line in whole_lines if line.startswith("{")]
        return [event for event in events if event["event"] == name]

    def stop(self, how=signal.SIGKILL):
        if self.process is not None:
            self.process.send_signal(how)
            status = self.process.wait(60)
            reserve(self.port or 0)
            return status
        return None
