"""ckptserver with its default settings, reached over TCP with a token."""

import os
import re
import sys
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import ckptserver

from ..files import Source
from ..lab import Lab
from ..processes import Command, free_port, listening, run, serving, wait_for
from .base import LOOPBACK, Contender
from .tls import Certificate

OWNER = "bench"
_BIN = Path(sys.executable).parent


class Ckpt(Contender):
    name = "ckpt"

    def __init__(
        self,
        lab: Lab,
        host: str = LOOPBACK,
        tls: Certificate | None = None,
        flags: tuple[str, ...] = (),
        variables: dict[str, str] | None = None,
        key_file: Path | None = None,
    ) -> None:
        super().__init__(lab)
        self.host, self._tls = host, tls
        key = ("--key-file", key_file) if key_file else ()
        self._flags, self._variables = (*flags, *key), variables or {}
        self._running = lab.enter_context(ExitStack())
        self.start()
        self._token = run([_BIN / "ckptserver", "token", OWNER, "--spool", self.data, *key]).strip()
        run(self.command("status"))

    def start(self) -> None:
        self.port, self._metrics_port = free_port(self.host), free_port(self.host)
        command = [_BIN / "ckptserver", "--spool", self.data, "--listen", self.address]
        command += ["--metrics", f"{self.host}:{self._metrics_port}", *self._flags]
        if self._tls:
            command += ["--tls-cert", self._tls.chain, "--tls-key", self._tls.key]
        daemon = serving(
            command, self.home / "log", lambda: listening(self.host, self.port), **self._variables
        )
        self.pid = self._running.enter_context(daemon).pid

    def stop(self) -> None:
        self._running.close()

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    def client(self, via: str | None = None) -> ckptserver.Client:
        return ckptserver.Client(**self.settings(via))

    def settings(self, via: str | None = None) -> dict:
        ca_file = self._tls and self._tls.chain
        return {"server": self._url(via), "token": self._token, "ca_file": ca_file}

    def _url(self, via: str | None) -> str:
        return f"{'ckpts' if self._tls else 'ckpt'}://{via or self.address}"

    def command(self, *arguments: object, via: str | None = None) -> Command:
        variables = [f"CKPT_SERVER={self._url(via)}", f"CKPT_TOKEN={self._token}"]
        if self._tls:
            variables.append(f"CKPT_CA_FILE={self._tls.chain}")
        return ["env", *variables, _BIN / "ckpt", *arguments]

    def store(self, source: Source, job: str, via: str | None = None) -> list[Command]:
        return [self.command("store", job, f"{source.folder}/.", via=via)]

    def restore(
        self, source: Source, job: str, target: Path, via: str | None = None
    ) -> list[Command]:
        return [self.command("restore", job, "--to", target, via=via)]

    def job_folder(self, job: str) -> Path:
        return self.data / "jobs" / OWNER / job

    def stored(self, job: str) -> Path:
        return max(self.job_folder(job).glob("[0-9]*/files"))

    def remove(self, *jobs: str) -> None:
        with self.client() as client:
            for job in jobs:
                client.remove(job)
        self.wait_until_idle()

    def wait_until_idle(self) -> None:
        """The daemon deletes in the background, which must not slow the next contender."""

        def emptied() -> bool:
            with os.scandir(self.data / "trash") as entries:
                return next(entries, None) is None

        wait_for(emptied, "the daemon to empty its trash")

    def scrape(self) -> str:
        with urllib.request.urlopen(f"http://{self.host}:{self._metrics_port}/metrics") as reply:
            return reply.read().decode()

    def transfers(self) -> int:
        """How many are moving or queued."""
        pattern = r"^ckptserver_transfers_(?:active|queued)\S* (\S+)"
        return round(sum(map(float, re.findall(pattern, self.scrape(), re.MULTILINE))))

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
