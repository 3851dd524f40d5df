"""Ways into one S3 engine: through ckptserver, and directly with S3 clients."""

import os
import sys
from abc import abstractmethod
from pathlib import Path

import xxhash

from tests.support.fleet.engine import BUCKET
from tests.support.fleet.seaweedfs import SeaweedFS

from ..files import Source
from ..lab import Lab
from ..processes import Command, Failed, need, run
from .base import Contender
from .ckpt import Ckpt

_PART_MIB, _PARTS_AT_ONCE = 8, 12


class CkptRemote(Ckpt):
    name = "ckpt --remote"

    def __init__(self, lab: Lab, engine: SeaweedFS) -> None:
        super().__init__(lab, flags=("--remote", f"s3://{BUCKET}/ckpt"), variables=engine.env())

    def check(self, source: Source, job: str) -> None:
        """The cached copy against the source, and the bucket's against the same digests."""
        [copy] = self.data.glob("cache/*/files")
        source.check_copy(copy)
        run(self.command("verify", job))


class _Direct(Contender):
    """One multipart upload, with whatever checksums the client can be spared."""

    def __init__(self, lab: Lab, engine: SeaweedFS) -> None:
        from obstore.store import S3Store

        super().__init__(lab)
        self._env = env = engine.env()
        self._bucket = S3Store(
            BUCKET,
            endpoint=env["AWS_ENDPOINT_URL"],
            access_key_id=env["AWS_ACCESS_KEY_ID"],
            secret_access_key=env["AWS_SECRET_ACCESS_KEY"],
            client_options={"allow_http": True, "timeout": "10m"},
        )

    @abstractmethod
    def upload(self, file: Path, key: str) -> Command: ...

    def store(self, source: Source, job: str) -> list[Command]:
        own = {"PATH": os.environ["PATH"], "HOME": self.home, "AWS_EC2_METADATA_DISABLED": "true"}
        variables = [f"{name}={value}" for name, value in (self._env | own).items()]
        return [["env", "-i", *variables, *self.upload(source.first_file, job)]]

    def restore(self, source: Source, job: str, target: Path) -> list[Command]:
        raise Failed(f"{self.name} is measured only for stores")

    def check(self, source: Source, job: str) -> None:
        digest = xxhash.xxh3_128()
        for piece in self._bucket.get(job):
            digest.update(piece)
        if [digest.hexdigest()] != [*source.digests.values()]:
            raise Failed(f"what {self.name} uploaded differs from its source")

    def remove(self, *jobs: str) -> None:
        self._bucket.delete([*jobs])


class S5cmd(_Direct):
    name = "s5cmd"

    def __init__(self, lab: Lab, engine: SeaweedFS) -> None:
        need("s5cmd")
        super().__init__(lab, engine)

    def upload(self, file: Path, key: str) -> Command:
        command = ["s5cmd", "--endpoint-url", self._env["AWS_ENDPOINT_URL"], "cp"]
        return [*command, "-c", _PARTS_AT_ONCE, "-p", _PART_MIB, file, f"s3://{BUCKET}/{key}"]


class Obstore(_Direct):
    name = "obstore"

    def upload(self, file: Path, key: str) -> Command:
        program = (
            "import pathlib, sys; from obstore.store import S3Store\n"
            f"bucket = S3Store({BUCKET!r}, unsigned_payload=True, "
            "client_options={'allow_http': True, 'timeout': '10m'})\n"
            "bucket.put(sys.argv[2], pathlib.Path(sys.argv[1]), "
            f"chunk_size={_PART_MIB} << 20, max_concurrency={_PARTS_AT_ONCE})"
        )
        return [sys.executable, "-c", program, file, key]
