"""SeaweedFS as one process on loopback."""

import json
import os
import signal
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from .engine import BUCKET, HOST, S3Engine, free_ports

_SERVICES = ("master", "volume", "filer", "s3")
_START_SECONDS = 90


class SeaweedFS(S3Engine):
    def __init__(self, folder: Path, program: str = "weed") -> None:
        self.folder = folder.resolve()
        self.volumes = self.folder / "volumes"
        self.volumes.mkdir(parents=True, exist_ok=True)
        self.process: subprocess.Popen | None = None
        self._program = program
        # SeaweedFS names its master by address in what it stores, so the ports must stay.
        saved = self.folder / "ports.json"
        if not saved.exists():
            flags = [f"{name}.{kind}" for name in _SERVICES for kind in ("port", "port.grpc")]
            saved.write_text(json.dumps(dict(zip(flags, free_ports(len(flags)), strict=True))))
        self._ports = json.loads(saved.read_text())
        super().__init__(self._ports["s3.port"])

    def start(self) -> None:
        command = [self._program, "server", "-s3", f"-ip={HOST}", f"-ip.bind={HOST}"]
        command += [f"-dir={self.volumes.name}", "-master.dir=."]
        command += [f"-{flag}={port}" for flag, port in self._ports.items()]
        command += [
            "-s3.port.iceberg=0",
            "-s3.localSocket=s3.sock",
            "-filer.localSocket=filer.sock",
        ]
        command += ["-master.peers=none", "-master.telemetry=false", "-volume.max=64"]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=self._own_env(), stdout=log, stderr=log
            )
        try:
            self._wait_for(self._answers)
            self._shell(f"s3.bucket.create -name {BUCKET}")
        except BaseException:
            self.stop()
            raise

    def _own_env(self) -> dict[str, str]:
        """The key in it becomes the engine's only account."""
        return {"PATH": os.environ["PATH"], "HOME": str(self.folder), **self.env()}

    def _answers(self) -> bool:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), opener.open(f"http://{HOST}:{self.port}/status", timeout=5):
            return True
        return False

    def _wait_for(self, condition) -> None:
        until = time.monotonic() + _START_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > until:
                raise RuntimeError(f"SeaweedFS did not start; see {self.folder / 'log'}")
            time.sleep(0.05)

    def _shell(self, line: str) -> None:
        master = f"{HOST}:{self._ports['master.port']}.{self._ports['master.port.grpc']}"
        subprocess.run(
            [self._program, "shell", f"-master={master}"],
            input=line.encode() + b"\n",
            cwd=self.folder,
            env=self._own_env(),
            capture_output=True,
            check=True,
            timeout=_START_SECONDS,
        )

    def stop(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            process.send_signal(signal.SIGKILL)
            process.wait()
            for name in _SERVICES:  # no flag puts these elsewhere
                port = self._ports[f"{name}.port.grpc"]
                Path(f"/tmp/seaweedfs-{name}-grpc-{port}.sock").unlink(missing_ok=True)
