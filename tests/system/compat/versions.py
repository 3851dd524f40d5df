"""An installed version of the product, and its daemon."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import eventually
from tests.system.compat.facts import shape

HERE = Path(__file__).parent
PROGRAMS = HERE / "programs"


class Version(NamedTuple):
    name: str
    bin: Path

    def environment(self, more=()):
        """Nothing of the caller's reaches the product: no server, scheduler, account or proxy."""
        own = {"PATH": f"{self.bin}:{os.defpath}", "CKPT_CONFIG": os.devnull}
        return own | {"HOME": os.environ["HOME"]} | dict(more)

    def run(self, program, *arguments, status=0, env=(), **options):
        """Gives the output. With `status=None`, any exit will do, and it gives that."""
        command = [self.bin / program, *map(str, arguments)]
        options = {"capture_output": True, "text": True, "timeout": 60, "input": ""} | options
        result = subprocess.run(command, env=self.environment(env), **options)
        if status is None:
            return result.returncode
        assert result.returncode == status, f"{self.name}: {program} {arguments}: {result.stderr}"
        return result.stdout


def release_folder(commit):
    return HERE.parents[2] / "build" / "compat" / commit


CHECKOUT = Version("checkout", Path(sys.executable).parent)
RELEASES = [
    Version(commit[:7], release_folder(commit) / "venv" / "bin")
    for commit in (HERE / "releases.txt").read_text().split()
]


class Daemon:
    """`ckptserver` on loopback, for a `with` block."""

    def __init__(self, version, spool, *flags, env=()):
        self.version, self.spool, self._env = version, spool, env
        self._flags = ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", *map(str, flags)]
        self._log = spool.with_name(f"{spool.name}-{version.name}.log")

    def __enter__(self):
        command = [self.version.bin / "ckptserver", "--spool", self.spool, *self._flags]
        with self._log.open("w") as log:
            env = self.version.environment(self._env)
            self.process = subprocess.Popen(command, stderr=log, env=env)
        try:
            eventually(lambda: self.events("ready") or self.process.poll() is not None, 60)
            assert self.events("ready"), self._log.read_text()
            [ready] = self.events("ready")
            self.address, self._metrics = ready["listen"][0], ready["metrics"][0]
        except BaseException:
            self.__exit__()
            raise
        self.port = int(self.address.rpartition(":")[2])
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(60) == 0

    def admin(self, *arguments, **options):
        """A subcommand of `ckptserver`, on this spool."""
        arguments = [*arguments, "--spool", self.spool]
        return self.version.run("ckptserver", *arguments, env=self._env, **options).strip()

    def events(self, name=None):
        whole_lines = self._log.read_text().split("\n")[:-1]
        events = [json.loads(line) for line in whole_lines if line.startswith("{")]
        return [each for each in events if name in (None, each["event"])]

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self._metrics}{path}", timeout=20) as reply:
            return reply.read().decode()

    def last_facts(self):
        """Stops it, and gives all that it has told its admin."""
        facts = {f"/healthz says {self.get('/healthz').strip()}", *self._metric_facts()}
        self.stop()
        assert not self.events("internal-error")
        for event in self.events():
            # Whether a client that leaves is seen to close or to reset is a matter of timing.
            if event["event"] == "connection-ended":
                event["cause"] = None
            facts.update(shape(f"log {event['event']}", event))
        return facts | set(self._transfer_facts())

    def _metric_facts(self):
        for family in text_string_to_metric_families(self.get("/metrics")):
            yield f"metric {family.name} is a {family.type}"
            for sample in family.samples:
                yield f"metric {sample.name} has the labels {sorted(sample.labels)}"
                for label, value in sample.labels.items():
                    if label != "version":
                        yield f"metric {sample.name} has {label} = {value}"

    def _transfer_facts(self):
        log = self.spool / "TransferLog"
        for line in log.read_text().splitlines() if log.exists() else []:
            fields = line.split(" ")
            where = f"TransferLog {fields[2]} {fields[3]}"
            columns = " ".join(fields[:10]).translate(str.maketrans("", "", "0123456789"))
            yield f"{where} begins, without its digits, {columns}"
            yield from shape(where, dict(pair.split("=") for pair in fields[10:]))
