"""MinIO on one drive, with a public bucket so that requests need no signature."""

import json
import os
import urllib.request
from pathlib import Path

from .. import files
from ..files import Source
from ..lab import Lab
from ..processes import Command, Failed, free_port, need, run, serving, wait_for
from . import curl
from .base import LOOPBACK, Contender, sync

_POLICY = {
    "Version": "2012-10-17",
    "Statement": [
        {
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:GetObject", "s3:PutObject"],
            "Resource": "arn:aws:s3:::bench/*",
        }
    ],
}


class Minio(Contender):
    name = "MinIO"

    def __init__(self, lab: Lab, host: str = LOOPBACK) -> None:
        need("minio", "curl")
        super().__init__(lab)
        address, password = f"{host}:{free_port(host)}", os.urandom(16).hex()
        self._url = f"http://{address}/bench"
        # --no-compat spares it the MD5 of every object.
        command = ["minio", "--no-compat", "--certs-dir", self.home / "certs", "server"]
        server = serving(
            [*command, "--address", address, self.data],
            self.home / "log",
            lambda: _succeeds([*curl.CURL, f"http://{address}/minio/health/cluster"]),
            MINIO_ROOT_USER="bench",
            MINIO_ROOT_PASSWORD=password,
            MINIO_BROWSER="off",
            MINIO_UPDATE="off",
            MINIO_SCANNER_SPEED="slowest",
        )
        lab.enter_context(server)
        put = [*curl.CURL, "--request", "PUT", "--aws-sigv4", "aws:amz:us-east-1:s3"]
        put += ["--user", f"bench:{password}", "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        wait_for(lambda: _succeeds([*put, self._url]), "MinIO to make a bucket", 30)
        run([*put, "--data", json.dumps(_POLICY), f"{self._url}?policy="])

    def store(self, source: Source, job: str) -> list[Command]:
        return [curl.upload(source, f"{self._url}/{job}", self.home), sync(self.data)]

    def restore(self, source: Source, job: str, target: Path) -> list[Command]:
        return [curl.download(source, f"{self._url}/{job}", target, self.home), sync(target)]

    def stored(self, job: str) -> Path:
        """Deleting this folder is safe on one drive, and spares MinIO's delayed trash."""
        return self.data / "bench" / job

    def check(self, source: Source, job: str) -> None:
        for name, expected in source.digests.items():
            with urllib.request.urlopen(f"{self._url}/{job}/{name}") as reply:
                if files.digest(reply) != expected:
                    raise Failed(f"MinIO's {job}/{name} differs from its source")


def _succeeds(command: Command) -> bool:
    try:
        run(command)
    except Failed:
        return False
    return True
